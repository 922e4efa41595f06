"""Anchors a run every few rounds, in the background, and once more at its end."""

import threading
from concurrent.futures import Future
from typing import Any

from fedwitness.fl_nodes.events import Event, RoundScored

from ..anchors import AnchorWriter
from ..errors import BadSetting, FedwitnessError, InputError
from ..runs.folder import RunFolder
from ..scenarios.schema import Anchor


class RunAnchors:
    """Sends a run's anchors. Creating one checks the EVM node and the account. Training never waits for the chain."""

    def __init__(self, settings: Anchor) -> None:
        try:
            self._writer = AnchorWriter(settings.rpc, settings.keystore)
        except InputError as error:
            raise BadSetting("anchor", str(error)) from None
        self._every = settings.every
        self._sent: dict[int, Future[dict[str, Any]]] = {}
        self.warnings: list[str] = []

    def anchor_if_due(self, event: Event, folder: RunFolder) -> None:
        """Start an anchor in the background if the event ends a round after which one is due."""
        if not (isinstance(event, RoundScored) and self._every):
            return
        if event.round == 0 or event.is_final or event.round % self._every:
            return
        if not self.is_pending:
            sent = self._sent[event.round] = Future()
            # A daemon, so that Ctrl-C does not wait for the chain.
            threading.Thread(target=self._send, args=(folder, sent), daemon=True).start()
        elif not self.warnings:
            self.warnings.append(
                f"Some anchors were left out, first after round {event.round}: the one before was not mined yet."
            )

    def finish(self, folder: RunFolder) -> dict[str, Any]:
        """Wait for the anchors under way, anchor the last block, and return that receipt."""
        for round_id, anchoring in self._sent.items():
            try:
                anchoring.result()
            except FedwitnessError as error:
                self.warnings.append(f"After round {round_id}, {error}")
        return self._writer.anchor(folder)

    @property
    def is_pending(self) -> bool:
        """Whether an anchor is still under way."""
        return not all(anchoring.done() for anchoring in self._sent.values())

    def _send(self, folder: RunFolder, sent: Future[dict[str, Any]]) -> None:
        try:
            sent.set_result(self._writer.anchor(folder))
        except Exception as error:
            sent.set_exception(error)
