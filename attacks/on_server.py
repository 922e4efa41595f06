"""A compromised server: an honest one that calls the attacks' hooks in its steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.records import Exclusion, Task, TransferFault
from fedwitness.fl_nodes.algorithms.secure.server import Coordinator
from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.defenses.round_data import Outcome, RoundInputs
from fedwitness.fl_nodes.nodes.collection import RoundResults
from fedwitness.fl_nodes.nodes.server import Invitation, NextModel, OpenRound, Server
from fedwitness.fl_nodes.nodes.witnessing import Loss
from fedwitness.fl_nodes.parts import Parts
from fedwitness.fl_nodes.round_rules import fault_in_metadata
from fedwitness.fl_nodes.strategy import Rules, Strategy
from fedwitness.fl_nodes.weights import Weights

from .checks import as_cohort, as_exclusions, as_factors, as_same_model, as_served
from .on_nodes import NodeAttacks
from .on_secure_server import AttackedCoordinator


class AttackedStrategy(Strategy):
    """Calls the hooks on the aggregation."""

    def __init__(self, task: Task, rules: Rules, attacks: NodeAttacks) -> None:
        super().__init__(task, rules)
        self._attacks = attacks
        #: The samples of each usable client of the round. Under secure aggregation, the candidates are groups.
        self.samples: Mapping[str, int] = {}

    @property
    def parts(self) -> Parts:
        return self._attacks.parts | super().parts

    @property
    def is_replayable(self) -> bool:
        """Never, since what the attacks did is not all on the ledger."""
        return False

    def client_weights(self, inputs: RoundInputs) -> Vector:
        weights = super().client_weights(inputs)
        if not self.rules.aggregator.uses_weights:
            return weights
        usable = {candidate.node_id: candidate.num_samples for candidate in inputs.candidates}
        even, check = dict.fromkeys(usable, 1.0), partial(as_factors, usable)
        factors = self._attacks.run("attack_weights", even, check, inputs.round_id, inputs.base, included=usable)
        weights *= [factors[client] for client in usable]
        return weights

    def aggregate(self, inputs: RoundInputs) -> Outcome:
        outcome = super().aggregate(inputs)
        if model := outcome.weights:
            trained = {tensor.name: model[tensor.name] for tensor in self.task.model.tensors if not tensor.buffer}
            usable = self.samples if self.task.secure else {c.node_id: c.num_samples for c in inputs.candidates}
            included = {client: samples for client, samples in usable.items() if client not in outcome.excluded}
            check = partial(as_same_model, trained)
            outcome.weights = model | self._attacks.run(
                "attack_aggregate", trained, check, inputs.round_id, inputs.base, included=included
            )
        return outcome


class AttackedServer(Server):
    """Calls the hooks on whom the server excludes and samples, and on what it serves."""

    _strategy: AttackedStrategy
    _coordinator: AttackedCoordinator

    def __init__(self, *args: Any, attacks: NodeAttacks, **options: Any) -> None:
        super().__init__(*args, **options)
        self._attacks = attacks
        self._served_instead: dict[tuple[str, str], Path | None] = {}

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        honest = super().file_for(sha256, caller)
        return honest and self._served_instead.get((sha256, caller.node_id), honest)

    def new_coordinator(self, *parts: Any) -> Coordinator:
        """Run `attack_exclusions` once the keys are in, since a client cannot be taken out of a sum later."""
        self._coordinator = coordinator = AttackedCoordinator(*parts, attacks=self._attacks, gateway=self.node.gateway)
        if self._attacks.has_any(("attack_exclusions",), round_id := coordinator.round_id):
            self._reporter.wait()
            record = self.view.global_record(self.node.gateway, round_id)
            keys = (coordinator.keys[client].record for client in record.cohort if client in coordinator.keys)
            usable = {key.node_id: key.num_samples for key in keys if not fault_in_metadata(key, self.task)}
            coordinator.censor(self._censored(round_id, self._load(record), usable))
        return coordinator

    def call_witnesses(self, current: OpenRound, results: RoundResults) -> None:
        """Leave out the failures that it has made up, unless the attack calls witnesses for those too."""
        if not self._attacks.calls_witnesses(current.record.round_id):
            results = replace(results, losses=[loss for loss in results.losses if loss.refused is not None])
        super().call_witnesses(current, results)

    def close_round(self, current: OpenRound, results: RoundResults) -> NextModel:
        if self.task.secure:
            results = results.without(self._coordinator.never_asked)
            self._strategy.samples = results.samples
            return super().close_round(current, results)
        censored = self._censored(current.record.round_id, self._read(current.record.sha256), results.samples)
        if current.results:  # A repair's results come from the ledger, and lack those already.
            return super().close_round(current, current.results)
        lost = (model for model in results.local_models if censored.get(model.node_id) in get_args(TransferFault))
        self.call_witnesses(current, replace(results, losses=list(map(Loss.of, lost))))
        return super().close_round(current, results.without(censored))

    def invite(self, model: NextModel, members: Sequence[str]) -> Invitation:
        invitation, store, weights = super().invite(model, members), self.node.store, model.weights
        if not invitation.cohort:
            return invitation
        run = partial(self._attacks.run, round_id=model.round_id, base=weights)
        cohort = run("attack_cohort", invitation.cohort, partial(as_cohort, members), members=tuple(members))
        for reader in cohort:
            key = model.stored.sha256, reader
            if (served := run("attack_serve_global", weights, partial(as_served, weights), victim=reader)) is weights:
                self._served_instead.pop(key, None)
            else:
                self._served_instead[key] = store.path(store.save(served).sha256) if served else None
        return replace(invitation, cohort=cohort)

    def _censored(self, round_id: int, base: Weights, usable: Mapping[str, int]) -> dict[str, Exclusion]:
        return self._attacks.run(
            "attack_exclusions", {}, partial(as_exclusions, usable), round_id, base, included=usable
        )
