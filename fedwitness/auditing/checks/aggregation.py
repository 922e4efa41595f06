"""The level `aggregation`: each global model, recomputed from the usable models and the declared rules."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.pipeline import Candidate, Outcome, Pipeline, RuleFailed
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.round_rules import fault_in_metadata
from fedwitness.fl_nodes.weights import UnusableModel, Weights, load_weights

from ...plugins.rules import AGGREGATOR, DEFENSE
from ..context import AuditContext
from ..findings import Finding
from ..replays import Supplied
from ..rule_files import NotSupplied
from ..twins import Twins
from .base import Check, closing_of

# In units of the dtype's precision, at the size of the value and of the tensor's largest step.
TOLERANCE = 4


class _WronglyIncluded(BaseException):
    """Not an Exception, so that it passes through a rule that is reading the updates."""


class _CannotRecompute(Exception):
    pass


class AggregationCheck(Check):
    codes = ("wrong-aggregate", "wrong-inclusion", "false-exclusion", "aggregate")
    covers = (records.GlobalModel, records.LocalModel)

    def __init__(self) -> None:
        self._replay: AggregationReplay | None = None

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        self._replay = self._replay or AggregationReplay(context.task, context.supplied)
        return self._replay.check(round, context)


class AggregationReplay:
    def __init__(self, task: records.Task, supplied: Supplied) -> None:
        self._task = task
        has_own_rule = task.aggregator.name not in AGGREGATOR.built_in or any(
            rule.name not in DEFENSE.built_in for rule in task.defenses
        )
        self._twins = Twins(partial(supplied.pipeline, task)) if has_own_rule else None
        self._has_missed_a_round = False
        self._pipeline: Pipeline | str
        try:
            self._pipeline = supplied.pipeline(task)
            self._doubt = supplied.doubt(AGGREGATOR, [task.aggregator], task) or supplied.doubt(
                DEFENSE, task.defenses, task
            )
        except NotSupplied as error:
            self._pipeline = str(error)

    def check(self, closed: Round, context: AuditContext) -> Iterator[Finding]:
        server, (signed, at) = self._task.node_id, closing_of(closed)
        self._file = context.file
        if not signed.included and signed.sha256 != signed.base_sha256:
            yield at.proof("wrong-aggregate", server, f"{server} included no model, yet changed the global one.")
        by_rule = {node_id: why for node_id, why in signed.excluded.items() if why.startswith(records.RULE_REASONS)}
        try:
            if usable := records.in_node_order([*signed.included, *by_rule]):
                yield from self._recompute(closed, usable, by_rule)
        except _WronglyIncluded as error:
            yield at.proof("wrong-inclusion", server, f"{server} used {error}.")
        except _CannotRecompute as error:
            self._has_missed_a_round = True
            yield at.unchecked("aggregate", None, f"The round's result cannot be recomputed: {error}.")
        else:
            context.report.checked["rounds"] += 1

    def _recompute(self, closed: Round, usable: list[str], by_rule: dict[str, str]) -> Iterator[Finding]:
        task, (signed, at), pipeline = self._task, closing_of(closed), self._pipeline
        candidates = self._candidates([closed.models[node_id] for node_id in usable])
        if isinstance(pipeline, str):
            raise _CannotRecompute(pipeline)
        opening, root_file = self._file(closed.global_record.record.sha256, task.node_id), None
        if (wants_root := bool(pipeline.aggregator.root_samples)) and signed.root_sha256:
            root_file = self._file(signed.root_sha256, task.node_id)
        load_base = partial(self._load, opening, "the global model that opened it")

        def outcome_of(rules: Pipeline, base: Weights) -> Outcome:
            root = self._load(root_file, "the server's own model") if wants_root else None
            return rules.run(signed.round_id - 1, base, candidates, root, by_rule)

        try:
            outcome = outcome_of(pipeline, base := load_base())
        except RuleFailed as error:
            raise _CannotRecompute(str(error)) from None
        if self._twins:
            self._twins.follow(lambda twin: _fingerprint(outcome_of(twin, load_base())))
        if not (fault := self._fault(outcome, signed, by_rule, base)):
            return
        if self._doubt:
            raise _CannotRecompute(self._doubt)
        if outcome.has_near_tie:
            raise _CannotRecompute(
                "it differs, but a rule's choice was so close that another CPU might make it otherwise"
            )
        if self._has_missed_a_round and (pipeline.has_state or self._twins):
            raise _CannotRecompute("it differs, but a rule remembers earlier rounds, and one of them was not checked")
        if self._twins and not self._twins.all_give(_fingerprint(outcome)):
            self._pipeline = "a rule does not give the same result twice; it must draw on context.rng alone"
            raise _CannotRecompute(self._pipeline)
        yield at.proof(fault[0], task.node_id, f"{task.node_id} {fault[1]}.")

    def _candidates(self, models: list[Signed[records.LocalModel]]) -> list[Candidate]:
        def load(local: Signed[records.LocalModel]) -> Weights:
            file = self._file(local.record.sha256, local.record.node_id)
            assert file
            try:
                return load_weights(file, self._task.model.tensors)
            except UnusableModel as fault:
                raise _WronglyIncluded(f"{local.record.node_id}, whose model is unusable: {fault}") from None

        for local in models:
            if fault := fault_in_metadata(local.record, self._task):
                raise _WronglyIncluded(f"{local.record.node_id}, whose record in block {local.block} is {fault}")
        if lacking := [
            local.record.node_id for local in models if not self._file(local.record.sha256, local.record.node_id)
        ]:
            raise _CannotRecompute(f"there is no intact copy of the model of {', '.join(lacking[:5])}")
        return [Candidate.of(local.record, partial(load, local)) for local in models]

    def _load(self, file: Path | None, what: str) -> Weights:
        if file is None:
            raise _CannotRecompute(f"there is no intact copy of {what}")
        try:
            return load_weights(file, self._task.model.tensors)
        except UnusableModel as fault:
            raise _CannotRecompute(f"{what} is unusable ({fault})") from None

    def _fault(
        self,
        outcome: Outcome,
        signed: records.GlobalModel,
        by_rule: dict[str, str],
        base: Weights,
    ) -> tuple[str, str] | None:
        """A finding's code and its evidence, if the signed result is not the recomputed one."""
        for client in records.in_node_order(by_rule.keys() | outcome.excluded.keys()):
            if (said := by_rule.get(client, "included")) != (due := outcome.excluded.get(client, "included")):
                code = "wrong-inclusion" if said == "included" else "false-exclusion"
                return code, f"recorded {client} as {said}, where the declared rules make it {due}"
        if outcome.weights is None or (digest := _fingerprint(outcome)[0]) == signed.sha256:
            return None
        if (file := self._file(signed.sha256, signed.node_id)) is None:
            raise _CannotRecompute("it has another digest, and only the signed file could show by how much")
        try:
            difference = _difference(load_weights(file, self._task.model.tensors), outcome.weights, base)
        except UnusableModel as fault:
            difference = f"in the signed file, {fault}"
        rule, count = self._task.aggregator.name, len(signed.included)
        claim = f"the global model of round {signed.round_id}, as the {rule} of {count} models"
        return (
            (
                "wrong-aggregate",
                f"signed {signed.sha256[:12]}, {claim}. They give {digest[:12]}: {difference}",
            )
            if difference
            else None
        )


def _fingerprint(outcome: Outcome) -> tuple[str, dict[str, str]]:
    return hashlib.sha256(save(outcome.weights or {})).hexdigest(), outcome.excluded


def _difference(signed: Weights, expected: Weights, base: Weights) -> str:
    """The first difference that rounding cannot explain, in words."""
    for name, values in expected.items():
        precision = float(np.finfo(values.dtype).eps) if values.dtype.kind == "f" else 0
        right, given, before = (np.ravel(model[name]).astype(np.float64) for model in (expected, signed, base))
        gaps, size = (
            np.abs(given - right),
            np.abs(right) + np.abs(before) + np.abs(right - before).max(initial=0),
        )
        if (beyond := gaps > TOLERANCE * precision * size).any():
            return f"{beyond.sum()} of the {beyond.size} values of {name!r} differ, by up to {gaps.max():.3g}"
    return ""
