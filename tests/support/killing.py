"""A plug-in that measures nothing. Loading it lays the trap that the environment asks for.

KILL_AT is a JSON list: a module, a function in it, `before` or `after`, a text that its arguments must hold, and which
such call it is. With KILL=self only the process that gets there dies, and else every process of the run.
"""

import importlib
import itertools
import json
import os
import signal
import socket
import sys
import threading


class Nothing:
    def __call__(self, context):
        return {}


def _runner_of_launcher():
    """The process that made the socket on standard input. A launcher from `warm.py` is not that process's child."""
    if sys.platform != "linux":
        return os.getppid()
    with socket.socket(fileno=os.dup(0)) as control:
        return control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)


def _lay_trap(module, name, when, text, number):
    *path, last = name.split(".")
    holder = importlib.import_module(module)
    for part in path:
        holder = getattr(holder, part)
    original, calls = getattr(holder, last), itertools.count(1)
    runner = _runner_of_launcher() if "fedwitness.simulation.launcher" in sys.modules else os.getpid()

    def die():
        if os.environ.get("KILL") != "self":
            os.kill(runner, signal.SIGKILL)
            os.killpg(0, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def trapped(*arguments, **keys):
        is_due = text in repr((arguments, keys)) and next(calls) == number
        if is_due and when == "before":
            die()
        result = original(*arguments, **keys)
        if is_due:
            die()
        return result

    setattr(holder, last, trapped)
    if name == "append_csv":
        _hold_the_server_after(int(text.split()[-1]))


def _hold_the_server_after(round_id):
    """The runner writes a round's row a moment late, and by then the nodes could have finished the next."""
    server = importlib.import_module("fedwitness.simulation.supervision").SupervisedServer
    original = server.before_opening

    def before_opening(self, opened, sha256):
        if opened > round_id + 1:
            threading.Event().wait(60)
        original(self, opened, sha256)

    server.before_opening = before_opening


if "KILL_AT" in os.environ:
    _lay_trap(*json.loads(os.environ["KILL_AT"]))
