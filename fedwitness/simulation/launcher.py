"""The first process of a run: it prepares once, forks the roles, and ends them all together.

Forking shares torch and the data between the processes, and never runs the user's script again.
Each process watches a pipe from its parent, so none outlives even a parent that was killed.
The launcher has no other thread when it forks, since a child would inherit the locks that such a thread holds.
"""

import fcntl
import gc
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from fedwitness.attacks.campaign import AttackFailed
from fedwitness.fl_nodes.defenses.pipeline import RuleFailed
from fedwitness.fl_nodes.learning.engine import UnfitModel
from fedwitness.fl_nodes.nodes.hooks import Report
from fedwitness.fl_nodes.nodes.server import TrainingFailed
from fedwitness.fl_nodes.nodes.state import StateLost, index_all
from fedwitness.interceptor.actions import CannotModify
from fedwitness.ledger_gateway.transport.open_files import raise_file_limit
from fedwitness.network.fabric.basics import NetworkError
from fedwitness.network.namespaces import NamespaceError, gain_rights

from ..errors import BadSetting
from ..experiment.experiment import Experiment
from ..runs.folder import RunFolder
from ..runs.journal import Event, EventWriter
from ..runs.repair import Repair
from ..runs.results import read_metrics
from ..scenarios.schema import Scenario
from ..settings.yaml_text import read_own_yaml
from .disk import estimate, require_room
from .gpus import require_cuda_unstarted
from .heartbeats import BEAT_SECONDS
from .ledgers import RunLedger, embedded_ledger
from .repair import fill_folder, inherit
from .resuming import Start, clear_false_start
from .roles import Role, Roles
from .watchdog import Stuck
from .wiring import RelayWiring, Wiring

GRACE_SECONDS = 3.0
# Not 0, which a plug-in could exit with in the middle of a round.
_PLAYED_TO_THE_END = 64
_EXPLAIN_THEMSELVES = AttackFailed, RuleFailed, TrainingFailed, NetworkError, CannotModify, StateLost, UnfitModel, Stuck
# In characters, so that a message and a traceback fit in a pipe.
_LAST_WORDS = 8000


def launch(folder: RunFolder, report: Report, fail: Report) -> None:
    raise_file_limit()
    try:
        scenario = Scenario.check(read_own_yaml(folder.scenario))
        wiring = _make_wiring(scenario, folder, report)  # It needs a process with one thread.
        _end_with_runner(sys.stdin.fileno())
        try:
            experiment = Experiment(scenario, report)
        finally:  # Also in place of the error that the trial of the model then gives.
            if scenario.device == "cuda":
                require_cuda_unstarted()
        start = Start.of(scenario, experiment.data_sha256)
        if goes_on := folder.ledger.exists():
            start.require_same(folder)
        inheritance = inherit(repair, experiment, start.data_sha256) if (repair := Repair.of(folder)) else None
        needed = estimate(scenario, experiment.learner.spec.tensors, max(read_metrics(folder), default=0))
        require_room(needed, folder)
    except BadSetting as error:
        fail("bad-setting", key=error.key, problem=error.problem)
        return
    if not goes_on:
        clear_false_start(folder)
        start.write(folder)
        folder.memory.mkdir()
        if experiment.secret:
            folder.secret.write_text(experiment.secret + "\n", encoding="ascii")
        if repair:
            fill_folder(repair, folder)
    index_all(folder.memory)
    ledger = _make_ledger(scenario, folder, inheritance.task_ids if inheritance else [])
    report("started", data_sha256=start.data_sha256, ledger=ledger.about, disk_estimate=needed)
    _supervise(Roles(experiment, ledger, wiring, folder, report, inheritance), wiring, report, fail)


def _make_wiring(scenario: Scenario, folder: RunFolder, report: Report) -> Wiring:
    if scenario.network.interceptor == "relay":
        on_ledger = (entry for entry in scenario.attacks if entry.direction == "ledger")
        return RelayWiring({client for entry in on_ledger for client in scenario.named_clients(entry.clients)})
    try:
        gain_rights()
        from .on_packets import PacketWiring

        return PacketWiring(scenario, folder, report)
    except NamespaceError as error:
        raise BadSetting("network.interceptor", f"packets cannot run here: {error}. The relay can.") from None


def _make_ledger(scenario: Scenario, folder: RunFolder, follows: list[str]) -> RunLedger:
    if scenario.ledger.name == "embedded":
        return embedded_ledger(scenario, folder, follows)
    from .on_fabric import fabric_ledger

    return fabric_ledger(scenario, folder, follows)


