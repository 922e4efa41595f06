"""Shamir shares of a client's seed, with which its guardians can open its mask if it vanishes after confirming."""

import math
from collections.abc import Mapping, Sequence

from fedwitness.chaincode.records import Confirm

from .primitives import derive_below, sha256

PRIME = 2**255 - 19


def guardians_of(dealer: str, clients: Sequence[str], threshold: int) -> list[str]:
    """Return the clients that follow the dealer, cyclically: twice the threshold, or none if there are too few."""
    after, count = clients.index(dealer) + 1, min(len(clients) - 1, 2 * threshold)
    return [clients[(after + n) % len(clients)] for n in range(count)] if count >= threshold else []


def split(seed: bytes, count: int, threshold: int, randomness: bytes) -> list[bytes]:
    """Return `count` shares, of which any `threshold` give the seed. Share n is the polynomial's value at n + 1."""
    coefficients = [*(derive_below(PRIME, randomness, n) for n in range(1, threshold)), int.from_bytes(seed)]
    shares = []
    for x in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = (value * x + coefficient) % PRIME
        shares.append(value.to_bytes(32))
    return shares


def recover(confirm: Confirm, clients: Sequence[str], threshold: int, shares: Mapping[str, str]) -> bytes | None:
    """Combine the first shares, by guardian, that have the digests in the dealer's confirmation. None if too few do.

    If the result is not the seed that the dealer committed to, the dealer dealt false shares.
    """
    points = {
        x: int(shares[guardian], 16)
        for x, guardian in enumerate(guardians_of(confirm.node_id, clients, threshold), 1)
        if guardian in shares
        and guardian in confirm.escrow
        and sha256(bytes.fromhex(shares[guardian])) == confirm.escrow[guardian].sha256
    }
    if len(used := list(points)[:threshold]) < threshold:
        return None
    total = 0
    for x in used:
        others = [other for other in used if other != x]
        total += points[x] * math.prod(others) * pow(math.prod(other - x for other in others), -1, PRIME)
    return (total % PRIME).to_bytes(32)
