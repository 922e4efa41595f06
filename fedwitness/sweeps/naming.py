"""Names each run of a sweep by a digest of all that decides its result, so that a kept run is never a stale one."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import BadSetting, FedwitnessError
from ..experiment.start_from import source_digest
from ..plugins.digests import content_digest, files_under, joint_digest
from ..runs.folder import RunFolder
from ..scenarios.own_code import imported_files, own_files, own_plug_ins, parameter_files
from ..scenarios.resolving import as_written, resolve
from ..scenarios.schema import Scenario
from ..settings.yaml_text import read_yaml_file
from ..simulation.shared_data import sharing_key
from ..simulation.slow_imports import run_imports
from .jobs import Job

# The last release that changed what a scenario gives. Raising it makes every stored sweep repeat its runs.
RESULTS_VERSION = "0.1.0"


class JobNamer:
    """Makes the jobs of the sweep in `folder`. It reads each of the user's files once."""

    def __init__(self, folder: Path) -> None:
        self._digest, self._stamp, self._start = cache(content_digest), cache(_stamp), cache(_start_digest)
        self._stored: dict[str, list[Path]] = defaultdict(list)
        for run in sorted(folder.glob("*_*")):
            self._stored[run.name.rpartition("_")[0]].append(run)

    def job(self, choice: dict[str, Any], scenario: Scenario) -> Job:
        values, data = as_written(scenario), scenario.data.path or []
        code = {file: self._digest(Path(file)) for file in (*own_files(scenario), *imported_files(scenario))}
        inputs, start = parameter_files(scenario), [scenario.start_from] if scenario.start_from else []
        files = [*code.values(), *(self._digest(Path(file)) for file in inputs), *(self._start(Path(s)) for s in start)]
        stamps = [part for path in ([data] if isinstance(data, str) else data) for part in self._stamp(Path(path))]
        words = "_".join(f"{key}-{label}" if not isinstance(label, str) else label for key, label in choice.items())
        stem = re.sub(r"[^A-Za-z0-9.+_-]+", "-", words).strip(".-")[:100]

        def name_of(values: dict[str, Any]) -> str:
            return f"{stem}_{joint_digest([_decisive(values), files, stamps, choice, RESULTS_VERSION])[:10]}"

        name = name_of(values)
        # An earlier release knew fewer keys and parameters, and so gave the same scenario another digest.
        for run in self._stored[stem] if name not in (run.name for run in self._stored[stem]) else ():
            with suppress(FedwitnessError):
                stored = read_yaml_file(RunFolder(run).scenario)
                if isinstance(stored, dict) and name_of(stored) == run.name and _means(stored, scenario):
                    name = run.name
        if scenario.anchor:
            values["anchor"]["rpc"] = scenario.anchor.rpc
        return Job(name, values, code, [*inputs, *start], sharing_key(scenario), tuple(run_imports(scenario)))


def _start_digest(path: Path) -> str:
    try:
        return source_digest(path)
    except (FedwitnessError, OSError) as error:
        raise BadSetting("start_from", str(error)) from None


def _decisive(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "tracking"} | {"workers": None}


def _means(stored: dict[str, Any], scenario: Scenario) -> bool:
    """Whether stored values, with today's defaults, are this scenario. It loads no code that the scenario does not."""
    if own_plug_ins(Scenario.check(stored)) != own_plug_ins(scenario):
        return False
    return _decisive(as_written(resolve(stored))) == _decisive(as_written(scenario))


def _stamp(path: Path) -> list[Any]:
    """Return what shows an edit of the data. It may be large, so only its files' sizes and times are read."""
    with suppress(OSError):
        if path.is_dir():
            return [joint_digest([[file.relative_to(path), *_stamp(file)] for file in files_under(path)])]
        return [path.stat().st_size, path.stat().st_mtime_ns]
    return []
