"""Under secure aggregation, checks that what a client masked is what its replayed training gives.

A client opens its mask secret of each round. The public key that it signed follows from that secret, and so do all its
masks. So the auditor can make each masked vector again, and compare its digest with the signed one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.encoding import Contribution, Layout, TooCoarse
from fedwitness.fl_nodes.algorithms.secure.masker import Masker
from fedwitness.fl_nodes.algorithms.secure.primitives import Words, sha256
from fedwitness.fl_nodes.algorithms.secure.steps import keys_digest
from fedwitness.fl_nodes.algorithms.secure.tags import challenge_of, tag_of
from fedwitness.fl_nodes.history import PhaseStep, Round, Signed
from fedwitness.fl_nodes.model_file import digest_of_weights
from fedwitness.fl_nodes.nodes.mask_memory import kept_secrets, masking_folder, vector_file

_SECRET = TypeAdapter(records.Digest)


@dataclass(frozen=True)
class MaskCheck:
    """What became of one masked vector. `matches` is None if it cannot be checked."""

    #: The record of the vector, or of its confirmation if only that differs.
    reply: Signed[records.Reply]
    matches: bool | None
    reason: str


def mask_secrets(private: Path, task_tx_id: str, node_id: str) -> dict[int, str]:
    """Return what a client discloses, by round, from its private folder. A round whose secret is lost is left out."""
    return kept_secrets(masking_folder(private, task_tx_id, node_id))


def check_masks(
    task: records.Task, round: Round, node_id: str, secret: str | None, contribution: Contribution
) -> list[MaskCheck]:
    """Check each masked vector that the client signed in a round, and what it confirmed of it. It reads no file.

    A vector differs only if `secret` gives the key that the client signed, and the roster names the round's keys.
    """
    key, masker = round.keys.get(node_id), _masker(node_id, secret)
    checks = []
    for roster, masked, steps in _attempts(round, node_id):
        request = roster.request.record
        if secret is None:
            check = MaskCheck(masked, None, "the disclosure has no mask secret for this round")
        elif not (key and masker and masker.public_key == key.record.key):
            check = MaskCheck(masked, None, "the disclosed mask secret does not give the key that the client signed")
        elif node_id not in request.clients or not _names_the_keys(request, round.keys):
            check = MaskCheck(masked, None, "the ledger shows other keys than those of the roster")
        else:
            check = _check_attempt(Layout(task), round.keys, masker, contribution, masked, roster, steps)
        checks.append(check)
    return checks


def _masker(node_id: str, secret: str | None) -> Masker | None:
    try:
        return Masker(node_id, _SECRET.validate_python(secret))
    except ValidationError:
        return None


def _attempts(round: Round, node_id: str) -> Iterator[tuple[PhaseStep, Signed[records.Reply], list[PhaseStep]]]:
    """Yield each roster for which the client signed a vector, with that reply and the group's steps."""
    for steps in round.steps.values():
        for step in steps:
            if (reply := step.replies.get(node_id)) and isinstance(reply.record, records.Masked):
                yield step, reply, steps


def _names_the_keys(request: records.Request, keys: Mapping[str, Signed[records.MaskKey]]) -> bool:
    return (
        isinstance(request, records.RosterRequest)
        and keys.keys() >= set(request.clients)
        and keys_digest(request.clients, keys) == request.keys_sha256
    )


def _check_attempt(
    layout: Layout,
    keys: Mapping[str, Signed[records.MaskKey]],
    masker: Masker,
    contribution: Contribution,
    masked: Signed[records.Reply],
    roster: PhaseStep,
    steps: Sequence[PhaseStep],
) -> MaskCheck:
    node_id, tx_id = masked.record.node_id, roster.request.tx_id
    members = {client: keys[client].record for client in roster.request.record.clients}
    try:
        words = layout.quantise(contribution, members[node_id], list(members.values()))
    except TooCoarse:
        return MaskCheck(masked, False, "it signed a vector, but the replayed update is too small to be masked")
    masker.mask(words, layout.wide, tx_id, members)
    if digest_of_weights(vector_file(words)) != getattr(masked.record, "sha256", None):
        return MaskCheck(masked, False, "its masked vector does not hold the replayed update and figures at its weight")
    for step in steps:
        request, reply = step.request.record, step.replies.get(node_id)
        if reply and request.previous_tx_id == tx_id and (false := _false_part(reply, request, words, masker, members)):
            return MaskCheck(reply, False, f"it masked the replayed update, but confirmed {false}")
    return MaskCheck(masked, True, "its masked vector holds the replayed update and figures")


def _false_part(
    signed: Signed[records.Reply],
    request: records.Request,
    words: Words,
    masker: Masker,
    members: Mapping[str, records.MaskKey],
) -> str | None:
    """Name what is false in a confirmation. A false seed spoils the sum just as a false vector does."""
    reply, tx_id = signed.record, request.previous_tx_id
    if not (isinstance(reply, records.Confirm) and isinstance(request, records.SumRequest) and tx_id):
        return None
    if reply.tag != tag_of(words, challenge_of(request)):
        return "a tag that is not its vector's"
    if reply.seed_sha256 != sha256(masker.own_seed(tx_id)):
        return "another seed than that of its mask"
    if reply.sealed != masker.sealed(tx_id, members, request.clients):
        return "other seeds than those that it shares with the clients that are not in the sum"
    return None
