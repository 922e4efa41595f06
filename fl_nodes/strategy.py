"""All that a server decides in a round, with no socket or ledger. Resume, the debugger and the audit replay it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fedwitness.chaincode import records

from .algorithms.base import Algorithm, BroadcastContext, ServerContext
from .algorithms.fedavg import FedAvgAlgorithm
from .algorithms.optimizers import ServerOptimizer, Sgd
from .algorithms.payloads import as_payload, trained_tensors
from .algorithms.schedules import Constant, Schedule
from .algorithms.secure.sums import GroupSum, open_sums
from .defenses.averages import FedAvg
from .defenses.base import Aggregator, Defense, RuleFailed, Vector, blaming_rule, is_plain_mean
from .defenses.contexts import ObserveContext
from .defenses.pipeline import Pipeline, PipelineRun, Skip, checked
from .defenses.round_data import Candidate, Outcome, RoundInputs, Stages
from .defenses.server_data import Evaluator, LoadFile, OpenFile, RecordedEvaluator
from .history import Round
from .parts import CannotRewind, Parts, Rewind, attributes_of, has_state, is_built_in
from .randomness import generator, seed_libraries
from .round_rules import payload_tensors
from .selection.base import Selector
from .selection.sampler import ClientSampler
from .selection.uniform import Uniform
from .weights import (
    WHOLE,
    Weights,
    blocks,
    empty_model,
    first_non_finite,
    flatten,
    is_float,
    set_part,
    unflatten,
    vector_dtype,
    vector_size,
)

_VALUES_IN_A_PART = 2**19


@dataclass(frozen=True)
class Rules:
    """The plug-ins that a task declares, built. `secret` is what the server draws its privacy noise from."""

    aggregator: Aggregator = field(default_factory=FedAvg)
    defenses: Sequence[Defense] = ()
    selector: Selector = field(default_factory=Uniform)
    algorithm: Algorithm = field(default_factory=FedAvgAlgorithm)
    optimizer: ServerOptimizer = field(default_factory=Sgd)
    schedule: Schedule = field(default_factory=Constant)
    secret: str | None = None


class Strategy:
    """A task's rules with their state. Each method raises `RuleFailed` if a rule fails.

    A round calls `favour`, `sample_clients` and `broadcast` as it opens, and `aggregate` and `observe` as it closes.
    """

    def __init__(self, task: records.Task, rules: Rules) -> None:
        self.task = task
        self.rules = rules
        self.pipeline = Pipeline(task, rules.aggregator, rules.defenses, rules.secret)
        selecting = self.pipeline.with_step("draw_cohort").values()
        self._sampler = ClientSampler(task.cohort_rule, next((d.draw_cohort for d in selecting), rules.selector))
        self._observed: dict[str, dict[Any, Any]] = {}
        self._algorithm_parts: Parts = {"algorithm.state": {}, "algorithm.attributes": attributes_of(rules.algorithm)}
        self._optimizer_state: dict[Any, Any] = {}
        self._rewind = Rewind(rules.algorithm, self._algorithm_parts)
        self._last_broadcast: tuple[int, Sequence[str], Weights] | None = None

    @property
    def parts(self) -> Parts:
        """All that it carries from round to round, by name. `nodes.state_migration` relies on the order."""
        optimizer = {
            "optimizer.state": self._optimizer_state,
            "optimizer.attributes": attributes_of(self.rules.optimizer),
        }
        return (
            self._sampler.parts | self.pipeline.parts | {"observed": self._observed} | self._algorithm_parts | optimizer
        )

    @property
    def has_state(self) -> bool:
        """Whether a round's result may depend on earlier rounds in other ways than through the global model."""
        rules = self.rules
        return any(map(has_state, (rules.aggregator, *rules.defenses, rules.algorithm, rules.optimizer)))

    @property
    def is_replayable(self) -> bool:
        """Whether `catch_up` can always bring its state back. If not, a server must store `parts` after each round."""
        return self.task.keep_models == "all"

    def learning_rate_factor(self, round_id: int) -> float:
        """Return what the schedule multiplies the clients' learning rate by in this round."""
        rounds = self.task.rounds
        with blaming_rule(_name(self.task.schedule, "the schedule"), round_id):
            factor, again = (float(self.rules.schedule(min(round_id, rounds), rounds)) for _ in range(2))
            if not 0 < factor <= 1e3:
                raise ValueError(f"its factor must be above 0 and at most 1000, not {factor}")
            if again != factor:
                raise ValueError("its factor must follow from the round alone, but a second call gave another")
        return factor

    def favour(self, round_id: int, members: Sequence[str]) -> list[str]:
        """Return the clients that the defences favour. This rests on the server's data, so it goes on the ledger."""
        favoured: set[str] = set()
        for label, defense in self.pipeline.with_step("favoured_clients").items():
            with blaming_rule(label, round_id):
                favoured.update(defense.favoured_clients(members, self._observed.setdefault(label, {})))
        return records.in_node_order(favoured.intersection(members)) if favoured else []

    def sample_clients(
        self, round_id: int, members: Sequence[str], included: Sequence[records.LocalModel], favoured: Sequence[str]
    ) -> list[str]:
        """Draw a round's cohort. `included` are the records that the round before included."""
        return self._sampler.sample(round_id, members, included, favoured)

    def broadcast(self, round_id: int, members: Sequence[str]) -> Weights:
        """Return the payload that goes to a round's cohort beside the model, which is empty for most algorithms."""
        algorithm, name = self.rules.algorithm, _name(self.task.algorithm, "fedavg")
        if type(algorithm).broadcast is Algorithm.broadcast and not self.task.payloads:
            return {}
        if (last := self._last_broadcast) and last[:2] == (round_id, tuple(members)):
            return last[2]
        try:
            self._rewind.to_start_of(round_id)
        except CannotRewind:
            raise RuleFailed(f"the members changed, and the state of {name} cannot be copied. Start again.") from None
        seed_libraries(generator(self.task.cohort_rule.seed, round_id, "libraries", "algorithm/broadcast"))
        state, trained = self._algorithm_parts["algorithm.state"], trained_tensors(self.task.model.tensors)
        with blaming_rule(name, round_id):
            result = algorithm.broadcast(BroadcastContext(round_id, tuple(members), trained, state))
            payload = as_payload(result, payload_tensors(self.task, "global"))
        self._last_broadcast = round_id, tuple(members), payload
        return payload

    def client_weights(self, inputs: RoundInputs) -> Vector:
        """Return each candidate's weight in the aggregate."""
        if self.task.weighting == "samples":
            return np.array([candidate.num_samples for candidate in inputs.candidates], np.float64)
        # The plain mean of groups is the mean of their clients. Under a robust rule, each group has one vote.
        counts = [1 if self.pipeline.is_robust else len(candidate.clients) or 1 for candidate in inputs.candidates]
        return np.array(counts, np.float64)

    def aggregate(self, inputs: RoundInputs) -> Outcome:
        """Turn a round's local models into the next global one: algorithm, defences, aggregator, then optimiser."""
        if not self.task.secure:
            return self._aggregate(inputs)
        groups, recorded = {group.node_id: group.clients for group in inputs.candidates}, inputs.recorded
        faults = {group.node_id: f"filtered:{group.fault}" for group in inputs.candidates if group.fault}
        if sound := [group for group in inputs.candidates if not group.fault]:
            by_group = {name: recorded[clients[0]] for name, clients in groups.items() if clients[0] in recorded}
            outcome = self._aggregate(replace(inputs, candidates=sound, recorded=by_group))
        else:
            outcome = Outcome(why_skipped=f"every sum was left out ({', '.join(sorted(set(faults.values())))})")
        outcome.excluded = {c: why for name, why in (faults | outcome.excluded).items() for c in groups[name]}
        outcome.seen = {label: [c for name in seen for c in groups[name]] for label, seen in outcome.seen.items()}
        return outcome

    def _aggregate(self, inputs: RoundInputs) -> Outcome:
        task, round_id, weights = self.task, inputs.round_id, self.client_weights(inputs)
        model, buffers = empty_model(task.model.tensors), None
        for part in self._parts_of_vector(inputs):
            run = PipelineRun(self.pipeline, inputs, weights, part)
            try:
                with blaming_rule(_name(task.algorithm, "fedavg"), round_id):
                    update = self.rules.algorithm.server_step(self._server_context(run, weights))
                    update = checked(update, run.origin.shape, np.float64)
                    buffers = run.buffers() if buffers is None else buffers
            except Skip:
                return run.outcome
            if inputs.stages:
                inputs.stages.update = update.copy()
            seed_libraries(generator(task.cohort_rule.seed, round_id, "libraries", "optimizer"))
            with blaming_rule(_name(task.server_optimizer, "sgd"), round_id):
                step = checked(self.rules.optimizer(update, self._optimizer_state), update.shape, np.float64)
            if inputs.stages:
                inputs.stages.step = step
            with np.errstate(over="ignore"):
                for block in blocks(len(step)):
                    moved = run.origin[block] + task.server_learning_rate * step[block]
                    set_part(model, task.model.tensors, (part.start or 0) + block.start, moved)
        model |= buffers or {}
        if (task.algorithm or task.server_optimizer or self.rules.aggregator.overshoots) and first_non_finite(model):
            # These can overshoot even finite updates, and one client's must not end the run.
            model = {name: _saturated(values) for name, values in model.items()}
        if name := first_non_finite(model):
            raise RuleFailed(f"round {round_id}: the server's step overflows {name!r}; lower its learning rate")
        run.outcome.weights = model
        return run.outcome

    def _parts_of_vector(self, inputs: RoundInputs) -> list[slice]:
        """Divide the trained values into parts that are aggregated in turn, if the result is the same as at once."""
        rules, tensors = self.rules, self.task.model.tensors
        is_by_coordinate = (
            type(rules.algorithm).server_step is Algorithm.server_step
            and is_plain_mean(rules.aggregator, rules.defenses)
            and all(is_built_in(rule) for rule in (rules.algorithm, rules.aggregator, rules.optimizer))
            and not has_state(rules.optimizer)
            # In float64, a sum that overflows anywhere has all updates bounded.
            and vector_dtype(tensors) == np.float32
        )
        if is_by_coordinate and not inputs.stages and all(candidate.open for candidate in inputs.candidates):
            return list(blocks(vector_size(tensors), _VALUES_IN_A_PART)) or [WHOLE]
        return [WHOLE]

    def observe(
        self,
        round_id: int,
        model: Weights,
        included: Sequence[Candidate],
        excluded: Mapping[str, str],
        evaluator: Evaluator,
    ) -> None:
        """Show the defences the round that gave `model`."""
        for label, defense in self.pipeline.with_step("on_round_closed").items():
            seed_libraries(generator(self.task.cohort_rule.seed, round_id, "libraries", f"{label}/observe"))
            local_models = {candidate.node_id: candidate.load for candidate in included}
            evaluate, state = partial(evaluator.evaluate, label), self._observed.setdefault(label, {})
            with blaming_rule(label, round_id):
                defense.on_round_closed(
                    ObserveContext(round_id, dict(model), local_models, dict(excluded), evaluate, state)
                )

    def candidates(
        self, local_records: Iterable[records.LocalModel], load: LoadFile, open: OpenFile | None = None
    ) -> list[Candidate]:
        """Return these clients' models. With `open`, aggregating them takes less memory."""

        def candidate(record: records.LocalModel) -> Candidate:
            client, payload, tensors = record.node_id, record.payload, self.task.model.tensors
            return Candidate(
                client,
                record.num_samples,
                partial(load, record.sha256, client, tensors),
                record,
                partial(load, payload.sha256, client, payload_tensors(self.task, "local")) if payload else dict,
                open=partial(open, record.sha256, client, tensors) if open else None,
            )

        return list(map(candidate, local_records))

    def group_candidates(self, sums: Iterable[GroupSum], base: Weights) -> list[Candidate]:
        """Return the groups' means, which take the place of the clients' models under secure aggregation."""
        tensors = self.task.model.tensors

        def model(group: GroupSum) -> Weights:
            with np.errstate(over="ignore"):
                return base | unflatten(flatten(base, tensors) + group.update(), tensors) | group.buffers(base)

        return [
            Candidate(g.name, g.num_samples, partial(model, g), None, dict, g.clients, g.update, g.fault(base))
            for g in sums
        ]

    def inputs_of(
        self,
        closed: Round,
        load: LoadFile,
        clients: Collection[str] | None = None,
        sums: Sequence[GroupSum] = (),
        open: OpenFile | None = None,
    ) -> RoundInputs:
        """Return a round's inputs as the ledger has them: of its usable models, or else of those of `clients`.

        Under secure aggregation they are its open sums, or those that hold none but `clients`. A caller that has the
        round's `open_sums` already passes them as `sums`, so that none is unmasked twice.
        """
        record, closing, tensors = closed.global_record.record, closed.closing_record, self.task.model.tensors
        base = load(record.sha256, record.node_id, tensors)
        if self.task.secure:
            sums = sums or open_sums(self.task, closed, load)
            sums = [s for s in sums if clients is None or set(s.clients) <= set(clients)]
            candidates = self.group_candidates(sums, base)
        else:
            candidates = self.candidates(
                closed.local_records(closed.usable if clients is None else clients), load, open
            )
        evaluator = RecordedEvaluator(closing.record, tensors, load) if closing else None
        return RoundInputs(record, closed.members, base, candidates, evaluator, closed.excluded)

    def replay(
        self,
        closed: Round,
        load: LoadFile,
        sums: Sequence[GroupSum] = (),
        open: OpenFile | None = None,
        stages: Stages | None = None,
    ) -> Outcome:
        """Compute a closed round again from its files, which also brings the rules' state past it.

        Call it for each round in order. It needs none of the server's data. What `load` raises inside a rule arrives
        as the `__cause__` of a `RuleFailed`, unless it is no `Exception`.
        """
        self.broadcast(closed.number, closed.members)
        if len(closed.usable) < self.task.min_clients:
            return Outcome(why_skipped="too few usable models")
        return self.aggregate(replace(self.inputs_of(closed, load, sums=sums, open=open), stages=stages))

    def catch_up(self, closed_rounds: Iterable[Round], load: LoadFile, evaluator: Evaluator) -> None:
        """Bring all state to where a server had it after these rounds, which start at the first."""
        if not (self.has_state or has_state(self.rules.selector) or self.pipeline.with_step("favoured_clients")):
            return
        included: list[records.LocalModel] = []
        for closed in closed_rounds:
            assert closed.closing_record
            self.favour(closed.number, closed.members)
            self.sample_clients(closed.number, closed.members, included, closed.global_record.record.favoured)
            included, result = closed.local_records(closed.included), closed.closing_record.record
            if self.has_state:
                self.replay(closed, load)
            if self.pipeline.with_step("on_round_closed"):
                model = load(result.sha256, result.node_id, self.task.model.tensors)
                self.observe(closed.number, model, self.candidates(included, load), closed.excluded, evaluator)

    def _server_context(self, run: PipelineRun, weights: Vector) -> ServerContext:
        inputs, seed = run.inputs, self.task.cohort_rule.seed
        seed_libraries(generator(seed, inputs.round_id, "libraries", "algorithm"))
        return ServerContext(
            round_id=inputs.round_id,
            node_ids=[candidate.node_id for candidate in inputs.candidates],
            samples=[candidate.num_samples for candidate in inputs.candidates],
            weights=weights.copy(),
            members=tuple(inputs.members),
            global_record=inputs.global_record,
            global_model=run.origin,
            is_robust=self.pipeline.is_robust,
            tensors=trained_tensors(self.task.model.tensors),
            state=self._algorithm_parts["algorithm.state"],
            rng=generator(seed, inputs.round_id, "rule", "algorithm"),
            aggregate=run.aggregate,
            updates=lambda: ((candidate.node_id, run.update_of(candidate)) for candidate in run.kept),
            payloads=lambda: ((candidate.node_id, candidate.load_payload()) for candidate in run.kept),
        )


def _saturated(values: Vector) -> Vector:
    """Replace each infinity by the largest number of the dtype."""
    if not is_float(values.dtype):
        return values
    from ml_dtypes import finfo

    largest = finfo(values.dtype).max  # type: ignore[no-untyped-call]
    return np.asarray(np.where(np.isinf(values), np.sign(values) * largest, values), values.dtype)


def _name(rule: records.Rule | None, default: str) -> str:
    return rule.name if rule else default
