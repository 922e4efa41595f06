"""Runs `attack_together` on the colluders' updates, once a round, between training and publishing.

The colluders are in different processes, so the hook runs in one more: the adversary's. It talks to them through
queues, which neither the interceptor nor the ledger sees.
"""

import copy
import multiprocessing
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fedwitness.chaincode.records import GlobalModel
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.nodes.steps import Abandoned
from fedwitness.fl_nodes.nodes.trainer import Draft
from fedwitness.fl_nodes.parts import Part
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .audit_access import AuditAccess
from .base import CollusionContext, overridden
from .campaign import Campaign
from .checks import as_update, is_same, require
from .known_round import KnownRound, KnownTask
from .on_nodes import model_fields
from .rule_access import RuleAccess

# The owner of the state that `attack_together` keeps.
COLLUDERS = "colluders"


@dataclass(frozen=True)
class _Submission:
    global_record: GlobalModel
    node_id: str
    worker: int
    update: Weights | None
    figures: Mapping[str, Any]
    base: Weights | None


@dataclass(frozen=True)
class _Memory:
    """What one attack keeps from round to round: its `context.state`, and that of `context.rules` and `.audit`."""

    state: Part = field(default_factory=dict)
    rules: Part = field(default_factory=dict)
    audit: Part = field(default_factory=dict)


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
            update, figures = (draft.update, draft.figures) if draft else (None, {})
            self._submissions.put(_Submission(global_record, node_id, self._worker, update, figures, base))
        return agreed

    def serve(self, state_folder: StateFolder, known: KnownTask) -> None:
        """Run the colluders' hooks, in the adversary's process."""
        self._known, self._memories = known, [(campaign, _Memory()) for campaign in self._campaigns]
        parts = {name: part for c, memory in self._memories for name, part in c.parts(memory.state).items()}
        for campaign, memory in self._memories:  # Last, since `state_migration` relies on the order.
            parts |= {f"attack.{campaign.index}.rules": memory.rules, f"attack.{campaign.index}.audit": memory.audit}
        self._state_store = StateStore(state_folder, COLLUDERS, parts)
        round_id, submissions = 0, dict[str, _Submission]()
        while True:
            submission: _Submission = self._submissions.get()
            opened = submission.global_record
            if opened.round_id > round_id:
                round_id, submissions = opened.round_id, {}
            if opened.round_id == round_id:
                submissions[submission.node_id] = submission
                if len(submissions) == len(self._participants(round_id, opened.cohort)[1]):
                    self._craft_updates([submissions[node] for node in opened.cohort if node in submissions])

    def _participants(self, round_id: int, cohort: list[str]) -> tuple[set[str], set[str]]:
        """Return the round's colluders, and all whose updates the adversary waits for."""
        present = [c for c in self._campaigns if c.is_active(round_id) and not c.targets.isdisjoint(cohort)]
        colluders = {node_id for campaign in present for node_id in campaign.targets.intersection(cohort)}
        return colluders, set(cohort) if any(campaign.attack.sees_honest for campaign in present) else colluders

    def _craft_updates(self, submissions: list[_Submission]) -> None:
        opened = submissions[0].global_record
        round_id, figures = opened.round_id, {submission.node_id: submission.figures for submission in submissions}
        self._state_store.recall(round_id)
        updates = {submission.node_id: submission.update for submission in submissions if submission.update is not None}
        waiting = {submission.node_id: submission for submission in submissions if submission.base is not None}
        abandoned: dict[str, Abandoned] = {}
        for campaign, memory in self._memories:
            own = {node_id: updates[node_id] for node_id in waiting if node_id in campaign.targets}
            if not (own and campaign.is_active(round_id)):
                continue
            seen = dict(updates) if campaign.attack.sees_honest else own
            round = KnownRound(
                self._known,
                opened,
                base=waiting[next(iter(own))].base or {},
                colluders=tuple(own),
                seen=seen,
                figures={node_id: figures[node_id] for node_id in seen},
                unseen=[] if campaign.attack.sees_honest else [n for n in opened.cohort if n not in campaign.targets],
                rng=partial(campaign.rng, round_id, "together"),
            )
            try:
                crafted = self._craft(campaign, memory, round)
            except Abandoned as error:
                abandoned |= dict.fromkeys(own, error)
                continue
            for node_id in (node_id for node_id in own if not is_same(crafted[node_id], own[node_id])):
                campaign.report_act(self._emit, round_id, node_id, "together")
            updates |= crafted
        self._state_store.keep(round_id)
        for node_id, submission in waiting.items():
            self._results[submission.worker].put((round_id, node_id, abandoned.get(node_id, updates[node_id])))

    def _craft(self, campaign: Campaign, memory: _Memory, round: KnownRound) -> dict[str, Weights]:
        """Call one attack's hook, and return the updates of its colluders."""
        round_id, own = round.global_record.round_id, {node_id: round.seen[node_id] for node_id in round.colluders}
        attacked = {node_id for c in self._on_clients if c.is_active(round_id) for node_id in c.targets}
        seed_libraries(round.rng("libraries"))
        plain = campaign.context(round_id, "together", "attack_together", memory.state, self._emit)
        context = CollusionContext(
            **vars(replace(plain, node_id=round.colluders[0])),
            **model_fields(self._known.model, round.base),
            members=self._known.members,
            cohort=tuple(round.global_record.cohort),
            honest=copy.deepcopy({n: update for n, update in round.seen.items() if n not in attacked}),
            colluders=tuple(own),
            samples=round.samples(),
            task=self._known.task,
            rules=RuleAccess(round, memory.rules),
            audit=AuditAccess(round, memory.audit),
        )

        def job() -> dict[str, Weights]:
            crafted = _as_updates(own, round.base, campaign.attack.attack_together(copy.deepcopy(own), context))
            context.rules.close_round(crafted)
            context.audit.close_round(crafted)
            return crafted

        return campaign.guarded("attack_together", context, job)


def _as_updates(own: dict[str, Weights], base: Weights, result: object) -> dict[str, Weights]:
    crafted = require(dict, result)
    if crafted.keys() != own.keys():
        raise ValueError("it must return an update for each colluder, by node id")
    return {node_id: as_update(base, update) for node_id, update in crafted.items()}
