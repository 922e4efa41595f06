"""Checks each global model by computing it again from the round's files and the declared rules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.defenses.round_data import Outcome
from fedwitness.fl_nodes.exchange.store import read_file
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.model_file import ModelFile, digest_of_weights, load_weights
from fedwitness.fl_nodes.round_rules import fault_in_metadata, files_of
from fedwitness.fl_nodes.weights import UnusableModel, Weights

from ..context import AuditContext
from ..findings import Finding
from ..replays import CannotReplay
from ..rounding import as_doubles, difference, has_many_coarse_differences
from .base import Check, closing_of, some_names


class _WronglyIncluded(BaseException):
    """Not an Exception, so that it passes through a rule that is reading the updates."""


class AggregationCheck(Check):
    """Replays each round through the server's own `Strategy`, and compares the model and the rules' exclusions."""

    codes = ("wrong-aggregate", "wrong-inclusion", "false-exclusion", "aggregate")
    covers = (records.GlobalModel, records.LocalModel)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        server, (closing, at) = context.task.node_id, closing_of(round)
        if not closing.included and closing.sha256 != closing.base_sha256:
            yield at.proof("wrong-aggregate", server, f"{server} included no model, yet changed the global one.")
        try:
            if clients := records.in_node_order([*closing.included, *_excluded_by_rules(closing)]):
                if context.task.secure:
                    _require_summed(round, context)
                else:
                    _require_usable(round, clients, context)
                yield from _replay(round, context)
        except _WronglyIncluded as error:
            context.replays.aggregation.miss()
            yield at.proof("wrong-inclusion", server, f"{server} used {error}.")
        except CannotReplay as error:
            context.replays.aggregation.miss()
            yield at.unchecked("aggregate", None, f"The round's result cannot be recomputed: {error}.")
        else:
            context.report.checked["rounds"] += 1


def _require_usable(round: Round, clients: list[str], context: AuditContext) -> None:
    """Raise unless the server could use these clients' records, and their files are here."""
    task, lacking = context.task, []
    for local in (round.models[client] for client in clients):
        record = local.record
        if fault := fault_in_metadata(record, task):
            raise _WronglyIncluded(f"{record.node_id}, whose record in block {local.block} is {fault}")
        try:
            files = list(files_of(record, task))
        except UnusableModel as unusable:
            raise _WronglyIncluded(f"{record.node_id}, whose model is unusable: {unusable}") from None
        if not all(context.file(file.sha256, record.node_id) for file, _ in files):
            lacking.append(record.node_id)
            continue
        for payload, tensors in files[1:]:  # The replay reads every model, but an algorithm may ignore a payload.
            _open(round, context, payload.sha256, record.node_id, tensors)
    if lacking:
        raise CannotReplay(f"there is no intact copy of the model of {some_names(lacking)}")


def _require_summed(round: Round, context: AuditContext) -> None:
    """Raise unless the closing record counts exactly the clients of the open sums. Another check proves that fault."""
    if records.in_node_order(client for one in context.sums(round) for client in one.clients) != round.usable:
        raise CannotReplay("its record names other clients than its sums hold")


def _replay(round: Round, context: AuditContext) -> Iterator[Finding]:
    server, (closing, at), replay = context.task.node_id, closing_of(round), context.replays.aggregation
    if all(tensor.buffer for tensor in context.task.model.tensors):
        raise CannotReplay("the task's model has no tensor that is trained")
    load, open = partial(_load, round, context), partial(_open, round, context)
    outcome = replay.run(lambda strategy: strategy.replay(round, load, context.sums(round), open), _fingerprint)
    if misreported := _misreported_client(outcome, closing):
        client, said, due = misreported
        message = f"{server} recorded {client} as {said}, where the declared rules make it {due}."
        if said == "included":
            finding = at.proof("wrong-inclusion", server, message)
        else:
            finding = at.proof("false-exclusion", server, message)
    elif outcome.weights is None or (digest := digest_of_weights(outcome.weights)) == closing.sha256:
        return
    elif evidence := _difference_from_signed(outcome.weights, round, context):
        rule, inputs = context.task.aggregator.name, f"{len(closing.included)} models"
        claim = f"the global model of round {closing.round_id}, as the {rule} of {inputs}"
        claim += " in secure sums" if context.task.secure else ""
        message = f"{server} signed {closing.sha256[:12]}, {claim}. They give {digest[:12]}: {evidence}."
        finding = at.proof("wrong-aggregate", server, message)
    else:
        return
    replay.require_certain(_fingerprint(outcome), outcome.has_near_tie)
    replay.miss()
    yield finding


