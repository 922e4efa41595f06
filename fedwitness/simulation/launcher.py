"""The launcher, a run's first process: it loads the data, builds the model and the ledger, and forks the roles.

Once they have ended, it runs any attacks on privacy.

Forking shares torch and the data between the processes, and never runs the user's script again.
The launcher has no other thread when it forks, since a child would inherit the locks that such a thread holds.
"""

import gc
import json
import os
import signal
import socket
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.nodes.state import index_all
from fedwitness.ledger_gateway.transport.open_files import raise_file_limit
from fedwitness.network.namespaces import NamespaceError, gain_namespace_rights

from ..errors import BadSetting
from ..experiment.data import load_with_digest
from ..experiment.experiment import Experiment
from ..experiment.flower_experiment import FlowerExperiment
from ..experiment.positive_class import positive_class_of
from ..plugins.object_store import open_objects
from ..privacy.checks import check_privacy_attacks
from ..privacy.entries import privacy_attacks
from ..runs.events import RunStarted, SettingRefused, TrainingCompleted
from ..runs.folder import RunFolder
from ..runs.journal import EventWriter, read_events
from ..runs.repair import Repair
from ..runs.results import read_metrics
from ..scenarios.schema import Scenario
from ..settings.yaml_text import read_own_yaml
from .disk import estimate, require_room
from .fork_server import serve
from .forking import describe_failure, run_roles
from .gpus import require_cuda_unstarted
from .ledgers import RunLedger, embedded_ledger
from .node_network import NodeNetwork, RelayNetwork
from .parent_watch import end_with_runner
from .repair import fill_folder, inherit
from .resuming import Start, clear_false_start
from .roles import Roles
from .shared_data import load_shared, sharing_key
from .slow_imports import import_all, import_for_launchers


def launch(folder: RunFolder, emit: Emit, fail: Emit, shared_data: int | None = None) -> None:
    """Prepare the run in `folder`, and run its roles. `emit` writes to the journal, and `fail` to the runner.

    `shared_data` is the file through which a sweep's runs share their data.
    """
    raise_file_limit()
    try:
        open_objects(folder.path)
        scenario = Scenario.check(read_own_yaml(folder.scenario))
        network = _make_network(scenario, folder, emit)  # It needs a process with one thread.
        end_with_runner(sys.stdin.fileno())
        repair = Repair.of(folder)
        load = partial(load_shared, shared_data) if shared_data and sharing_key(scenario) else load_with_digest
        try:
            begun = repair.folder if repair and not folder.ledger.exists() else folder
            experiment = FlowerExperiment(scenario) if scenario.flower else Experiment(scenario, emit, begun, load)
        finally:  # Also in place of the error that the trial of the model then gives.
            if scenario.device == "cuda":
                require_cuda_unstarted()
        start = Start.of(scenario, experiment.data_sha256)
        if is_resumed := folder.ledger.exists():
            start.require_same(folder)
        if is_resumed and _is_due_for_privacy_attacks(experiment, folder):
            _attack_privacy(experiment, folder, emit, fail)
            return
        check_privacy_attacks(experiment)
        inheritance = inherit(repair, experiment, start.data_sha256) if repair else None
        needed = estimate(
            scenario,
            experiment.learner.spec,
            experiment.payloads,
            rounds_done=max(read_metrics(folder), default=0),
            has_client_state=experiment.rules.algorithm.remembers,
        )
        require_room(needed, folder)
        positive = positive_class_of(scenario, experiment.data)
    except BadSetting as error:
        fail(SettingRefused(key=error.key, problem=error.problem))
        return
    if not is_resumed:
        clear_false_start(folder)
        start.write(folder)
        folder.memory.mkdir()
        if experiment.secret:
            folder.secret.write_text(experiment.secret + "\n", encoding="ascii")
        if repair:
            fill_folder(repair, folder)
    index_all(folder.memory)
    ledger = _make_ledger(scenario, folder, inheritance.task_ids if inheritance else [])
    emit(RunStarted(data_sha256=start.data_sha256, ledger=ledger.about, disk_estimate=needed, positive_class=positive))
    run_roles(Roles(experiment, ledger, network, folder, emit, inheritance), network, emit, fail)
    if _is_due_for_privacy_attacks(experiment, folder):
        _attack_privacy(experiment, folder, emit, fail)


def _is_due_for_privacy_attacks(experiment: Experiment, folder: RunFolder) -> bool:
    """Whether the run has attacks on privacy, and its training is complete."""
    return bool(privacy_attacks(experiment) and read_events(folder.journal, TrainingCompleted))


def _attack_privacy(experiment: Experiment, folder: RunFolder, emit: Emit, fail: Emit) -> None:
    from ..privacy.evaluation import run_privacy_attacks

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # So that it ends with the runner.
    gc.enable()
    try:
        run_privacy_attacks(experiment, folder, emit).write(folder)
    except Exception as error:
        fail(describe_failure("the attacks on privacy", error))


def _make_network(scenario: Scenario, folder: RunFolder, emit: Emit) -> NodeNetwork:
    if scenario.network.interceptor == "relay":
        return RelayNetwork()
    try:
        gain_namespace_rights()
        from .on_packets import PacketNetwork

        return PacketNetwork(scenario, folder, emit)
    except NamespaceError as error:
        raise BadSetting("network.interceptor", f"packets cannot run here: {error}. The relay can.") from None


def _make_ledger(scenario: Scenario, folder: RunFolder, follows: list[str]) -> RunLedger:
    if scenario.ledger.name == "embedded":
        return embedded_ledger(scenario, folder, follows)
    from .on_fabric import fabric_ledger

    return fabric_ledger(scenario, folder, follows)


def _serve(requests: int, modules: list[str]) -> None:
    """Be a fork server. Each fork runs the `main` of the module that it was asked for."""
    import_for_launchers()
    import_all(modules)
    if asked := serve(socket.socket(fileno=requests)):
        import_module(asked).main()


def main() -> None:
    """Wait for the runner to send a job on standard input: to launch a run, or to be a fork server."""
    fail = EventWriter(int(sys.argv[1]))  # A pipe, which takes a failure on a full disk too.
    try:
        with socket.socket(fileno=os.dup(sys.stdin.fileno())) as runner:
            message, descriptors, _, _ = socket.recv_fds(runner, 2**16, 3)
        match json.loads(message or "{}"):
            case {"folder": folder}:
                journal, _lock, *shared_data = descriptors
                launch(RunFolder(Path(folder)), EventWriter(journal), fail, *shared_data)
            case {"modules": modules}:
                _serve(descriptors[0], modules)
    except Exception as error:
        fail(describe_failure("starting the run", error))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # Its own group: itself, and whatever a plug-in left running.
