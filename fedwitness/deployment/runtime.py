"""The runtime of a deployed node, whose peers may be restarting."""

from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, Runtime


class Deployed(Runtime):
    def should_retry(self, reason: str, started: float, has_time: bool) -> bool:
        return has_time and reason in ("unreachable", "fetch-timeout")


class DeployedClient(Deployed, ClientRuntime):
    pass
