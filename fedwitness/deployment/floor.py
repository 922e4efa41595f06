"""Compares a task's secure aggregation with a client's floor: the fewest clients that it agrees to be summed among.

A floor of 0 stands for `secure_aggregation: false`.
"""

from fedwitness.chaincode import records
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import GatewayClient

from ..errors import BadSetting
from .calls import NOT_SECURE, SUMS_TOO_FEW
from .config import ClientConfig


def mismatch(floor: int, terms: records.SecureAggregation | None) -> bytes | None:
    """Return why a client with this floor refuses a task with these terms, or None if it accepts."""
    if terms is None:
        return NOT_SECURE if floor else None
    return SUMS_TOO_FEW if terms.min_clients < floor else None


def require_floor(config: ClientConfig, view: TaskView, gateway: GatewayClient) -> None:
    """Raise `BadSetting` if the signed task protects too little. With a silent config, a joined task goes on."""
    found = mismatch(config.floor, view.task.secure)
    is_silent = config.model_fields_set.isdisjoint(("secure_aggregation", "peers"))
    if found and not (is_silent and view.has_own_join(gateway)):
        raise floor_error(found, config.floor)


def floor_error(why: bytes, floor: int) -> BadSetting:
    """Return the error with which a client stops."""
    if why == NOT_SECURE:
        problem = (
            "the task has none, so its server would get this silo's own model and figures. Nothing was sent. "
            "Ask the server's operator for a task with `secure_aggregation: true`. "
            "Or, to hand them over, set `secure_aggregation: false` here."
        )
        return BadSetting("secure_aggregation", problem)
    problem = (
        f"the task opens sums of fewer than {floor} clients. Nothing was sent. "
        f"Ask the server's operator for a task with `secure_aggregation: {{min_clients: {floor}}}`, or lower this key."
    )
    return BadSetting("secure_aggregation.min_clients", problem)


def advice_for_server(floor: int, terms: records.SecureAggregation | None) -> str:
    """Tell the server's operator why a client refuses the task, and what either side can do."""
    if terms is None:
        return (
            "it requires secure aggregation, and the task has none. Its operator can set `secure_aggregation: false`, "
            "or you can start a task with `secure_aggregation: true`"
        )
    return (
        f"it requires sums of at least {floor} clients, and the task opens sums of {terms.min_clients}. Its operator "
        f"can lower that, or you can start a task with `secure_aggregation: {{min_clients: {floor}}}`"
    )
