"""Runs a ServerApp up to the start of its strategy in another process, so that its code leaves no trace in this one."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import BadSetting
from ..extras import needing
from .plan import AppPlan
from .project import Project

_SHOWN_CHARACTERS = 600


def require_flower() -> None:
    with needing("flower"):
        if not find_spec("flwr"):
            raise ModuleNotFoundError(name="flwr")


def settings_of(folder: str, config: Mapping[str, Any], clients: int) -> dict[str, Any]:
    """Return the scenario's values that stand for the app's strategy. It starts a new interpreter."""
    require_flower()
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        job = json.dumps([folder, config, clients, str(answer), sys.path])
        program = f"import json, sys; *job, sys.path[:] = json.load(sys.stdin); import {__name__} as p; p.answer(*job)"
        ended = subprocess.run([sys.executable, "-P", "-c", program], input=job.encode(), capture_output=True)
        if not answer.exists():
            said = ended.stderr.decode(errors="replace").strip()[-_SHOWN_CHARACTERS:]
            raise BadSetting("flower.app", f"the ServerApp's process ended with code {ended.returncode}. {said}")
        found = json.loads(answer.read_bytes())
    if isinstance(found, list):
        raise BadSetting(*found)
    return dict(found)


def answer(folder: str, config: Mapping[str, Any], clients: int, file: str) -> None:
    """The other end of `settings_of`."""
    from .runtime.app import App

    found: object
    try:
        found = App(Project.read(folder, config), clients, seed=0).settings()
    except BadSetting as error:
        found = error.key, error.problem
    Path(file).write_text(json.dumps(found), "utf-8")


def plan_of(project: Project, clients: int, seed: int, rounds: int) -> AppPlan:
    """Return the app's plan for so many rounds. It forks, so this process must have one thread."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        try:
            found = fork.submit(_plan, project, clients, seed, rounds).result()
        except BrokenProcessPool:
            raise BadSetting("flower.app", "the ServerApp's process died before it started a strategy") from None
    if isinstance(found, tuple):
        raise BadSetting(*found)
    return found


def _plan(project: Project, clients: int, seed: int, rounds: int) -> AppPlan | tuple[str, str]:
    from .runtime.app import App

    try:
        return App(project, clients, seed).plan(rounds)
    except BadSetting as error:  # It does not survive pickling.
        return error.key, error.problem
