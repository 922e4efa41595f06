"""Connects the defences' steps `on_fetch_failed` and `on_peer_request` to the exchange, and answers witnesses."""

import errno
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.records import FileRef, Masked, ModelRecord
from fedwitness.chaincode.refusal import Refusal

from ..defenses import sealing
from ..defenses.base import Defense, blaming_rule, has_step
from ..defenses.contexts import Body, FetchContext, ServeContext
from ..exchange.receiving import Receive
from ..exchange.routes import Remote, file_body
from ..weights import UnusableModel
from .node import Node
from .runtime import Runtime
from .task_view import TaskView


@dataclass(frozen=True)
class DefenseRoutes:
    """Runs the defences' steps on transfers, for one node."""

    node: Node[Runtime]
    view: TaskView
    defenses: Sequence[Defense]

    def fetch(self, record: ModelRecord | Masked, file: FileRef, address: str, receive: Receive) -> str | None:
        """On the server: ask each defence for a file that did not arrive. Returns who brought it, if anyone did."""
        is_saved = False

        def save(pieces: Iterator[bytes]) -> None:
            nonlocal is_saved
            receive(pieces)
            is_saved = True

        for defense in (defense for defense in self.defenses if has_step(defense, "on_fetch_failed")):
            context = FetchContext(
                task=self.view.task,
                round_id=record.round_id,
                holder=record.node_id,
                holder_address=address,
                sha256=file.sha256,
                size=file.size,
                members=self.view.members(),
                key=self.node.gateway.signer.key,
                download=self._download,
                save=save,
            )
            with blaming_rule(type(defense).__name__, "on_fetch_failed"):
                try:
                    bringer = defense.on_fetch_failed(context)
                except UnusableModel:
                    continue
                if bringer and not is_saved:
                    raise ValueError("it named who brought the file, but did not save it")
            if bringer:
                return str(bringer)
        return None

    def serve(self, own_file: Callable[[str], Path | None], path: str, caller: Identity) -> Body | None:
        """On a client: answer a witness, or let the defences answer a member's request."""
        task = self.view.task
        if caller.public_key not in (task.public_key, self.view.roster.clients.get(caller.node_id)):
            return None
        context = ServeContext(task, caller.node_id, lambda sha256: file_body(own_file(sha256)), self._download)
        if task.witnesses and caller.node_id != task.node_id and (body := sealing.serve(path, context)):
            return body
        for defense in self.defenses:
            if body := defense.on_peer_request(path, context):
                return body[0], _hanging_up_on_failure(body[1])
        return None

    def _download(self, client: str, path: str, size: int, address: str | None = None) -> Iterator[bytes]:
        gateway = self.node.gateway
        if (public_key := self.view.roster.clients.get(client)) is None:
            raise UnusableModel("unreachable", f"{client!r:.70} is no client of the task")
        try:
            remote = Remote(client, public_key, address or self.view.address(gateway, client))
        except Refusal as refusal:  # It has not joined.
            raise UnusableModel("unreachable", str(refusal)) from None
        yield from self.node.exchange.download(gateway.signer, remote, path, size)


def _hanging_up_on_failure(pieces: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from pieces
    except UnusableModel as error:
        # That tells the caller at once to try another way.
        raise ConnectionAbortedError(errno.ECONNABORTED, str(error)) from None
