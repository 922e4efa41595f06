"""Starts or resumes a single run: checks that it can run, locks its folder, and hands it to a `RunDriver`."""

import json
import platform
import time
from importlib.util import find_spec
from pathlib import Path

from fedwitness.fl_nodes.events import Emit

from ..errors import BadSetting, RunFailed
from ..extras import needing
from ..plugins.object_store import save_objects
from ..runs.folder import PathLike, RunFolder
from ..runs.repair import Repair
from ..runs.results import read_metrics, read_summary
from ..scenarios.loading import Origin, load_plan
from ..scenarios.resolving import as_written
from ..scenarios.schema import Scenario
from ..settings.yaml_text import read_yaml_file, write_yaml
from ..tracking.tracker import Tracker, check_tracking
from .anchoring import RunAnchors
from .driver import RunDriver
from .folders import existing_folder, new_folder
from .private_files import require_keys, require_private_files
from .resume_checks import BlocksVerifiedOnce, require_resumable
from .run_result import RunResult


def run_scenario(
    scenario: Scenario, origin: Origin, out: PathLike | None, watch: Emit, repair: Repair | None = None
) -> RunResult:
    """Run a scenario in the new folder `out`, or in one under runs/. `watch` gets each event."""
    started = time.monotonic()
    try:
        anchors = _check_environment(scenario)
        if repair:
            require_keys(repair.folder, scenario)
        with new_folder(out, origin, write_yaml(as_written(scenario)), repair) as (folder, lock):
            save_objects(as_written(scenario), folder.path)
            return RunDriver(folder, lock, scenario, anchors, watch, started).run()
    except BadSetting as error:
        raise origin.blame(error) from None


def resume_run(path: PathLike, watch: Emit) -> RunResult:
    """Resume a run from its ledger. A run that is complete is left as it is, and only its tracking catches up."""
    started, folder = time.monotonic(), RunFolder(Path(path).expanduser())
    with existing_folder(folder) as lock:
        if not folder.journal.exists() and (summary := read_summary(folder)) and summary.status == "completed":
            _complete_tracking(folder)
            rows = list(read_metrics(folder).values())
            return RunResult(folder.path, json.loads(folder.summary.read_bytes()), rows, None)
        require_resumable(folder)
        plan = load_plan(folder.scenario)
        scenario, blocks = plan.runs[0][1], BlocksVerifiedOnce(folder)
        if folder.ledger.exists():
            require_private_files(folder, scenario, blocks)
        elif repair := Repair.of(folder):
            require_keys(repair.folder, scenario)
        try:
            return RunDriver(folder, lock, scenario, _check_environment(scenario, folder), watch, started).run(blocks)
        except BadSetting as error:
            raise plan.origin.blame(error) from None


def _complete_tracking(folder: RunFolder) -> None:
    if not (isinstance(stored := read_yaml_file(folder.scenario), dict) and stored.get("tracking")):
        return
    try:
        check_tracking(scenario := Scenario.check(stored))
    except BadSetting as error:
        raise Origin(str(folder.scenario), ()).blame(error) from None
    if warnings := Tracker(folder, scenario).catch_up():
        raise RunFailed(warnings[0])


def _check_environment(scenario: Scenario, resumed: RunFolder | None = None) -> RunAnchors | None:
    """Check the Fabric network, packet tools and EVM account that the scenario needs. Returns its anchors, if any."""
    check_tracking(scenario)
    if scenario.ledger.name == "fabric":
        with needing("fabric"):
            from ..experiment.channel import check_fabric_for
        check_fabric_for(scenario.ledger, resumed)
    if scenario.network.interceptor == "packets":
        _check_packets()
    return RunAnchors(scenario.anchor) if scenario.anchor else None


def _check_packets() -> None:
    if platform.system() != "Linux":
        raise BadSetting("network.interceptor", "packets needs Linux. The relay runs anywhere.")
    with needing("packets"):
        for module in "netfilterqueue", "scapy":
            if not find_spec(module):
                raise ModuleNotFoundError(name=module)
