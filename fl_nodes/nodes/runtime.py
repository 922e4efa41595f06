"""All that differs between a simulated node and a deployed one. These defaults do nothing, and never retry."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext

from fedwitness.chaincode import records

from .steps import Step, unwatched
from .task_view import TaskView


class Runtime:
    """The process around a node."""

    def watch(self, step: Step) -> AbstractContextManager[None]:
        """Wrap a stretch in which a plug-in's code runs."""
        return unwatched(step)

    def should_retry(self, reason: str, started: float, has_time: bool) -> bool:
        """Whether to try a failed transfer again. It `started` at that time, and `has_time` while its round lasts."""
        return False

    def is_timeout_final(self, started: float) -> bool:
        """Whether a wait that ran out counts. If the node's own host was the cause, it starts again."""
        return True


class ServerRuntime(Runtime):
    """The process around a server, which is told of the turns of its rounds."""

    #: The last round whose score is on record.
    scored = 0
    #: How soon a wait asks `is_worth_awaiting` again, if the ledger has nothing new.
    recheck_seconds = math.inf

    def before_opening(self, round_id: int, sha256: str) -> None:
        """Called just before the round's global model is published."""

    def reopened(self, global_record: records.GlobalModel, block: int, answered: Collection[str]) -> None:
        """Called when the server has found this round open on the ledger, and is ready to go on with it."""

    def has_seen_all_join(self) -> bool:
        """Whether every client has joined. It may wait for that. If not, the server asks the ledger about each."""
        return False

    def is_worth_awaiting(self, client: str) -> bool:
        return True

    def awaiting(self, step: str, missing: Callable[[], Iterable[str]], round_id: int) -> AbstractContextManager[None]:
        """Wrap a wait for clients' `step`. `missing` returns those that still owe it, and any thread may call it."""
        return nullcontext()

    def has_withdrawal(self) -> bool:
        """Whether a silo has withdrawn. The open round is then the task's last."""
        return False

    def clients_last_busy(self) -> float:
        """When a client was last known to be at work, by the round's clock. `round_timeout` counts from then."""
        return -math.inf

    def before_closing(self, view: TaskView) -> None:
        """Called when a round's models are in. The time that this takes is no part of the round's."""


class ClientRuntime(Runtime):
    """The process around one or more clients."""

    #: A client that takes longer to get the global model sits the round out, however long that stays open.
    download_seconds = math.inf
    #: Whether its clients take a round's global record from the process's own poll, and do not ask for it again.
    shares_reads = True

    def accepts_peer(self, public_key: str) -> bool:
        """Whether its clients may share a secure sum with the holder of this key."""
        return True

    def before_answering(self, client: str, round_id: int) -> None:
        """Called just before the client publishes its model, or declines."""

    def gave_up(self, client: str, step: Step) -> None:
        """Called when the client will not answer in this round, since `step` was abandoned."""

    def fell_silent(self, client: str, round_id: int) -> None:
        """Called when the client has chosen to send nothing more in this round."""
