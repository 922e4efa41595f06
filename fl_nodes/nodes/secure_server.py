"""The server's side of a secure round: it publishes each group's requests, and gathers the replies and the vectors."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedwitness.chaincode import records

from ..algorithms.secure.encoding import Layout
from ..algorithms.secure.server import Coordinator
from ..algorithms.secure.steps import are_as_signed, exclusions, group_of, replies_of, result_of
from ..algorithms.secure.sums import open_sums
from ..events import ClientExcluded, CostMeasured, PhasePublished, RefusalNoticed, SumOpened
from ..exchange.transfers import Transfers
from ..history import PhaseStep, Round, Signed
from .collection import Collector, RoundResults
from .mask_memory import load_vector
from .node import Node
from .runtime import ServerRuntime
from .task_view import ForgedRecord, TaskView
from .waiting import Wait

_DETAILS = {
    "dropped-out": "it did not reply in time",
    "withdrew": "it refused the request",
    "bad-confirmation": "its confirmation does not fit the sum or its own vector",
    "too-large": "its vector was not fetched",
    "too-few-to-sum": "too few clients were left for a sum",
    "not-unmasked": "the sum could not be opened",
}
# What the clients owe after each request.
_OWED = {"roster": "masked update", "sum": "confirmation", "unmask": "unmasking", "recover": "recovery shares"}


@dataclass(frozen=True)
class SecureCollector:
    """Runs a round's steps, with all groups in step with each other. After a restart, it goes on from the ledger."""

    node: Node[ServerRuntime]
    view: TaskView
    collector: Collector
    transfers: Transfers
    new_coordinator: Callable[..., Coordinator]

    def collect(self, global_record: records.GlobalModel, block: int) -> RoundResults:
        """Gather the keys, and take each group to its result."""
        layout, store = Layout(self.view.task), self.node.store
        round, results, block = self._gather_keys(global_record, block, layout)
        self._fetch_again(round, layout)
        coordinator = self.new_coordinator(
            layout,
            round.number,
            round.keys,
            lambda masked: load_vector(store, masked.sha256, layout),
            lambda arrays: store.save(arrays).ref,
        )
        members: dict[int, list[str]] = {group: [] for group in range(layout.terms.groups)}
        for client in results.samples:
            members[group_of(client, round.places, layout.terms)].append(client)
        self._publish(round, [coordinator.first_request(g, c) for g, c in members.items() if g not in round.steps])
        while running := [steps for steps in round.steps.values() if not result_of(steps)]:
            faults, block = self._gather_replies(round, running, block, layout)
            started, requests = time.monotonic(), [coordinator.next_request(steps, faults) for steps in running]
            self.node.emit(CostMeasured(round_id=round.number, seconds_aggregation=time.monotonic() - started))
            self._publish(round, requests)

        excluded = {c: why for steps in round.steps.values() for c, why in exclusions(steps, layout.terms).items()}
        for client in filter(lambda client: excluded[client] in _DETAILS, records.in_node_order(excluded)):
            why = excluded[client]
            self.node.emit(ClientExcluded(node_id=client, round_id=round.number, reason=why, detail=_DETAILS[why]))
        digest = records.results_digest([round.steps[group][-1].request.tx_id for group in members])
        for one in (sums := open_sums(layout.task, round, store.load)):
            about: dict[str, Any] = {
                "group": one.name,
                "clients": len(one.clients),
                "rounding_error": one.rounding_error,
            }
            self.node.emit(SumOpened(node_id=self.node.node_id, round_id=round.number, **about))
        all_steps = itertools.chain.from_iterable(round.steps.values())
        last_vectors = {c: masked for step in all_steps for c, masked in replies_of(step, records.Masked).items()}
        losses = self.collector.losses(last_vectors.values(), excluded)
        return replace(results.without(excluded).with_sums(sums, digest), losses=losses)

    def _gather_keys(self, record: records.GlobalModel, block: int, layout: Layout) -> tuple[Round, RoundResults, int]:
        gateway, places = self.node.gateway, self.view.roster.places
        round = Round(Signed(record, 0, ""), (), places=places)
        found, through = self.view.steps(gateway, record.round_id)
        answers = self.view.records_of(gateway, record.round_id) if found else {}
        for signed in (*answers.values(), *found):
            round.add(signed)
        # A group that began before a restart has the clients that it began with.
        begun = {client for steps in round.steps.values() for client in steps[0].request.record.clients}
        settled = {c for c in record.cohort if group_of(c, places, layout.terms) in round.steps}
        results = self.collector.collect(record, block, round.add, settled - round.answers.keys())
        # Going on from other records than it read before, it would sign a proof against itself.
        if not (begun <= results.samples.keys() and all(are_as_signed(s, round.keys) for s in round.steps.values())):
            raise ForgedRecord(f"the gateway shows other records of round {round.number} than the server read before")
        return round, results.without(dict.fromkeys(settled.intersection(results.samples) - begun, "absent")), through

    def _fetch_again(self, round: Round, layout: Layout) -> None:
        """After a restart, try each past transfer once more, as a plain round does, so that its costs are counted."""
        no_retries = Wait(self.node, round.number, 0, -math.inf)
        jobs = (
            partial(self.collector.fetch, masked, [(masked.file, layout.masked_tensors)], no_retries)
            for steps in round.steps.values()
            for step, after in itertools.pairwise(steps)
            for client, masked in replies_of(step, records.Masked).items()
            if client not in after.request.record.silent and masked.size <= layout.largest_vector
        )
        for _ in self.transfers.as_done(jobs):
            pass  # The request that followed has settled who is in the sum.

    def _gather_replies(
        self, round: Round, running: Sequence[Sequence[PhaseStep]], block: int, layout: Layout
    ) -> tuple[Mapping[str, records.Exclusion], int]:
        """Wait for the replies to each group's last step. Returns the faults of the vectors that they name."""
        asked = {client: steps[-1] for steps in running for client in _expected(steps)}
        wait, fetches = self.collector.wait(round.number, block), dict[str, Future[records.Exclusion | None]]()
        awaited = {client for client, step in asked.items() if client not in step.replies}
        # A vector is fetched as soon as it is named. Other replies are of use only together.
        has_vectors = any(isinstance(steps[-1].request.record, records.RosterRequest) for steps in running)

        def poll(block: int, seconds: float) -> tuple[list[Signed[records.Reply]], int]:
            wanted = 1 if has_vectors else len(awaited)
            found, block = self.view.new_phases(self.node.gateway, round.number, "reply", block, seconds, wanted)
            due = (s for s in found if s.record.node_id in asked)
            return [s for s in due if s.record.request_tx_id == asked[s.record.node_id].request.tx_id], block

        known = [step.replies[client] for client, step in asked.items() if client in step.replies]
        owed = " or ".join(sorted({_OWED[steps[-1].request.record.phase] for steps in running}))
        for reply in itertools.chain(known, wait.for_answers(awaited, poll, owed)):
            round.add(reply)
            if isinstance(left := reply.record, records.Withdraw):
                self.node.emit(RefusalNoticed(node_id=left.node_id, round_id=round.number, reason=left.reason))
            if isinstance(masked := reply.record, records.Masked) and masked.size <= layout.largest_vector:
                files = [(masked.file, layout.masked_tensors)]
                fetches[masked.node_id] = self.transfers.start(partial(self.collector.fetch, masked, files, wait))
        return {client: fault for client, fetch in fetches.items() if (fault := fetch.result())}, wait.block

    def _publish(self, round: Round, requests: Sequence[records.Request]) -> None:
        def publish(request: records.Request) -> Signed[records.Request]:
            self.node.emit(PhasePublished.of(request))
            receipt = self.node.gateway.submit("roundPhase", request)
            return Signed(request, receipt.block, receipt.tx_id)

        for signed in self.transfers.as_done(partial(publish, request) for request in requests):
            round.add(signed)


def _expected(steps: Sequence[PhaseStep]) -> Sequence[str]:
    """Return the clients whose reply to the last step is worth waiting for."""
    request = steps[-1].request.record
    return list(replies_of(steps[-2], records.Open)) if isinstance(request, records.RecoverRequest) else request.clients
