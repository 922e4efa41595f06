"""Tells a role's operator how it is doing: by a log on standard error, and by a health check over HTTP."""

import http.client
import json
import logging
import socket
from pathlib import Path
from typing import Any

from aiohttp import web

from fedwitness.chaincode.envelope import Identity
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on
from fedwitness.ledger_gateway.transport.serving import Endpoint, HttpServer, Reply

from ..errors import BadSetting, FedwitnessError
from ..runs.folder import replacing
from .config import RoleConfig

_TIMEOUT_SECONDS = 5.0

_log = logging.getLogger("fedwitness.serve")


class Status:
    """A role's current state and round, its log, and its health endpoint."""

    def __init__(self, config: RoleConfig) -> None:
        self._config = config
        self._last_logged = "", ""
        self._last_lines: dict[str, str | None] = {}
        self.state, self.round_id = "starting", 0
        #: What keeps it from its work, if anything does.
        self.trouble: str | None = None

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

    def serve_health(self) -> None:
        """Start to answer health checks, on a thread."""
        listener = _listen(self._config.health, "health")
        HttpServer(listener, self._route).start()
        with replacing(_health_file(self._config)) as draft:
            draft.write_text(address_of(listener), "ascii")
        self.log(f"its health is at http://{address_of(listener)}/health")

    async def _route(self, sock: socket.socket) -> Endpoint:
        return Endpoint(self._answer, caller=sock.getpeername()[0])

    async def _answer(self, request: web.BaseRequest, peer: Identity | None) -> Reply:
        if request.path != "/health":
            return Reply(404, b"{}")
        config = self._config
        facts = {"role": config.role, "name": config.name, "state": self.state, "round": self.round_id}
        return Reply(503 if self.trouble else 200, json.dumps(facts | {"trouble": self.trouble}).encode())


def _listen(address: str, key: str) -> socket.socket:
    try:
        return listen_on(address)
    except OSError as error:
        advice = " If this host is known by another address, set `listen`." if key == "address" else ""
        raise BadSetting(key, f"cannot listen on {address}: {error.strerror}.{advice}") from None


def own_listener(config: RoleConfig) -> socket.socket:
    """Open the socket on which the role serves other nodes."""
    return _listen(config.listen or config.address, "listen" if config.listen else "address")


def ask_health(config: RoleConfig) -> dict[str, Any]:
    """Return the answer to a health check of a role on this host."""
    try:
        connection = http.client.HTTPConnection(_health_file(config).read_text("ascii"), timeout=_TIMEOUT_SECONDS)
        connection.request("GET", "/health")
        answer: dict[str, Any] = json.loads(connection.getresponse().read(2**16))
        if answer["name"] == config.name:
            return answer
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        pass
    raise FedwitnessError(f"{config.name} does not answer, so it is not running or hangs")


def _health_file(config: RoleConfig) -> Path:
    return config.own_state / "health"
