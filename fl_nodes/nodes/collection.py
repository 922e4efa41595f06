"""The server's side of an open round: it reads the answers, selects on metadata, and fetches the files."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_args

from fedwitness.chaincode import records

from ..algorithms.secure.sums import GroupSum
from ..events import ClientExcluded, ModelFound, RefusalNoticed, model_fields
from ..exchange.transfers import Transfers
from ..history import Round, Signed
from ..round_rules import fault_in_metadata, files_of
from ..weights import UnusableModel
from .node import Fallback, Node
from .runtime import ServerRuntime
from .task_view import TaskView
from .waiting import Wait
from .witnessing import Loss

# What a client that has trained answers with.
Offer = records.LocalModel | records.MaskKey


@dataclass(frozen=True)
class RoundResults:
    """An account of every member of a cohort, in node order. `tx_ids` are those of the answers that were read."""

    included: Sequence[Offer] = field(default_factory=list)
    excluded: dict[str, records.Exclusion] = field(default_factory=dict)
    tx_ids: dict[str, str] = field(default_factory=dict)
    #: Under secure aggregation: the open sums, and the digest of the groups' results.
    sums: Sequence[GroupSum] = ()
    results_sha256: str | None = None
    #: The file of each client that is excluded for a failed transfer.
    losses: Sequence[Loss] = ()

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

    @property
    def local_models(self) -> list[records.LocalModel]:
        return [record for record in self.included if isinstance(record, records.LocalModel)]

    def with_sums(self, sums: Sequence[GroupSum], results_sha256: str) -> "RoundResults":
        return replace(self, sums=sums, results_sha256=results_sha256)

    def without(self, reasons: Mapping[str, records.Exclusion]) -> "RoundResults":
        excluded = {**self.excluded, **reasons}
        return replace(
            self,
            included=[record for record in self.included if record.node_id not in reasons],
            excluded={node_id: excluded[node_id] for node_id in records.in_node_order(excluded)},
            tx_ids={node: tx_id for node, tx_id in self.tx_ids.items() if reasons.get(node) not in records.UNREAD},
            sums=[group for group in self.sums if not reasons.keys() >= set(group.clients)],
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
        self._last_losses: dict[str, Loss] = {}

    def collect(
        self,
        global_record: records.GlobalModel,
        block: int,
        on_answer: Callable[[Signed[Any]], None] = lambda answer: None,
        too_late: Set[str] = frozenset(),
    ) -> RoundResults:
        """Wait until each member of the cohort is accounted for, or the round's time is up. `too_late` are absent."""
        round_id, awaited = global_record.round_id, set(global_record.cohort) - too_late
        wait, tx_ids = self.wait(round_id, block), {}
        faults: dict[str, records.Exclusion] = {}
        offers: dict[str, Offer] = {}
        fetches: dict[str, Future[records.Exclusion | None]] = {}
        for answer in wait.for_answers(awaited, partial(self._view.answers, self._node.gateway, round_id)):
            on_answer(answer)
            record, client = answer.record, answer.record.node_id
            tx_ids[client] = answer.tx_id
            if fault := self._select(record):
                faults[client] = fault
                continue
            offers[client] = record
            if isinstance(record, records.LocalModel):
                files = files_of(record, self._view.task)
                fetches[client] = self._transfers.start(partial(self.fetch, record, files, wait))
        for client in records.in_node_order(awaited | too_late):
            why = f"no answer within the round's {self._round_timeout:g} s"
            faults[client] = self._exclude(round_id, client, "absent", why)
        faults |= {client: fault for client, fetch in fetches.items() if (fault := fetch.result())}
        return RoundResults(
            included=[offers[client] for client in global_record.cohort if client not in faults],
            excluded={client: faults[client] for client in global_record.cohort if client in faults},
            tx_ids=tx_ids,
            losses=self.losses((offer for offer in offers.values() if isinstance(offer, records.LocalModel)), faults),
        )

    def losses(
        self, offers: Iterable[records.LocalModel | records.Masked], excluded: Mapping[str, records.Exclusion]
    ) -> list[Loss]:
        """Return what was lost of those records whose clients are excluded for a failed transfer."""
        lost = (offer for offer in offers if excluded.get(offer.node_id) in get_args(records.TransferFault))
        seen = ((offer, self._last_losses.get(offer.node_id)) for offer in lost)
        # A secure round's exclusion may be from before a restart.
        return [loss if loss and loss.record == offer else Loss.of(offer) for offer, loss in seen]

    def wait(self, round_id: int, block: int) -> Wait:
        return Wait(self._node, round_id, block, self._round_timeout)

    def fetch(
        self,
        record: records.LocalModel | records.Masked,
        files: Iterable[tuple[records.FileRef, list[records.Tensor]]],
        wait: Wait,
    ) -> records.Exclusion | None:
        """Fetch and check a client's files. Returns the reason to exclude it, if there is one."""
        with wait.shown_as("upload", awaited := {record.node_id}):
            if (fault := self._fetch(record, files, wait)) not in ("unreachable", "fetch-timeout"):
                awaited.clear()
        return fault

    def _fetch(
        self,
        record: records.LocalModel | records.Masked,
        files: Iterable[tuple[records.FileRef, list[records.Tensor]]],
        wait: Wait,
    ) -> records.Exclusion | None:
        store, has_time = self._node.store, partial(wait.has_time, record.node_id)
        try:
            for file, tensors in files:
                # Kept before it is judged: a bad file is the evidence for its own exclusion.
                keep = partial(store.receive, file, record.node_id)
                try:
                    self._node.fetch(self._view, record, file, keep, has_time, self._fallback)
                except UnusableModel as error:
                    self._last_losses[record.node_id] = Loss(record, file, self._node.exchange.is_refusal(error))
                    raise
                store.open(file.sha256, record.node_id, tensors)
        except UnusableModel as error:
            return self._exclude(record.round_id, record.node_id, error.reason, str(error))
        return None

    def _select(self, record: Offer | records.Decline) -> records.Exclusion | None:
        """Return why there is nothing to fetch for this answer, if so."""
        if isinstance(record, records.Decline):
            self._node.emit(RefusalNoticed(node_id=record.node_id, round_id=record.round_id, reason=record.reason))
            return "declined"
        if isinstance(record, records.LocalModel):
            self._node.emit(ModelFound(node_id=self._node.node_id, **model_fields(record)))
        if fault := fault_in_metadata(record, self._view.task):
            return self._exclude(record.round_id, record.node_id, fault, "it was not selected, so not fetched")
        return None

    def _exclude(self, round_id: int, client: str, reason: records.Exclusion, detail: str) -> records.Exclusion:
        self._node.emit(ClientExcluded(node_id=client, round_id=round_id, reason=reason, detail=detail))
        return reason
