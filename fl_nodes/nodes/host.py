"""Where the process around a server or a worker has its say: an experiment's, or a silo's."""

import math
from collections.abc import Collection
from contextlib import AbstractContextManager

from fedwitness.chaincode import records

from .steps import Step, unwatched
from .task_view import TaskView


class Host:
    """What the process around a server does at the turns of its rounds. As it stands, nothing."""

    #: The last round whose score is on record.
    scored = 0

    def opening(self, round_id: int, sha256: str) -> None:
        """Just before the round's global model is published."""

    def reopened(self, opening: records.GlobalModel, block: int, answered: Collection[str]) -> None:
        """The server has found this round open on the ledger, and is ready to go on with it."""

    def has_seen_all_join(self) -> bool:
        """It may wait for that. If not, the server asks the ledger about each client."""
        return False

    def is_worth_awaiting(self, client: str) -> bool:
        return True

    def clients_last_busy(self) -> float:
        """When a client was last known to be at work, by the round's clock. `round_timeout` counts from then."""
        return -math.inf

    def before_closing(self, view: TaskView) -> None:
        """The time that this takes is no part of the round's."""

    def watch(self, step: Step) -> AbstractContextManager[None]:
        return unwatched(step)


class WorkerHost:
    """What the process around a worker does about clients that take too long. As it stands, nothing."""

    #: A client that takes longer to get the global model sits the round out, however long that stays open.
    download_seconds = math.inf

    def watch(self, step: Step) -> AbstractContextManager[None]:
        return unwatched(step)

    def gave_up(self, client: str, step: Step) -> None:
        """The client will not answer in this round, since `step` was abandoned."""
