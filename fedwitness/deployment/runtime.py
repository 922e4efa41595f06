"""The runtime of a deployed node, whose peers may be restarting."""

from collections.abc import Collection

from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, Runtime

from .enrolment import fingerprint


class Deployed(Runtime):
    def should_retry(self, reason: str, started: float, has_time: bool) -> bool:
        return has_time and reason in ("unreachable", "fetch-timeout")


class DeployedClient(Deployed, ClientRuntime):
    """`peers` are the fingerprints of the only silos that it shares a sum with. None accepts every member."""

    def __init__(self, peers: Collection[str] | None = None) -> None:
        self._peers = peers

    def accepts_peer(self, public_key: str) -> bool:
        return self._peers is None or fingerprint(public_key) in self._peers
