"""Tells a client which gateways the owner has removed. It asks the server, since a gateway could hide that record."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedwitness.fl_nodes.exchange.routes import Exchange, Remote
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway.client import GatewayError
from fedwitness.ledger_gateway.identity import Signer

from ..errors import InputError
from .calls import REMOVED

#: `/gateway/KEY` asks the server whether the owner has retired that key.
GATEWAY = "/gateway"
_ASK_SECONDS = 5.0


class RemovedGateways:
    """The retired keys of gateways that this client has met. They are kept in `folder`, and so outlast a restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._met: set[str] = set()
        self._has_met_another = threading.Event()

    def is_retired(self, public_key: str) -> bool:
        if public_key not in self._met:
            self._met.add(public_key)
            self._has_met_another.set()
        return (self._folder / public_key).exists()

    def keep_asking(self, exchange: Exchange, signer: Signer, servers: Iterable[Remote]) -> None:
        """Ask the server about each of these gateways, again and again, on a thread."""

        def ask(key: str) -> None:
            for server in servers:
                with suppress(UnusableModel):
                    if b"".join(exchange.download(signer, server, f"{GATEWAY}/{key}", 1)) == REMOVED:
                        self._folder.mkdir(exist_ok=True)
                        (self._folder / key).touch()
                    return

        def run() -> None:
            while True:
                self._has_met_another.clear()
                for key in [key for key in tuple(self._met) if not self.is_retired(key)]:
                    with suppress(GatewayError, InputError):  # The client's own calls report these.
                        ask(key)
                self._has_met_another.wait(_ASK_SECONDS)

        threading.Thread(target=run, daemon=True).start()
