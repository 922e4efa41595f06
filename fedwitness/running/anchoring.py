"""Anchors a run every few rounds, in the background, and once more at its end."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..anchors import Notary
from ..errors import BadSetting, FedwitnessError, InputError
from ..run_folder import RunFolder
from ..scenarios.schema import Anchor
from .events import Event


class RunAnchors:
    """Creating one checks the node and the account. Training never waits for the chain."""

    def __init__(self, settings: Anchor) -> None:
        try:
            self._notary = Notary(settings.rpc, settings.keystore)
        except InputError as error:
            raise BadSetting("anchor", str(error)) from None
        self._every = settings.every
        self._sender = ThreadPoolExecutor(1)
        self._sent: dict[int, Future[dict[str, Any]]] = {}
        self.warnings: list[str] = []

    def see(self, event: Event, folder: RunFolder) -> None:
        if event["kind"] != "round" or event["is_final"] or not self._every or event["round"] % self._every:
            return
        if all(anchoring.done() for anchoring in self._sent.values()):
            self._sent[event["round"]] = self._sender.submit(self._notary.anchor, folder)
        elif not self.warnings:
            self.warnings.append(
                f"Some anchors were left out, first after round {event['round']}: "
                "the one before was not mined yet."
            )

    def finish(self, folder: RunFolder) -> dict[str, Any]:
        for round_id, anchoring in self._sent.items():
            try:
                anchoring.result()
            except FedwitnessError as error:
                self.warnings.append(f"After round {round_id}, {error}")
        self._sender.shutdown()
        return self._notary.anchor(folder)
