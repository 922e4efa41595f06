"""The runtime of a deployed node, whose peers may be restarting."""

from collections.abc import Collection

from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, Runtime
from fedwitness.fl_nodes.nodes.task_view import TaskView

from .enrolment import fingerprint


class Deployed(Runtime):
    def should_retry(self, reason: str, started: float, has_time: bool) -> bool:
        return has_time and reason in ("unreachable", "fetch-timeout")


class DeployedClient(Deployed, ClientRuntime):
    """`peers` are the fingerprints of the only silos that it shares a sum with. None accepts every member.

    A listed silo may have moved on to another key, if the task of `view` shows that the listed one consented.
    """

    def __init__(self, peers: Collection[str] | None = None, view: TaskView | None = None) -> None:
        self._peers = peers
        self._view = view

    def accepts_peer(self, public_key: str) -> bool:
        if (peers := self._peers) is None:
            return True
        if not (view := self._view):
            return fingerprint(public_key) in peers
        # The owner could pin a key of its own for one record, and then a listed one again.
        names = [name for name, key in list(view.roster.pinned_keys.items()) if key == public_key]
        keys = {public_key}.union(*(view.keys_seen.get(name, ()) for name in names))
        return all(any(fingerprint(held) in peers for held in view.roster.keys_of_holder(key)) for key in keys)
