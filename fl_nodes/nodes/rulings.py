"""What the server decides by the task's rules and its hooks: whom it draws, and what their models add up to."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster

from ..defenses.pipeline import Candidate, Pipeline
from ..defenses.upsample import Scout
from ..learning.engine import Hyperparameters
from ..randomness import generator
from ..round_rules import median_accuracy
from ..selection.cohorts import Selection
from ..weights import Weights, first_non_finite, load_weights
from .collection import RoundResults
from .evaluation import ServerData
from .node import Node
from .past import PastRound
from .state import StateFolder, StateStore


class Rulings:
    """It holds all that the rules remember, and never calls the ledger. `roster` is kept current by its owner."""

    def __init__(
        self,
        node: Node,
        task: records.Task,
        roster: Roster,
        hyperparameters: Hyperparameters,
        rules: tuple[Selection, Pipeline],
        own: ServerData,
        memory: StateFolder | None,
    ) -> None:
        self._node = node
        self._task = task
        self._roster = roster
        self._hyperparameters = hyperparameters
        self._selection, self._pipeline = rules
        self._own = own
        self._scout = self._selection.upsample and Scout(self._selection.upsample)
        # What the rules remember follows from the models, as long as those are kept and no hook had a hand in it.
        of_rules = [*self._selection.remembered, *self._pipeline.remembered, vars(self._scout) if self._scout else {}]
        parts = [*node.hooks.remembered, *(of_rules if task.keep_models != "all" or node.hooks.remembered else [])]
        self.state_store = StateStore(memory, node.node_id, parts)

    def relive(self, past: Iterable[PastRound], now: int, last: RoundResults | None = None) -> Weights:
        """Brings the rules and the hooks to where they stood when the round `now` was open. Gives its global model."""
        last = last or RoundResults()
        for number, earlier in enumerate(past):
            opening, weights = earlier.opening, self.loader(earlier.opening)()
            if number:
                self.scout_result(weights, last)
            if opening.round_id == now:
                self.state_store.recall(now)
            self.invite(opening.round_id, weights, opening.sha256, last, earlier.roster)
            if opening.round_id < now:
                last = self.settle(weights, earlier.harvest, opening.round_id)[1]
        return weights

    def settle(self, base: Weights, harvest: RoundResults, round_id: int) -> tuple[Weights, RoundResults]:
        harvest = replace(harvest, median_test_accuracy=median_accuracy(harvest.included, self._task))
        harvest = harvest.with_quorum(self._task.min_clients)
        return self._aggregate(base, harvest, round_id) if harvest.included else (base, harvest)

    def scout_result(self, weights: Weights, harvest: RoundResults) -> None:
        if self._scout:
            loaders = {record.node_id: self.loader(record) for record in harvest.included}
            self._scout.see(weights, harvest.excluded, loaders, self._own.target_loss)

    def invite(
        self, round_id: int, weights: Weights, sha256: str, last: RoundResults, roster: Roster | None = None
    ) -> list[str]:
        hooks, roster = self._node.hooks, roster or self._roster
        cohort = hooks.cohort(self.draw(roster, round_id, last), round_id, weights, roster.clients)
        for reader in cohort:
            self._node.offer(sha256, reader, weights, hooks.serve_global(weights, round_id, reader))
        return cohort

    def draw(self, roster: Roster, round_id: int, last: RoundResults) -> list[str]:
        return self._selection.draw(roster, round_id, last.included, self.favoured(roster))

    def favoured(self, roster: Roster) -> list[str]:
        return self._scout.favoured(roster.clients) if self._scout else []

    def loader(self, record: records.ModelRecord) -> Callable[[], Weights]:
        return partial(load_weights, self._node.store.path(record.sha256), self._task.model.tensors)

    def _aggregate(self, base: Weights, harvest: RoundResults, round_id: int) -> tuple[Weights, RoundResults]:
        node, started = self._node, time.monotonic()
        root = None
        if self._pipeline.aggregator.root_samples:
            rng = generator(self._task.cohort_rule.seed, round_id, node.node_id, "root")
            root = self._own.root_model(base, self._hyperparameters, rng)
            if first_non_finite(root):
                root = base  # Its training diverged, so it vouches for no direction.
            harvest = replace(harvest, root_sha256=node.store.save(root).sha256)
        emphasis = (
            node.hooks.emphasis(round_id, base, harvest.samples) if self._pipeline.aggregator.uses_weights else {}
        )
        candidates = [Candidate.of(r, self.loader(r), emphasis.get(r.node_id, 1.0)) for r in harvest.included]
        outcome = self._pipeline.run(round_id, base, candidates, root)
        for label, seen in outcome.seen.items():
            rejected = [client for client in seen if outcome.excluded.get(client) == f"filtered:{label}"]
            filters = bool(self._pipeline.rules[label].filters)
            node.report("rule", round_id=round_id, label=label, seen=seen, rejected=rejected, filters=filters)
        node.report("phase", round_id=round_id, seconds_aggregation=time.monotonic() - started)
        harvest = harvest.without(outcome.excluded)
        if outcome.weights is None:
            node.report("skip", round_id=round_id, why=outcome.why_skipped)
            return base, replace(harvest, skipped="by-rule")
        return node.hooks.aggregate(outcome.weights, round_id, base, harvest.samples), harvest
