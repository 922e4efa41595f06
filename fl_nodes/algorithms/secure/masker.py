"""A client's masks in one round. The client, and an auditor to whom it has opened its mask secret, compute the same."""

from collections.abc import Iterable, Mapping

from fedwitness.chaincode.records import MaskKey

from .escrow import PRIME
from .primitives import KeyPair, Words, add_masks, derive, derive_below, encrypt


class Masker:
    """Derives the masks of each attempt, which the transaction id of its roster names, from the client's mask secret.

    `roster` has the keys of an attempt's clients, in order. One that is off the curve raises ValueError.
    """

    def __init__(self, node_id: str, secret: str) -> None:
        self._node_id = node_id
        self._secret = bytes.fromhex(secret)
        self._keys = KeyPair(self._secret)
        self.public_key = self._keys.public

    def own_seed(self, roster_tx_id: str) -> bytes:
        return derive_below(PRIME, self._secret, "seed", roster_tx_id).to_bytes(32)

    def mask(self, words: Words, wide: int, roster_tx_id: str, roster: Mapping[str, MaskKey]) -> None:
        """Add the client's own mask to `words` in place, and add or subtract the one of each pair."""
        place, masks = list(roster).index(self._node_id), [(self.own_seed(roster_tx_id), True)]
        masks += [
            (self._pair_seed(key, roster_tx_id), place < n) for n, key in enumerate(roster.values()) if n != place
        ]
        add_masks(words, wide, masks)

    def sealed(self, roster_tx_id: str, roster: Mapping[str, MaskKey], summed: Iterable[str]) -> dict[str, str]:
        """Encrypt, under its own seed, the seed that it shares with each client that is not in the sum."""
        seed = self.own_seed(roster_tx_id)
        return {
            client: encrypt(self._pair_seed(roster[client], roster_tx_id), seed, "sealed", client).hex()
            for client in roster.keys() - set(summed)
        }

    def _pair_seed(self, other: MaskKey, roster_tx_id: str) -> bytes:
        return derive(self._keys.agree(other.key), "pair", roster_tx_id, *sorted((self._node_id, other.node_id)))
