"""The server's wait for the clients' answers, in a round or in one step of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fedwitness.chaincode.records import in_node_order

from ..events import AwaitingClients
from ..history import Signed
from .node import Node
from .runtime import ServerRuntime
from .task_view import POLL_SECONDS

# (the last block that was read, seconds to wait) -> the answers since, and the block to go on from
Poll = Callable[[int, float], tuple[list[Signed[Any]], int]]


class Wait:
    """Lasts `timeout` from its creation, or from when a client was last at work. `block` is the last one read."""

    def __init__(self, node: Node[ServerRuntime], round_id: int, block: int, timeout: float) -> None:
        self.block = block
        self._node = node
        self._round_id = round_id
        self._timeout = timeout
        self._started = node.gateway.clock()

    def has_time(self, client: str) -> bool:
        return self._time_left() > 0 and self._node.runtime.is_worth_awaiting(client)

    def shown_as(self, step: str, awaited: set[str]) -> AbstractContextManager[None]:
        """Tell the runtime meanwhile that `awaited` owe this step. Those left in it at the end have timed out."""
        return self._node.runtime.awaiting(step, awaited.copy, self._round_id) if self._timeout > 0 else nullcontext()

    def for_answers(self, awaited: set[str], poll: Poll, step: str = "update") -> Iterator[Signed[Any]]:
        """Yield each client's first answer as it comes, and take the client from `awaited`, until the time is up."""
        with self.shown_as(step, awaited):
            yield from self._answers(awaited, poll)

    def _answers(self, awaited: set[str], poll: Poll) -> Iterator[Signed[Any]]:
        node, runtime = self._node, self._node.runtime
        while awaited:
            if not (left := self._time_left()):
                self._started = self._started if runtime.is_timeout_final(self._started) else node.gateway.clock()
                left = self._time_left()
            left = left if any(map(runtime.is_worth_awaiting, awaited)) else 0.0
            found = self._poll(poll, awaited, min(left, POLL_SECONDS))
            answers = {answer.record.node_id: answer for answer in reversed(found) if answer.record.node_id in awaited}
            if not found:
                if not (left and (worth := list(filter(runtime.is_worth_awaiting, awaited)))):
                    return
                node.emit(AwaitingClients(round_id=self._round_id, clients=in_node_order(worth)[:10]))
            awaited.difference_update(answers)
            yield from reversed(answers.values())

    def _poll(self, poll: Poll, awaited: set[str], seconds: float) -> list[Signed[Any]]:
        """Poll for that long, or until nobody is worth awaiting."""
        runtime = self._node.runtime
        while True:
            found, self.block = poll(self.block, min(seconds, runtime.recheck_seconds))
            seconds -= runtime.recheck_seconds
            if found or seconds <= 0 or not any(map(runtime.is_worth_awaiting, awaited)):
                return found

    def _time_left(self) -> float:
        node = self._node
        return max(0.0, max(self._started, node.runtime.clients_last_busy()) + self._timeout - node.gateway.clock())
