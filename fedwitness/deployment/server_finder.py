"""Finds a consortium's server and its latest task, after either may have changed since a silo was admitted."""

import itertools
from collections.abc import Iterator

from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.task_ids import nth_task
from fedwitness.fl_nodes.exchange.routes import Remote
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.network.consortium import SERVER

from .enrolment import Admission


def latest_task(gateway: GatewayClient, series: str) -> str | None:
    """Return the id of the consortium's latest task of which the caller is a member."""
    found = None
    for task_id in (nth_task(series, number) for number in itertools.count(1)):
        try:
            gateway.call("nodeGet", task_id=task_id, node_id=SERVER)
            found = task_id
        except Refusal as refusal:
            if refusal.reason == "no-task":
                break
            if refusal.reason != "not-a-member":
                raise
    return found


class ServerFinder:
    """Iterates over the places at which a client may reach the server. The ledger is asked only if the first fails."""

    def __init__(self, admission: Admission, gateway: GatewayClient) -> None:
        self._admission = admission
        self._gateway = gateway
        self._on_ledger: str | None = None

    @property
    def likeliest(self) -> Remote:
        return self._at(self._on_ledger or self._admission.server_address)

    def __iter__(self) -> Iterator[Remote]:
        yield (first := self.likeliest)
        self._on_ledger = self._ask_ledger()
        for address in dict.fromkeys((self._on_ledger, self._admission.server_address)):
            if address and address != first.address:
                yield self._at(address)

    def _ask_ledger(self) -> str | None:
        if not (task_id := latest_task(self._gateway, self._admission.task_id)):
            return None
        try:
            return str(self._gateway.call("dataGet", task_id=task_id, node_id=SERVER)["address"])
        except Refusal:  # The server has not joined yet, or on Fabric this client has not.
            return None

    def _at(self, address: str) -> Remote:
        return Remote(SERVER, self._admission.server_key, address)