def _misreported_client(outcome: Outcome, closing: records.GlobalModel) -> tuple[str, str, str] | None:
    """Return the first client that the server and the rules treat differently, with what each did."""
    recorded = _excluded_by_rules(closing)
    for client in records.in_node_order(recorded.keys() | outcome.excluded.keys()):
        if (said := recorded.get(client, "included")) != (due := outcome.excluded.get(client, "included")):
            return client, said, due
    return None


def _difference_from_signed(expected: Weights, round: Round, context: AuditContext) -> str:
    """Describe how the signed model differs by more than rounding. Returns "" if it does not."""
    task, (closing, _) = context.task, closing_of(round)
    if (file := context.file(closing.sha256, task.node_id)) is None:
        raise CannotReplay("it has another digest, and only the signed file could show by how much")
    try:
        signed = load_weights(file, task.model.tensors)
    except UnusableModel as fault:
        return f"in the signed file, {fault}"
    base = _load(round, context, round.global_record.record.sha256, task.node_id, task.model.tensors)

    def sizes(name: str) -> Vector:
        after, before = as_doubles(expected[name]), as_doubles(base[name])
        return np.asarray(np.abs(after) + np.abs(before) + np.abs(after - before).max(initial=0))

    if not (evidence := difference(signed, expected, sizes)):
        if has_many_coarse_differences(signed, expected):
            raise CannotReplay("many values differ, but each by no more than the last bit of bfloat16")
    elif (probe := context.replays.probe) and not difference(signed, expected, sizes, probe.slack(task)):
        raise CannotReplay("it differs, but no more than the server's optimiser could amplify another CPU's rounding")
    return evidence


def _load(
    round: Round, context: AuditContext, sha256: str, maker: str, tensors: Sequence[records.Tensor] | None
) -> Weights:
    with _reading(round, context, sha256, maker, is_model=bool(tensors)) as file:
        return read_file(file, tensors)


def _open(round: Round, context: AuditContext, sha256: str, maker: str, tensors: Sequence[records.Tensor]) -> ModelFile:
    with _reading(round, context, sha256, maker, is_model=True) as file:
        return ModelFile(file, tensors).checked()


@contextmanager
def _reading(round: Round, context: AuditContext, sha256: str, maker: str, is_model: bool) -> Iterator[Path]:
    """Find a file for the replay. An unusable one from a client proves that the server should have excluded it."""
    is_clients = maker != context.task.node_id
    if is_clients:
        what = f"the model of {maker}"
    elif sha256 == round.global_record.record.sha256:
        what = "the global model that opened it"
    else:
        what = "the server's own model" if is_model else "the server's file of scores"
    if (file := context.file(sha256, maker)) is None:
        raise CannotReplay(f"there is no intact copy of {what}")
    try:
        yield file
    except UnusableModel as fault:
        if is_clients:
            raise _WronglyIncluded(f"{maker}, whose model is unusable: {fault}") from None
        raise CannotReplay(f"{what} is unusable ({fault})") from None


def _excluded_by_rules(closing: records.GlobalModel) -> dict[str, str]:
    return {client: why for client, why in closing.excluded.items() if why.startswith(records.RULE_REASONS)}


def _fingerprint(outcome: Outcome) -> tuple[str, dict[str, str]]:
    return digest_of_weights(outcome.weights or {}), outcome.excluded
