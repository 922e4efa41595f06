"""Lets colluders try updates on their own copy of the task's defences and aggregator."""

import copy
import statistics
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedwitness.fl_nodes.algorithms.secure.steps import group_name, group_of
from fedwitness.fl_nodes.algorithms.secure.sums import TOO_LONG
from fedwitness.fl_nodes.defenses.pipeline import Pipeline, PipelineRun, Skip
from fedwitness.fl_nodes.defenses.round_data import Candidate, RoundInputs
from fedwitness.fl_nodes.nodes.evaluation import ServerEvaluator
from fedwitness.fl_nodes.parts import Part, has_state, put_back
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.strategy import Strategy
from fedwitness.fl_nodes.weights import Weights, flatten, unflatten, unflatten_update, vector_size

from .known_round import KnownRound, pooled

# How many of the colluders' samples stand in for those that a rule's `server_samples` chooses.
_CHOSEN_SAMPLES = 500


@dataclass(frozen=True)
class RuleTrial:
    """What the rules made of a round. `update` is zero if they left the model as it was."""

    update: Weights
    #: Node id -> the reason, for each client that they left out.
    excluded: dict[str, str]


class RuleAccess:
    """`context.rules`: the task's defences and aggregator, as a member can rebuild them from the ledger.

    What only the server has is replaced: its samples by the colluders', and its secret by a guess. `memory` is the
    rules' state after the rounds in which the attack tried them.
    """

    def __init__(self, round: KnownRound, memory: Part) -> None:
        self._round = round
        self._memory = memory
        self._libraries = round.rng("rules/libraries")
        self._was_tried = False

    def aggregate(self, updates: Mapping[str, Weights]) -> RuleTrial:
        """Run the rules on the round as it would be if the colluders sent these updates. It changes no state."""
        self._was_tried = True
        return self._run(updates)[0]

    def close_round(self, sent: Mapping[str, Weights]) -> None:
        """Bring the rules' state past this round, if the attack follows them."""
        rules = self._round.known.rules
        if (self._was_tried or self._memory) and any(map(has_state, (*rules.defenses, rules.aggregator))):
            self._memory.update(self._run(sent)[1].parts)

    def _run(self, updates: Mapping[str, Weights]) -> tuple[RuleTrial, Pipeline]:
        round, strategy = self._round, self._strategy()
        task, models = strategy.task, round.models(updates)
        excluded = {node_id: "non-finite" for node_id in round.seen if node_id not in models}
        candidates = [self._candidate(node_id, model) for node_id, model in models.items()]
        if task.secure:
            candidates = self._groups(candidates, excluded)
        update = np.zeros(vector_size(round.tensors))
        if candidates and len(models) >= task.min_clients:
            inputs = RoundInputs(round.global_record, round.known.members, round.base, candidates, self._evaluator)
            run = PipelineRun(strategy.pipeline, inputs, strategy.client_weights(inputs))
            with suppress(Skip):
                update = run.aggregate()
            # The rules seed the global generators, which would give the attack the same draws after each trial.
            seed_libraries(self._libraries)
            clients = {candidate.node_id: candidate.clients or [candidate.node_id] for candidate in candidates}
            excluded |= {client: why for name, why in run.outcome.excluded.items() for client in clients[name]}
        with np.errstate(over="ignore"):
            return RuleTrial(unflatten_update(update, round.tensors), excluded), strategy.pipeline

    def _strategy(self) -> Strategy:
        """Return new copies of the rules, with the state that they had as the round opened."""
        known = self._round.known
        try:
            aggregator, defenses, memory = copy.deepcopy((known.rules.aggregator, known.rules.defenses, self._memory))
        except Exception as error:
            raise ValueError(f"to be tried, the rules and their state must allow copy.deepcopy: {error}") from error
        guess = self._round.rng("rules/secret").bytes(32).hex()
        strategy = Strategy(known.task, replace(known.rules, aggregator=aggregator, defenses=defenses, secret=guess))
        if memory:
            put_back(strategy.pipeline.parts, memory)
        return strategy

    def _candidate(self, node_id: str, model: Weights) -> Candidate:
        record = self._round.record(node_id)
        return Candidate(node_id, record.num_samples, model.copy, record)

    def _groups(self, clients: list[Candidate], excluded: dict[str, str]) -> list[Candidate]:
        """Return the groups' means, without the rounding of masks. Those that `max_norm` filters go to `excluded`."""
        round, task = self._round, self._round.known.task
        assert task.secure
        by_group, groups, origin = defaultdict[int, list[Candidate]](list), [], flatten(round.base, round.tensors)
        for client in clients:
            by_group[group_of(client.node_id, round.known.places, task.secure)].append(client)
        for number, members in sorted(by_group.items()):
            names, counts = [member.node_id for member in members], [member.num_samples for member in members]
            rows = np.clip(
                [flatten(m.load(), round.tensors) - origin for m in members], -task.secure.clip, task.secure.clip
            )
            mean = np.average(rows, axis=0, weights=counts if task.weighting == "samples" else None)
            if len(members) < task.secure.min_clients:
                excluded |= dict.fromkeys(names, "too-few-clients")
            elif task.secure.max_norm is not None and np.linalg.norm(mean) > task.secure.max_norm:
                excluded |= dict.fromkeys(names, f"filtered:{TOO_LONG}")
            else:
                model = (round.base | unflatten(origin + mean, round.tensors)).copy
                groups.append(Candidate(group_name(number), sum(counts), model, clients=names, load_update=mean.copy))
        return groups

    @cached_property
    def _evaluator(self) -> ServerEvaluator:
        """Answers a rule from the colluders' samples, of which it takes as many as the server has."""
        round, known = self._round, self._round.known
        rules = Strategy(known.task, known.rules).pipeline.rules
        pool = pooled(round.samples())
        order = round.rng("rules/samples").permutation(len(pool))
        by_rule = {label: pool[order[: rule.root_samples or _CHOSEN_SAMPLES]] for label, rule in rules.items()}
        size = max(rule.root_samples for rule in rules.values())
        # The server repeats its samples, to take as many steps as a typical client.
        root = (
            pool[np.resize(order[:size], max(size, statistics.median_low(known.joined().values())))] if size else None
        )
        return ServerEvaluator(known.model.engine(), known.model.data, known.task.cohort_rule.seed, (), root, by_rule)
