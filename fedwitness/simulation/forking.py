"""Forks a process for each role, watches them from the launcher, and ends them all together."""

import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from fedwitness.attacks.campaign import AttackFailed
from fedwitness.fl_nodes.defenses.base import RuleFailed
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.learning.engine import UnfitModel
from fedwitness.fl_nodes.nodes.server import TrainingFailed
from fedwitness.fl_nodes.nodes.state import StateLost
from fedwitness.interceptor.actions import CannotModify
from fedwitness.network.fabric.basics import NetworkError

from ..runs.events import ProcessFailed, StepHung, TrainingCompleted
from .heartbeats import BEAT_SECONDS
from .node_network import NodeNetwork
from .parent_watch import GRACE_SECONDS, end_with_launcher
from .roles import Role, Roles
from .watchdog import Stuck

# The exit code of a role that ran to its end. Not 0, which a plug-in could exit with in the middle of a round.
_FINISHED = 64
_SELF_EXPLANATORY = AttackFailed, RuleFailed, TrainingFailed, NetworkError, CannotModify, StateLost, UnfitModel, Stuck
# So that a message and a traceback fit in a pipe.
_MAX_CHARACTERS = 8000


def run_roles(roles: Roles, network: NodeNetwork, emit: Emit, fail: Emit) -> None:
    """Run each role in a process of its own, until the run is complete or one fails. `fail` gets the failure."""
    all_roles, pipe, fork = roles.all, os.pipe(), multiprocessing.get_context("fork")
    processes = [fork.Process(target=_run_role, args=(role, roles, pipe, fail), name=role.name) for role in all_roles]
    gateway = processes[0]
    gc.freeze()  # Or the collector would make each child copy the pages that it shares.
    gc.enable()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for process in processes:
        process.start()
    _close_listeners(all_roles)
    try:
        with network.observing():
            failure = _await_end(processes, roles, emit)
        if failure:
            fail(failure)
        else:
            emit(TrainingCompleted())
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # The gateway goes first, so that no node records another's death as a failed transfer.
        gateway.terminate()
        gateway.join(GRACE_SECONDS)
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def describe_failure(who: str, error: Exception) -> ProcessFailed:
    """Turn an exception in one of the run's processes into the event that reports it."""
    message = str(error) if isinstance(error, _SELF_EXPLANATORY) else f"{who} failed: {type(error).__name__}: {error}"
    return ProcessFailed(
        message=message[:_MAX_CHARACTERS],
        traceback="".join(traceback.format_exception(error))[-_MAX_CHARACTERS:],
        can_resume=not isinstance(error, StateLost),
    )


def _await_end(processes: Sequence[BaseProcess], roles: Roles, emit: Emit) -> ProcessFailed | None:
    """Wait until the run is complete, or return the failure that ends it sooner."""
    running, (gateway, server, *_) = list(processes), processes
    started = time.monotonic()
    while gateway in running:
        if server not in running:
            gateway.terminate()  # The run is complete only once its ledger is closed.
        # With a timeout, as a plug-in's own child would hold a dead worker's sentinel open.
        wait([process.sentinel for process in running], BEAT_SECONDS)
        overrun = roles.watchdog.overrun(started)  # First, so that a pause in between is not taken for one.
        if not roles.heartbeats.beat_unless_paused():
            message = "the run stood still again and again. If the machine is overloaded, raise server.fetch_timeout."
            return ProcessFailed(message=message, restart="pause")
        if overrun and server in running:
            roles.heartbeats.halt()
            if not overrun.costs_only_its_client:
                return ProcessFailed(message=overrun.message, traceback=overrun.stack)
            emit(StepHung(step=overrun.step))
            return ProcessFailed(message=overrun.message, restart="hang")
        for process in [process for process in running if process.exitcode is not None]:
            if (code := process.exitcode or 0) != _FINISHED or (process is gateway and server in running):
                is_replaceable = code < 0 and any(process.name == role.name for role in roles.workers)
                message = f"{process.name} {_describe_exit(code)}"
                return ProcessFailed(message=message, restart="death" if is_replaceable else None)
            running.remove(process)
            if process is server:
                running = [gateway]  # The others have no more to do, and fail without a gateway.
                break
    return None


def _run_role(role: Role, roles: Roles, launcher_pipe: tuple[int, int], fail: Emit) -> None:
    """Run a role in the process that was just forked for it. Never returns."""
    os.close(launcher_pipe[1])
    all_roles = roles.all
    roles.watchdog.enter(number := all_roles.index(role))

    def beat() -> None:
        roles.heartbeats.beat(number)
        roles.watchdog.sample()

    end_with_launcher(launcher_pipe[0], beat)
    _close_listeners([other for other in all_roles if other is not role])
    code, launcher = 1, os.getppid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _schedule_as_batch()
    try:
        role.run()
        code = _FINISHED
    except Exception as error:
        roles.heartbeats.await_launcher()  # A failure that a pause caused is not the run's.
        fail(describe_failure(role.name, error))
        if role is not all_roles[0]:
            # Its sockets stay open until the gateway is closed, or others would record failed transfers.
            os.kill(launcher, signal.SIGTERM)
            time.sleep(2 * GRACE_SECONDS)
    finally:
        os._exit(code)  # Without waiting for transfers that an attack has stalled.


def _schedule_as_batch() -> None:
    """Ask Linux not to interrupt a running thread for each message, so that the roles work in longer stretches."""
    if sys.platform == "linux":
        with suppress(OSError):  # Some sandboxes have no such policy. Only speed depends on it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _close_listeners(roles: list[Role]) -> None:
    for role in roles:
        for listener in role.listeners:
            listener.close()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited early, with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