def _supervise(roles: Roles, wiring: Wiring, report: Report, fail: Report) -> None:
    cast, lifeline, fork = roles.cast, os.pipe(), multiprocessing.get_context("fork")
    processes = [fork.Process(target=_play, args=(role, roles, lifeline, fail), name=role.name) for role in cast]
    gateway = processes[0]
    gc.freeze()  # Or the collector would make each child copy the pages that it shares.
    gc.enable()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for process in processes:
        process.start()
    _close_listeners(cast)
    try:
        with wiring.observing():
            failure = _await_end(processes, roles, report)
        if failure:
            fail("error", **failure)
        else:
            report("completed")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # The gateway goes first, so that no node records another's death as a failed transfer.
        gateway.terminate()
        gateway.join(GRACE_SECONDS)
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _await_end(processes: Sequence[BaseProcess], roles: Roles, report: Report) -> Event | None:
    """Wait until the run is complete, or give what ends it sooner. `restart` says why all may start again."""
    running, (gateway, _, server, *_) = list(processes), processes
    started = time.monotonic()
    while gateway in running:
        if server not in running:
            gateway.terminate()  # The run is complete only once its ledger is closed.
        # With a timeout, as a plug-in's own child would hold a dead worker's sentinel open.
        wait([process.sentinel for process in running], BEAT_SECONDS)
        overrun = roles.watchdog.overrun(started)  # First, so that a pause in between is not taken for one.
        if not roles.heartbeats.beat_unless_paused():
            message = "the run stood still again and again. If the machine is overloaded, raise server.fetch_timeout."
            return {"message": message, "restart": "pause"}
        if overrun and server in running:
            roles.heartbeats.halt()
            if not overrun.costs_only_its_client:
                return {"message": overrun.message} | ({"traceback": overrun.stack} if overrun.stack else {})
            report("stuck", step=overrun.step)
            return {"message": overrun.message, "restart": "hang"}
        for process in [process for process in running if process.exitcode is not None]:
            if (code := process.exitcode or 0) != _PLAYED_TO_THE_END or (process is gateway and server in running):
                is_replaceable = code < 0 and any(process.name == role.name for role in roles.workers)
                return {"message": f"{process.name} {_fate(code)}", "restart": "death" if is_replaceable else None}
            running.remove(process)
            if process is server:
                running = [gateway]  # The others have no more to do, and fail without a gateway.
                break
    return None


def _play(role: Role, roles: Roles, lifeline: tuple[int, int], fail: Report) -> None:
    os.close(lifeline[1])
    cast = roles.cast
    roles.watchdog.enter(number := cast.index(role))

    def beat() -> None:
        roles.heartbeats.beat(number)
        roles.watchdog.sample()

    _end_with_parent(lifeline[0], beat)
    _close_listeners([other for other in cast if other is not role])
    code, launcher = 1, os.getppid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        role.play()
        code = _PLAYED_TO_THE_END
    except Exception as error:
        roles.heartbeats.await_launcher()  # A failure that a pause caused is not the run's.
        _report_failure(role.name, error, fail)
        if role is not cast[0]:
            # Its sockets stay open until the gateway is closed, or others would record failed transfers.
            os.kill(launcher, signal.SIGTERM)
            time.sleep(2 * GRACE_SECONDS)
    finally:
        os._exit(code)  # Without waiting for transfers that an attack has stalled.


def _close_listeners(roles: list[Role]) -> None:
    for role in roles:
        for listener in role.listeners:
            listener.close()


def _report_failure(who: str, error: Exception, fail: Report) -> None:
    message = str(error) if isinstance(error, _EXPLAIN_THEMSELVES) else f"{who} failed: {type(error).__name__}: {error}"
    stack = "".join(traceback.format_exception(error))[-_LAST_WORDS:]
    fail("error", message=message[:_LAST_WORDS], traceback=stack, can_resume=not isinstance(error, StateLost))


def _fate(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited early, with code {exit_code}"
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def _end_with_runner(lifeline: int) -> None:
    """Have the kernel signal the closing of that socket, which takes no thread."""

    def check(*_: object) -> None:
        if select.select([lifeline], [], [], 0)[0]:
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # No role runs yet, but a model's trial may.
                os.killpg(0, signal.SIGKILL)
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGIO, check)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    check()  # It may have closed already.


def _end_with_parent(pipe: int, beat: Callable[[], None]) -> None:
    def watch() -> None:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        while not poll.poll(1000 * BEAT_SECONDS):
            beat()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(2 * GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    fail = EventWriter(int(sys.argv[1]))  # A pipe, which takes a failure on a full disk too.
    try:
        with socket.socket(fileno=os.dup(sys.stdin.fileno())) as runner:
            path, descriptors, _, _ = socket.recv_fds(runner, 2**16, 2)
        if path:
            launch(RunFolder(Path(os.fsdecode(path))), EventWriter(descriptors[0]), fail)
    except Exception as error:
        _report_failure("starting the run", error, fail)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # Its own group: itself, and whatever a plug-in left running.
