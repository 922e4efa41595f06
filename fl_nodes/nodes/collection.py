"""The server's side of an open round: it reads the answers, selects on metadata, and fetches the files."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from fedwitness.chaincode import records

from ..events import AwaitingClients, ClientExcluded, ModelFound, model_fields
from ..exchange.transfers import Transfers
from ..history import Round
from ..round_rules import fault_in_metadata, files_of
from ..weights import UnusableModel, load_weights
from .node import Fallback, Node
from .runtime import ServerRuntime
from .task_view import TaskView


@dataclass(frozen=True)
class RoundResults:
    """An account of every member of a cohort, in node order. `tx_ids` are those of the answers that were read."""

    included: list[records.LocalModel] = field(default_factory=list)
    excluded: dict[str, records.Exclusion] = field(default_factory=dict)
    tx_ids: dict[str, str] = field(default_factory=dict)

    @classmethod
    def before_the_rules(cls, closed: Round) -> "RoundResults":
        """Return what the server had in hand when it closed this round."""
        tx_ids = {client: answer.tx_id for client, answer in (closed.models | closed.declines).items()}
        usable = set(closed.usable)
        unusable = {client: why for client, why in closed.excluded.items() if client not in usable}
        return cls(closed.local_records(closed.usable), {}, tx_ids).without(unusable)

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


class Collector:
    """Gathers the answers and the files of a round."""

    def __init__(
        self, node: Node[ServerRuntime], view: TaskView, transfers: Transfers, round_timeout: float, fallback: Fallback
    ) -> None:
        self._node = node
        self._view = view
        self._transfers = transfers
        self._round_timeout = round_timeout
        self._fallback = fallback
        self._one_model_in_memory = threading.Lock()

    def collect(self, global_record: records.GlobalModel, block: int) -> RoundResults:
        """Wait until each member of the cohort is accounted for, or the round's time is up."""
        node, runtime, round_id = self._node, self._node.runtime, global_record.round_id
        started = node.gateway.clock()

        def time_left() -> float:
            return max(0.0, max(started, runtime.clients_last_busy()) + self._round_timeout - node.gateway.clock())

        def has_time(client: str) -> bool:
            return time_left() > 0 and runtime.is_worth_awaiting(client)

        awaited = set(global_record.cohort)
        faults: dict[str, records.Exclusion] = {}
        fetches: dict[str, tuple[records.LocalModel, Future[records.Exclusion | None]]] = {}
        tx_ids = {}
        while awaited:
            if not (left := time_left()):
                started = started if runtime.is_timeout_final(started) else node.gateway.clock()
                left = time_left()
            left = left if any(map(runtime.is_worth_awaiting, awaited)) else 0.0
            answers, block = self._view.answers(node.gateway, round_id, block, left)
            answers = [answer for answer in answers if answer.record.node_id in awaited]
            if not answers:
                if not (left and (worth := list(filter(runtime.is_worth_awaiting, awaited)))):
                    break
                node.emit(AwaitingClients(round_id=round_id, clients=records.in_node_order(worth)[:10]))
            for answer in answers:
                record, client = answer.record, answer.record.node_id
                awaited.discard(client)
                tx_ids[client] = answer.tx_id
                if fault := self._select(record):
                    faults[client] = fault
                else:
                    fetch = partial(self._fetch, record, partial(has_time, client))
                    fetches[client] = record, self._transfers.start(fetch)
        for client in records.in_node_order(awaited):
            why = f"no answer within the round's {self._round_timeout:g} s"
            faults[client] = self._exclude(round_id, client, "absent", why)
        faults |= {client: fault for client, (_, fetch) in fetches.items() if (fault := fetch.result())}
        return RoundResults(
            included=[fetches[client][0] for client in global_record.cohort if client not in faults],
            excluded={client: faults[client] for client in global_record.cohort if client in faults},
            tx_ids=tx_ids,
        )

    def _select(self, record: records.LocalModel | records.Decline) -> records.Exclusion | None:
        """Return why there is nothing to fetch for this answer, if so."""
        if isinstance(record, records.Decline):
            return "declined"
        self._node.emit(ModelFound(node_id=self._node.node_id, **model_fields(record)))
        if fault := fault_in_metadata(record, self._view.task):
            return self._exclude(record.round_id, record.node_id, fault, "it was not selected, so not fetched")
        return None

    def _fetch(self, record: records.LocalModel, has_time: Callable[[], bool]) -> records.Exclusion | None:
        store = self._node.store
        try:
            for file, tensors in files_of(record, self._view.task):
                with store.scratch() as path:
                    self._node.fetch(self._view, record, file, path, has_time, self._fallback)
                    # Kept before it is judged: a bad file is the evidence for its own exclusion.
                    store.keep_fetched(path, file.sha256, record.node_id)
                with self._one_model_in_memory:
                    load_weights(store.path(file.sha256), tensors)
        except UnusableModel as error:
            return self._exclude(record.round_id, record.node_id, error.reason, str(error))
        return None

    def _exclude(self, round_id: int, client: str, reason: records.Exclusion, detail: str) -> records.Exclusion:
        self._node.emit(ClientExcluded(node_id=client, round_id=round_id, reason=reason, detail=detail))
        return reason
