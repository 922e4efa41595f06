"""Puts the owner's changes of keys on the ledger, and tells a silo of them."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.roster import Roster
from fedwitness.fl_nodes.defenses.base import Defense
from fedwitness.fl_nodes.defenses.privacy import GaussianMechanism
from fedwitness.fl_nodes.exchange.routes import Body, Holder
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import GatewayClient

from ..errors import BadSetting
from ..experiment.commitments import stored_openings
from .config import ClientConfig
from .key_register import Change, KeyRegister


def record_key_changes(
    register: KeyRegister, view: TaskView, gateway: GatewayClient, log: Callable[[str], None]
) -> None:
    """Write each change that the task lacks. Every task gets them all, so that its records tell the whole story.

    No other record of the server may be written meanwhile.
    """
    if any(_missing(register, view.roster)):
        view.refresh_roster(gateway)  # Another view of this task may have written them.
    for change in _missing(register, view.roster):
        last = view.last_global_record(gateway)
        record = records.KeyChange(
            task_id=view.task_id,
            node_id=view.task.node_id,
            sequence=view.roster.changes + 1,
            member_id=change.name,
            role=change.role,
            old_key=change.old_key,
            new_key=change.new_key,
            consent=change.consent,
            last_round=last.round_id if last else None,
        )
        gateway.submit("keyChange", record)
        view.refresh_roster(gateway)
        log(f"keyChange in {view.task_id}: {record.in_words()}")


def _missing(register: KeyRegister, roster: Roster) -> Iterator[Change]:
    for change in register.changes():
        if not (latest := roster.retired.get(change.old_key)) or change.new_key not in (None, latest.new_key):
            yield change


def require_privacy_budget(
    file: Path, defenses: Sequence[Defense], config: ClientConfig, view: TaskView, gateway: GatewayClient
) -> None:
    """Stop a client with a target ε that has come back with a new key, and without the count of its trainings."""
    if file.exists() or not any(isinstance(one, GaussianMechanism) and one.epsilon for one in defenses):
        return
    has_joined = view.has_joined(gateway, config.name, 0) or bool(view.task.follows)
    has_new_key = any(change.member_id == config.name for change in view.roster.retired.values())
    if has_joined and has_new_key and not stored_openings(config.home.openings, config.name):
        problem = f"it has a new key, and {file} is not there, so it cannot tell how much of its ε it has spent"
        raise BadSetting("folder", f"{problem}. Put its private/ folder back, without keys/.")


def with_current_keys(holder: Holder, view: TaskView, gateway: GatewayClient) -> Holder:
    """Have a client read the ledger before it answers another, whose key may have been retired within the round."""

    def answer(path: str, caller: Identity) -> Body | None:
        if view.roster.clients.get(caller.node_id) and caller.public_key not in view.roster.retired:
            view.refresh_roster(gateway)
        return holder.answer(path, caller)

    return Holder(holder.signer, holder.file_for, answer)
