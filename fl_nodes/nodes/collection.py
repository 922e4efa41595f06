"""The server's side of one round: read the answers, select on metadata, fetch as they arrive."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from fedwitness.chaincode import records

from ..exchange.transfers import Transfers
from ..round_rules import fault_in_metadata
from ..weights import UnusableModel, load_weights
from .host import Host
from .node import Node, describe
from .task_view import TaskView


@dataclass(frozen=True)
class RoundResults:
    """An account of every member of a cohort, in node order."""

    included: list[records.LocalModel] = field(default_factory=list)
    excluded: dict[str, records.Exclusion] = field(default_factory=dict)
    tx_ids: dict[str, str] = field(default_factory=dict)
    skipped: str | None = None
    root_sha256: str | None = None
    median_test_accuracy: float | None = None

    @property
    def samples(self) -> dict[str, int]:
        return {record.node_id: record.num_samples for record in self.included}

    def without(self, reasons: Mapping[str, records.Exclusion]) -> "RoundResults":
        excluded = {**self.excluded, **reasons}
        return replace(
            self,
            included=[record for record in self.included if record.node_id not in reasons],
            excluded={node_id: excluded[node_id] for node_id in records.in_node_order(excluded)},
            tx_ids={node: tx_id for node, tx_id in self.tx_ids.items() if reasons.get(node) not in records.UNREAD},
        )

    def with_quorum(self, min_clients: int) -> "RoundResults":
        if len(self.included) >= min_clients:
            return self
        return replace(self.without(dict.fromkeys(self.samples, "too-few-clients")), skipped="too-few-clients")


class Collector:
    def __init__(
        self,
        node: Node,
        view: TaskView,
        transfers: Transfers,
        round_timeout: float,
        host: Host,
    ) -> None:
        self._node = node
        self._view = view
        self._transfers = transfers
        self._round_timeout = round_timeout
        self._host = host
        self._one_model_in_memory = threading.Lock()

    def collect(self, opening: records.GlobalModel, block: int) -> RoundResults:
        """Returns as soon as each member of the cohort is accounted for."""
        node, task, is_worth_awaiting = self._node, self._view.task, self._host.is_worth_awaiting
        started = node.line.clock()

        def time_left() -> float:
            return max(0.0, max(started, self._host.clients_last_busy()) + self._round_timeout - node.line.clock())

        def has_time(client: str) -> bool:
            return time_left() > 0 and is_worth_awaiting(client)

        awaited = set(opening.cohort)
        faults: dict[str, records.Exclusion] = {}
        fetches: dict[str, tuple[records.LocalModel, Future[records.Exclusion | None]]] = {}
        tx_ids = {}
        while awaited:
            if not (left := time_left()):
                started = started if node.confirms_failure(started) else node.line.clock()
                left = time_left()
            left = left if any(map(is_worth_awaiting, awaited)) else 0.0
            answers, block = self._view.answers(node.line, opening.round_id, block, left)
            answers = [answer for answer in answers if answer.record.node_id in awaited]
            if not answers:
                if not (left and (worth := list(filter(is_worth_awaiting, awaited)))):
                    break
                node.report("awaiting", round_id=opening.round_id, clients=records.in_node_order(worth)[:10])
            for answer in answers:
                record = answer.record
                awaited.discard(record.node_id)
                tx_ids[record.node_id] = answer.tx_id
                if isinstance(record, records.Decline):
                    faults[record.node_id] = "declined"
                    continue
                node.report("metadataGet", node_id=node.node_id, **describe(record))
                if fault := fault_in_metadata(record, task):
                    faults[record.node_id] = fault
                    self._report(record.round_id, record.node_id, fault, "it was not selected, so not fetched")
                else:
                    fetches[record.node_id] = (
                        record,
                        self._transfers.start(partial(self._fetch, record, partial(has_time, record.node_id))),
                    )
        for node_id in records.in_node_order(awaited):
            faults[node_id] = "absent"
            self._report(opening.round_id, node_id, "absent", f"no answer within the round's {self._round_timeout:g} s")

        usable = {}
        for node_id, (model, fetch) in fetches.items():
            if failure := fetch.result():
                faults[node_id] = failure
            else:
                usable[node_id] = model
        return RoundResults(
            included=[usable[node_id] for node_id in opening.cohort if node_id not in faults],
            excluded={node_id: faults[node_id] for node_id in opening.cohort if node_id in faults},
            tx_ids=tx_ids,
        )

    def _fetch(self, record: records.LocalModel, has_time: Callable[[], bool]) -> records.Exclusion | None:
        store = self._node.store
        try:
            with store.scratch() as path:
                self._node.fetch(self._view, record, path, has_time)
                # Kept before it is judged: a bad file is the evidence for its own exclusion.
                store.keep_fetched(path, record.sha256, record.node_id)
            with self._one_model_in_memory:
                load_weights(store.path(record.sha256), self._view.task.model.tensors)
        except UnusableModel as error:
            self._report(record.round_id, record.node_id, error.reason, str(error))
            return error.reason
        return None

    def _report(self, round_id: int, node_id: str, reason: records.Exclusion, detail: str) -> None:
        self._node.report("excluded", node_id=node_id, round_id=round_id, reason=reason, detail=detail)
