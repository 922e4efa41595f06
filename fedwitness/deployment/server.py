"""Runs `fedwitness serve server`: one task after another, for as long as there is a next one."""

import time
from contextlib import ExitStack

from ..scenarios.rule_checks import check_new_task
from .config import ServerConfig
from .membership import LOOK_SECONDS
from .server_attacks import ServerAttacks
from .server_role import ServerRole
from .server_task import ServerTask, StartOutdated, stored_task
from .status import Status
from .task_folder import TaskFolder, has_finished


def serve_server(config: ServerConfig, status: Status, attacks: ServerAttacks | None = None) -> None:
    if attacks:
        status.log(f"warning: {attacks.warning}")
    folder = TaskFolder(config)
    scenario = config.scenario(stored := stored_task(config.home))
    if not stored:
        check_new_task(scenario)
    with ExitStack() as stack:
        role = ServerRole(config, folder, status, attacks, stack)
        while (has_finished(config) and role.succession.is_followed(folder.number)) or _serve_task(role):
            role.go_on()


def _serve_task(role: ServerRole) -> bool:
    """Run the current task, and serve its final model. Returns whether another task follows."""
    while True:
        try:
            (task := ServerTask(role)).run()
            break
        except StartOutdated:
            role.status.log("a silo has left, or the owner has asked for another start, so it prepares the task again")
            role.read_config()
    deadline = time.monotonic() + task.scenario.server.round_timeout
    while not task.has_served_all() and time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS)
    while not role.succession.is_followed(role.folder.number):
        role.keep_up(role.task_id)
        if not role.config.stay:
            return False
        role.status.set_state("finished", "It stays. Ask for the next task with `fedwitness silo next`.")
        time.sleep(role.POLL_SECONDS)
    return True
