"""Under secure aggregation, checks that what a client masked is what its replayed training gives.

A client opens its mask secret of each round. The public key that it signed follows from that secret, and so do all its
masks. So the auditor can make each masked vector again, and compare its digest with the signed one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.encoding import FIGURES, Contribution, Layout, TooCoarse
from fedwitness.fl_nodes.algorithms.secure.masker import Masker
from fedwitness.fl_nodes.algorithms.secure.primitives import Words, sha256
from fedwitness.fl_nodes.algorithms.secure.steps import keys_digest
from fedwitness.fl_nodes.algorithms.secure.tags import challenge_of, tag_of
from fedwitness.fl_nodes.history import PhaseStep, Round, Signed
from fedwitness.fl_nodes.model_file import digest_of_weights, load_weights
from fedwitness.fl_nodes.nodes.mask_memory import kept_secrets, masking_folder, vector_file
from fedwitness.fl_nodes.weights import UnusableModel

# (a file's digest, the client that made it) -> an intact copy, if there is one
FindFile = Callable[[str, str], Path | None]

_SECRET = TypeAdapter(records.Digest)


@dataclass(frozen=True)
class MaskCheck:
    """The verdict on one masked vector. `matches` is None if it cannot be checked."""

    matches: bool | None
    #: What the client signed in place of the replayed vector, or why that cannot be told.
    reason: str = ""
    #: Whether the vector's file shows that only its figures differ.
    has_right_update: bool = False


def mask_secrets(private: Path, task_tx_id: str, node_id: str, commitment: str | None) -> dict[int, str]:
    """Return a client's secrets of the rounds that it trained under this commitment. Lost ones are left out."""
    return kept_secrets(masking_folder(private, task_tx_id, node_id), commitment)


def check_masks(
    task: records.Task,
    round: Round,
    node_id: str,
    secret: str | None,
    contribution: Contribution,
    find_file: FindFile = lambda sha256, maker: None,
) -> list[MaskCheck]:
    """Check each masked vector that the client signed in a round, and what it confirmed of it.

    A vector differs only if `secret` gives the key that the client signed, and the roster names the round's keys.
    The verdicts need no file. A vector's file only says what differs in it.
    """
    key, masker = round.keys.get(node_id), _masker(node_id, secret)
    checks = []
    for roster, masked, steps in _attempts(round, node_id):
        request = roster.request.record
        if secret is None:
            checks.append(MaskCheck(None, "the disclosure has no mask secret for this round"))
        elif not (key and masker and masker.public_key == key.record.key):
            checks.append(MaskCheck(None, "the disclosed mask secret does not give the key that it signed"))
        elif node_id not in request.clients or not _names_the_keys(request, round.keys):
            checks.append(MaskCheck(None, "the ledger shows other keys than those of its roster"))
        else:
            members = {client: round.keys[client].record for client in request.clients}
            checks.append(_Attempt(Layout(task), masker, members, masked).check(contribution, steps, find_file))
    return checks


def _masker(node_id: str, secret: str | None) -> Masker | None:
    try:
        return Masker(node_id, _SECRET.validate_python(secret))
    except ValidationError:
        return None


def _attempts(round: Round, node_id: str) -> Iterator[tuple[PhaseStep, records.Masked, list[PhaseStep]]]:
    """Yield each roster for which the client signed a vector, with that reply and the group's steps."""
    for steps in round.steps.values():
        for step in steps:
            if (reply := step.replies.get(node_id)) and isinstance(reply.record, records.Masked):
                yield step, reply.record, steps


def _names_the_keys(request: records.Request, keys: Mapping[str, Signed[records.MaskKey]]) -> bool:
    return (
        isinstance(request, records.RosterRequest)
        and keys.keys() >= set(request.clients)
        and keys_digest(request.clients, keys) == request.keys_sha256
    )


@dataclass(frozen=True)
class _Attempt:
    """One signed vector, with the verified keys of its client and of its roster."""

    layout: Layout
    masker: Masker
    members: Mapping[str, records.MaskKey]
    masked: records.Masked

    def check(self, contribution: Contribution, steps: Sequence[PhaseStep], find_file: FindFile) -> MaskCheck:
        layout, masked = self.layout, self.masked
        start = f"the masked vector {masked.sha256[:12]} in step {masked.step}"
        try:
            plain = layout.quantise(contribution, self.members[masked.node_id], list(self.members.values()))
        except TooCoarse:
            return MaskCheck(False, f"{start}, where the replayed update is too small to be masked")
        self.masker.mask(words := plain.copy(), layout.wide, masked.request_tx_id, self.members)
        if digest_of_weights(vector_file(words)) != masked.sha256:
            if file := find_file(masked.sha256, masked.node_id):
                with suppress(UnusableModel):
                    signed = load_weights(file, layout.masked_tensors)["masked"].view(np.uint32)
                    return self._explained(start, plain, words, signed)
            return MaskCheck(False, f"{start}, which does not hold the replayed update and figures")
        for step in steps:
            if false := self._false_confirmation(step, words):
                return MaskCheck(False, f"{false}, in step {step.request.record.step}")
        return MaskCheck(True)

    def _explained(self, start: str, plain: Words, replayed: Words, signed: Words) -> MaskCheck:
        """Say where two vectors differ. They should have the same masks, so those cancel."""
        figures, wide = 2 * len(FIGURES), 2 * self.layout.wide
        if np.array_equal(signed[figures:], replayed[figures:]):
            is_other = (signed[:figures] != replayed[:figures]).reshape(-1, 2).any(axis=1)
            names = " and ".join(name for name, differs in zip(FIGURES, is_other, strict=True) if differs)
            return MaskCheck(False, f"{start}, with another {names or 'header'} than the replay gives", True)
        apart, length = (
            np.linalg.norm(values.view(np.int32).astype(np.float64))
            for values in (signed[wide:] - replayed[wide:], plain[wide:])
        )
        distance = f", at a distance of {apart / length:.2g} times the update's length" if apart and length else ""
        return MaskCheck(False, f"{start}, with {'another update' if apart else 'other buffers'}{distance}")

    def _false_confirmation(self, step: PhaseStep, words: Words) -> str | None:
        """Name what is false in the client's confirmation of this vector. A false seed spoils a sum as well."""
        request, signed, roster = step.request.record, step.replies.get(self.masked.node_id), self.masked.request_tx_id
        if not (isinstance(request, records.SumRequest) and request.previous_tx_id == roster):
            return None
        if not (signed and isinstance(reply := signed.record, records.Confirm)):
            return None
        if reply.tag != tag_of(words, challenge_of(request)):
            return "a tag that is not its masked vector's"
        if reply.seed_sha256 != sha256(self.masker.own_seed(roster)):
            return "the digest of another seed than that of its own mask"
        if reply.sealed != self.masker.sealed(roster, self.members, request.clients):
            return "other seeds than those that it shares with the clients that are not in the sum"
        return None
