"""Where compromised clients meet, once a round, between training and publishing.

They are in different processes, so one more process is the adversary. Its channel to them is its own: it is not
on the network that the interceptor sees, nor on the ledger.
"""

import copy
import multiprocessing
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedwitness.chaincode.records import GlobalModel
from fedwitness.fl_nodes.nodes.hooks import Report
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.nodes.steps import Abandoned
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .base import CollusionContext, overridden
from .campaign import Campaign
from .checks import as_arrays, is_same, require


@dataclass(frozen=True)
class _Deposit:
    round_id: int
    cohort: list[str]
    node_id: str
    worker: int
    update: Weights | None
    base: Weights | None


class Collusion:
    """Made before the processes fork. `campaigns` are all the attacks on clients."""

    def __init__(self, campaigns: Sequence[Campaign], workers: int, classes: int, report: Report) -> None:
        self._on_clients = campaigns
        self._campaigns = [c for c in campaigns if overridden(c.attack, ("attack_together",))]
        self._classes = classes
        self._report = report
        fork = multiprocessing.get_context("fork")
        self._deposits = fork.SimpleQueue()
        self._verdicts = [fork.SimpleQueue() for _ in range(workers)]
        self._waiting: dict[tuple[int, str], Future[Weights]] = {}

    def listen(self, worker: int) -> None:
        """In each worker's process."""
        self._worker = worker

        def deliver() -> None:
            while True:
                round_id, node_id, verdict = self._verdicts[worker].get()
                agreed = self._waiting.pop((round_id, node_id))
                if isinstance(verdict, Abandoned):
                    agreed.set_exception(verdict)
                else:
                    agreed.set_result(verdict)

        threading.Thread(target=deliver, daemon=True).start()

    def meet(
        self, node_id: str, update: Weights | None, opening: GlobalModel, base: Weights | None
    ) -> Future[Weights] | None:
        round_id, agreed = opening.round_id, None
        colluders, awaited = self._parties(round_id, opening.cohort)
        if node_id in colluders and update is not None:
            agreed = self._waiting[round_id, node_id] = Future[Weights]()
        if node_id in awaited:
            self._deposits.put(
                _Deposit(round_id, opening.cohort, node_id, self._worker, update, base if agreed else None)
            )
        return agreed

    def serve(self, memory: StateFolder) -> None:
        """In the adversary's process."""
        states: list[dict[Any, Any]] = [{} for _ in self._campaigns]
        pairs = zip(self._campaigns, states, strict=True)
        parts = [part for campaign, state in pairs for part in campaign.remembered(state)]
        self._state_store = StateStore(memory, "colluders", parts)
        round_id, deposits = 0, dict[str, _Deposit]()
        while True:
            deposit: _Deposit = self._deposits.get()
            if deposit.round_id > round_id:
                round_id, deposits = deposit.round_id, {}
            if deposit.round_id == round_id:
                deposits[deposit.node_id] = deposit
                if len(deposits) == len(self._parties(round_id, deposit.cohort)[1]):
                    self._decide([deposits[node] for node in deposit.cohort if node in deposits], states)

    def _parties(self, round_id: int, cohort: list[str]) -> tuple[set[str], set[str]]:
        """The round's colluders, and all whose updates the adversary waits for."""
        present = [c for c in self._campaigns if c.is_active(round_id) and not c.targets.isdisjoint(cohort)]
        colluders = {node_id for campaign in present for node_id in campaign.targets.intersection(cohort)}
        return colluders, set(cohort) if any(campaign.attack.sees_honest for campaign in present) else colluders

    def _decide(self, deposits: list[_Deposit], states: list[dict[Any, Any]]) -> None:
        round_id, cohort = deposits[0].round_id, deposits[0].cohort
        self._state_store.recall(round_id)
        updates = {deposit.node_id: deposit.update for deposit in deposits if deposit.update is not None}
        waiting = {deposit.node_id: deposit for deposit in deposits if deposit.base is not None}
        attacked = {node_id for c in self._on_clients if c.is_active(round_id) for node_id in c.targets}
        honest = {node_id: update for node_id, update in updates.items() if node_id not in attacked}
        abandoned: dict[str, Abandoned] = {}
        for campaign, state in zip(self._campaigns, states, strict=True):
            own = {node_id: updates[node_id] for node_id in waiting if node_id in campaign.targets}
            if not (own and campaign.is_active(round_id)):
                continue
            base = waiting[next(iter(own))].base or {}
            seed_libraries(campaign.rng(round_id, "together", "libraries"))
            context = CollusionContext(
                round_id=round_id,
                node_id=next(iter(own)),
                clients=campaign.clients,
                rng=campaign.rng(round_id, "together", "attack_together"),
                state=state,
                extra=campaign.extra,
                classes=self._classes,
                global_model=copy.deepcopy(base),
                cohort=tuple(cohort),
                honest=copy.deepcopy(honest) if campaign.attack.sees_honest else {},
            )
            try:
                crafted = campaign.call("attack_together", copy.deepcopy(own), context, partial(_for_each, own, base))
            except Abandoned as error:
                abandoned |= dict.fromkeys(own, error)
                continue
            for node_id in (node_id for node_id in own if not is_same(crafted[node_id], own[node_id])):
                campaign.report_act(self._report, round_id, node_id, "together")
            updates |= crafted
        self._state_store.keep(round_id)
        for node_id, deposit in waiting.items():
            self._verdicts[deposit.worker].put((round_id, node_id, abandoned.get(node_id, updates[node_id])))


def _for_each(own: dict[str, Weights], base: Weights, result: object) -> dict[str, Weights]:
    crafted = require(dict, result)
    if crafted.keys() != own.keys():
        raise ValueError("it must return an update for each colluder, by node id")
    return {node_id: as_arrays(base, update) for node_id, update in crafted.items()}
