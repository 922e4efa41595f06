"""Where the process around a server has its say: an experiment's, or a silo's."""

from collections.abc import Collection

from fedwitness.chaincode import records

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

    def before_closing(self, view: TaskView) -> None:
        """The time that this takes is no part of the round's."""
