"""Runs `attack_together` on the colluders' updates, once a round, between training and publishing.

The colluders are in different processes, so the hook runs in one more: the adversary's. It talks to them through
queues, which neither the interceptor nor the ledger sees.
"""

import copy
import multiprocessing
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedwitness.chaincode.records import GlobalModel
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.nodes.steps import Abandoned
from fedwitness.fl_nodes.nodes.trainer import Draft
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .base import CollusionContext, overridden
from .campaign import Campaign
from .checks import as_update, is_same, require
from .model_access import TaskModel
from .on_nodes import model_fields

# The owner of the state that `attack_together` keeps.
COLLUDERS = "colluders"


@dataclass(frozen=True)
class _Submission:
    round_id: int
    cohort: list[str]
    node_id: str
    worker: int
    update: Weights | None
    base: Weights | None


class Collusion:
    """The channel between colluders. Made before the processes fork. `campaigns` are all those on clients."""

    def __init__(self, campaigns: Sequence[Campaign], workers: int, emit: Emit) -> None:
        self._on_clients = campaigns
        self._campaigns = [c for c in campaigns if overridden(c.attack, ("attack_together",))]
        self._emit = emit
        fork = multiprocessing.get_context("fork")
        self._submissions = fork.SimpleQueue()
        self._results = [fork.SimpleQueue() for _ in range(workers)]
        self._waiting: dict[tuple[int, str], tuple[Draft, Future[Draft]]] = {}

    def listen(self, worker: int) -> None:
        """Start to receive the crafted updates, in a worker's process."""
        self._worker = worker

        def deliver() -> None:
            while True:
                round_id, node_id, result = self._results[worker].get()
                draft, agreed = self._waiting.pop((round_id, node_id))
                if isinstance(result, Abandoned):
                    agreed.set_exception(result)
                else:
                    agreed.set_result(replace(draft, update=result))

        threading.Thread(target=deliver, daemon=True).start()

    def submit(self, node_id: str, global_record: GlobalModel, draft: Draft | None) -> Future[Draft] | None:
        """Send the adversary a client's draft, or None if it has none. For a colluder, returns the crafted draft."""
        round_id, cohort, agreed, base = global_record.round_id, global_record.cohort, None, None
        colluders, awaited = self._participants(round_id, cohort)
        if node_id in colluders and draft:
            agreed, base = Future[Draft](), draft.assignment.base
            self._waiting[round_id, node_id] = draft, agreed
        if node_id in awaited:
            self._submissions.put(
                _Submission(round_id, cohort, node_id, self._worker, draft.update if draft else None, base)
            )
        return agreed

    def serve(self, state_folder: StateFolder, model: TaskModel) -> None:
        """Run the colluders' hooks, in the adversary's process."""
        self._model, states = model, list[dict[Any, Any]]({} for _ in self._campaigns)
        pairs = zip(self._campaigns, states, strict=True)
        parts = {name: part for campaign, state in pairs for name, part in campaign.parts(state).items()}
        self._state_store = StateStore(state_folder, COLLUDERS, parts)
        round_id, submissions = 0, dict[str, _Submission]()
        while True:
            submission: _Submission = self._submissions.get()
            if submission.round_id > round_id:
                round_id, submissions = submission.round_id, {}
            if submission.round_id == round_id:
                submissions[submission.node_id] = submission
                if len(submissions) == len(self._participants(round_id, submission.cohort)[1]):
                    self._craft_updates(
                        [submissions[node] for node in submission.cohort if node in submissions], states
                    )

    def _participants(self, round_id: int, cohort: list[str]) -> tuple[set[str], set[str]]:
        """Return the round's colluders, and all whose updates the adversary waits for."""
        present = [c for c in self._campaigns if c.is_active(round_id) and not c.targets.isdisjoint(cohort)]
        colluders = {node_id for campaign in present for node_id in campaign.targets.intersection(cohort)}
        return colluders, set(cohort) if any(campaign.attack.sees_honest for campaign in present) else colluders

    def _craft_updates(self, submissions: list[_Submission], states: list[dict[Any, Any]]) -> None:
        round_id, cohort = submissions[0].round_id, submissions[0].cohort
        self._state_store.recall(round_id)
        updates = {submission.node_id: submission.update for submission in submissions if submission.update is not None}
        waiting = {submission.node_id: submission for submission in submissions if submission.base is not None}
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
                **model_fields(self._model, base),
                cohort=tuple(cohort),
                honest=copy.deepcopy(honest) if campaign.attack.sees_honest else {},
            )
            try:
                crafted = campaign.call("attack_together", copy.deepcopy(own), context, partial(_as_updates, own, base))
            except Abandoned as error:
                abandoned |= dict.fromkeys(own, error)
                continue
            for node_id in (node_id for node_id in own if not is_same(crafted[node_id], own[node_id])):
                campaign.report_act(self._emit, round_id, node_id, "together")
            updates |= crafted
        self._state_store.keep(round_id)
        for node_id, submission in waiting.items():
            self._results[submission.worker].put((round_id, node_id, abandoned.get(node_id, updates[node_id])))


def _as_updates(own: dict[str, Weights], base: Weights, result: object) -> dict[str, Weights]:
    crafted = require(dict, result)
    if crafted.keys() != own.keys():
        raise ValueError("it must return an update for each colluder, by node id")
    return {node_id: as_update(base, update) for node_id, update in crafted.items()}
