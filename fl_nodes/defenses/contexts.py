"""What a defence is told in the steps that lie outside aggregation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from fedwitness.chaincode.records import Task

from ..learning.engine import Score
from ..weights import Weights

# a size, and that many bytes
Body = tuple[int, Iterator[bytes]]


@dataclass(frozen=True)
class TaskSize:
    """The size of a task that is about to be created."""

    clients: int
    clients_per_round: int
    rounds: int


@dataclass(frozen=True)
class ObserveContext:
    """A round that has closed, as the server saw it. No audit replays this, so `state` is apart from the rule's."""

    round_id: int
    #: The global model that the round gave.
    model: Weights
    #: For each client that was included, a function that reads its model.
    local_models: Mapping[str, Callable[[], Weights]]
    #: The reason for each client that was not.
    excluded: Mapping[str, str]
    #: Scores a model on the defence's `server_samples`.
    evaluate: Callable[[Weights], Score]
    state: dict[Any, Any]


class Download(Protocol):
    def __call__(self, client: str, path: str, size: int, address: str | None = None) -> Iterator[bytes]:
        """Ask a client's `on_peer_request` for exactly `size` bytes. Only the server may leave out its `address`.

        Iterating raises `UnusableModel` if the transfer fails.
        """


@dataclass(frozen=True)
class FetchContext:
    """A client's file that is on the ledger, but did not reach the server."""

    task: Task
    round_id: int
    holder: str
    holder_address: str
    sha256: str
    size: int
    members: Sequence[str]
    #: The server's own.
    key: EllipticCurvePrivateKey
    download: Download
    #: Keeps these bytes as the file. Raises `UnusableModel` unless they have its digest.
    save: Callable[[Iterator[bytes]], None]


@dataclass(frozen=True)
class ServeContext:
    """A request that a member of the task has made of a client."""

    task: Task
    caller: str
    #: By its digest, a file that this client offers to the server. Whoever is sent it can read the client's update.
    own_file: Callable[[str], Body | None]
    download: Download
