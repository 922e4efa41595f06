"""Tells a role's operator how it is doing: by a log on standard error, and by a health check and metrics over HTTP."""

import json
import logging
import socket
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager

from aiohttp import web

from fedwitness.chaincode.envelope import Identity
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on
from fedwitness.ledger_gateway.transport.serving import Endpoint, HttpServer, Reply

from ..errors import BadSetting
from ..runs.folder import replacing
from .config import RoleConfig
from .health import Health, address_file
from .prometheus import CONTENT_TYPE, RoleMetrics
from .waits import Clock, Missing, Waits

_log = logging.getLogger("fedwitness.serve")


class Status:
    """A role's current task, state and round, its log, and its health endpoint."""

    def __init__(self, config: RoleConfig) -> None:
        self._config = config
        self._last_logged = "", ""
        self._last_lines: dict[str, str | None] = {}
        self.state, self.round_id = "starting", 0
        self._task_id: str | None = None
        #: Why it cannot use its gateway, if it cannot. Other trouble goes through `set_trouble`.
        self.trouble: str | None = None
        self._troubles: dict[str, str | None] = {}
        self._waits = Waits()
        self._audit: tuple[int, Mapping[str, int]] | None = None
        self.metrics = RoleMetrics(config.role, self.health)

    def log(self, line: str) -> None:
        """Write a line to the log, under the role's name."""
        _log.info("%s: %s", self._config.name, line)

    def log_change(self, subject: str, line: str | None) -> None:
        """Log the line unless it was the last on this subject. None says that there is nothing to tell."""
        is_new, self._last_lines[subject] = line != self._last_lines.get(subject), line
        if line and is_new:
            self.log(line)

    def set_state(self, state: str, detail: str = "") -> None:
        """Set the state, and log it if it or its detail has changed."""
        if self._last_logged != (state, detail):
            self.state, self._last_logged = state, (state, detail)
            self.log(f"{state}. {detail}" if detail else state)

    def set_task(self, task_id: str) -> None:
        """Name the task that it works on. A new one starts in round 0, with no stalls and no audit."""
        if task_id != self._task_id:
            self._task_id, self.round_id, self._waits, self._audit = task_id, 0, Waits(), None
            self.metrics.forget_scores()

    def set_trouble(self, subject: str, line: str | None) -> None:
        """Log this trouble and fail the health check, until it is called with None for the same subject."""
        self._troubles = self._troubles | {subject: line}
        self.log_change(f"trouble with {subject}", line)

    def set_audit(self, round_id: int, findings: Mapping[str, int]) -> None:
        """Show the last round that the role's own audit has checked, and the number of findings of each kind."""
        self._audit = round_id, dict(findings)

    def awaiting(
        self,
        step: str,
        missing: Missing,
        round_id: int = 0,
        *,
        clock: Clock = time.monotonic,
        patience: float | None = None,
    ) -> AbstractContextManager[None]:
        """Wrap a wait for clients. `step` is a noun for what they owe, and `missing` returns those that still do.

        Whoever is missing at the end has let it time out, and stalls the rounds. A wait that has no timeout gives
        `patience` instead: the seconds after which they do. `missing` is also called from other threads.
        """
        return self._waits.awaiting(step, round_id, missing, clock, patience)

    def health(self) -> Health:
        """Return how it is doing. Without a gateway it cannot tell who has answered, and so names no client."""
        config, lost = self._config, self.trouble
        awaited, stalls = ([], []) if lost or self.state == "finished" else self._waits.now()
        return Health(
            role=config.role,
            name=config.name,
            task=self._task_id,
            state=self.state,
            round=self.round_id,
            is_cut_off=bool(lost),
            troubles=list(filter(None, (lost, *self._troubles.values()))),
            awaited=awaited,
            stalls=stalls,
            audit=self._audit,
        )

    def serve_health(self) -> None:
        """Start to answer health checks and scrapes, on a thread."""
        listener = _listen(self._config.health, "health")
        HttpServer(listener, self._route).start()
        with replacing(address_file(self._config)) as draft:
            draft.write_text(address_of(listener), "ascii")
        self.log(f"its health is at http://{address_of(listener)}/health")

    async def _route(self, sock: socket.socket) -> Endpoint:
        return Endpoint(self._answer, caller=sock.getpeername()[0])

    async def _answer(self, request: web.BaseRequest, peer: Identity | None) -> Reply:
        match request.path:
            case "/health":
                health = self.health()
                return Reply(503 if health.trouble else 200, json.dumps(health.as_json()).encode())
            case "/live":
                return Reply(200, b"{}")
            case "/metrics":
                return Reply(200, self.metrics.as_text(), content_type=CONTENT_TYPE)
        return Reply(404, b"{}")


def _listen(address: str, key: str) -> socket.socket:
    try:
        return listen_on(address)
    except OSError as error:
        advice = " If this host is known by another address, set `listen`." if key == "address" else ""
        raise BadSetting(key, f"cannot listen on {address}: {error.strerror}.{advice}") from None


def own_listener(config: RoleConfig) -> socket.socket:
    """Open the socket on which the role serves other nodes."""
    return _listen(config.listen or config.address, "listen" if config.listen else "address")
