"""Runs `fedwitness serve client`: it takes part in one task after another, for as long as it is to stay."""

import time
from contextlib import ExitStack

from fedwitness.chaincode.refusal import Refusal

from .client_role import ClientRole, Withdrawn
from .client_task import ClientTask
from .config import ClientConfig
from .own_audit import require_not_stopped
from .own_setup import OwnSetup
from .status import Status
from .task_folder import FINAL_MODEL
from .withdrawal import withdrawn_mark

_CALL_SECONDS = 1.0


def serve_client(config: ClientConfig, status: Status) -> None:
    try:
        if withdrawn_mark(config).exists():
            raise Withdrawn
        require_not_stopped(config)
        own = OwnSetup.read(config, status)
        with ExitStack() as stack:
            role = ClientRole(config, status, stack)
            while _serve_task(role, own):
                role.go_on()
                own = OwnSetup.read(role.config, status)
    except Withdrawn:
        status.set_state("withdrawn", "It takes no more part.")


def _serve_task(role: ClientRole, own: OwnSetup) -> bool:
    """Take part in the server's current task. Returns whether the client goes on to another."""
    status, task, finish = role.status, None, None
    try:
        finish = (task := ClientTask(role, own)).run()
        if finish.reason == "withdrawal":
            status.log("a silo has withdrawn, so this task's model is not kept, and the others train on in a new task")
            return True
        outcome = f"The final model is {role.config.home.path / FINAL_MODEL}."
    except Refusal as refusal:
        if refusal.reason not in ("not-a-member", "finished"):
            raise
        role.require_not_withdrawn()
        outcome = f"It takes no more part: {refusal}."
        if refusal.reason == "not-a-member":
            role.calls.done()
            status.set_state("removed", outcome)
            return False
    is_followed = bool(finish and task and task.is_followed())  # Asked first, since the server may then exit.
    role.calls.done()
    if is_followed:
        status.log("another task follows this one, so it goes on")
        return True
    if task:
        task.compare()
    status.set_state("finished", outcome + " It stays for the next task." * role.config.stay)
    while role.config.stay and role.calls.task_number() <= role.number:
        role.require_not_withdrawn()
        time.sleep(_CALL_SECONDS)
    return role.config.stay
