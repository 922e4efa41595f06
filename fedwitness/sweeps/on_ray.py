"""Runs a sweep's jobs on a Ray cluster that exists already, and brings their folders back. Needs the extra."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray

from ..errors import InputError
from ..run_folder import write_json
from ..settings.yaml_text import write_yaml
from ..version import __version__
from .jobs import Job, run_job

_PIECE_BYTES = 2**23


@contextmanager
def cluster(address: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            ray.init(address, logging_level="error", log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def run_on_cluster(jobs: list[Job], folder: Path) -> Iterator[tuple[Job, str | None]]:
    """Each job with its error, as they end. The user's plug-in files travel; data and fedwitness do not."""
    most = max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
    if too_large := [job for job in jobs if job.scenario["workers"] > most]:
        raise InputError(
            f"a run needs {too_large[0].scenario['workers']} cores, and the cluster's largest node has {most}"
        )
    task = ray.remote(max_retries=0, scheduling_strategy="SPREAD", _generator_backpressure_num_objects=4)(_run_there)
    running = {}
    for job in jobs:
        sources = {path: Path(path).read_bytes() for path in job.files}
        running[task.options(num_cpus=job.scenario["workers"]).remote(job.scenario, sources, __version__)] = job
    while running:
        (stream,), _ = ray.wait(list(running))
        job = running.pop(stream)
        yield job, _receive(stream, job, folder)


def _receive(stream: Any, job: Job, folder: Path) -> str | None:
    """The folder gets its name only when all of it is here."""
    draft = Path(tempfile.mkdtemp(prefix=".", dir=folder))
    try:
        error, node = ray.get(next(stream))
        for name, mode, content in map(ray.get, stream):
            path = draft / "run" / name
            if not path.resolve().is_relative_to(draft.resolve()):
                return f"the cluster sent the path {name!r}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                os.link(
                    draft / "run" / Path(*(part for part in Path(content).parts if part not in ("/", ".."))),
                    path,
                )
            else:
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "ab") as file:
                    file.write(content)
        if (run := draft / "run").exists():
            if (run / "private").exists():
                (run / "private").chmod(0o700)
            (run / "scenario.yaml").write_text(write_yaml(job.scenario), encoding="utf-8")  # With this machine's paths.
            write_json(run / "ray.json", {"format": 1, "node": node})
            run.rename(folder / job.name)
        return None if error is None else str(error)
    except ray.exceptions.RayError as failure:
        return f"Ray: {str(failure).strip().splitlines()[-1]}"
    finally:
        shutil.rmtree(draft)


def _run_there(scenario: dict[str, Any], sources: dict[str, bytes], version: str) -> Iterator[Any]:
    """First the outcome, then the folder in pieces. A piece that is text names the file that it is a link to."""
    if version != __version__:
        raise RuntimeError(f"this node has fedwitness {__version__}, and the sweep {version}")
    lifeline, held = os.pipe()
    with tempfile.TemporaryDirectory() as scratch, open(lifeline, "rb"), open(held, "wb"):
        moved = {path: Path(scratch, "files", path.lstrip("/")) for path in sources}
        for path, copy in moved.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(sources[path])
        run = Path(scratch, "run")
        yield run_job(_relocated(scenario, moved), run, lifeline), ray.get_runtime_context().get_node_id()
        sent: dict[int, str] = {}
        for file in sorted(file for file in run.rglob("*") if file.is_file()):
            name, status = str(file.relative_to(run)), file.stat()
            if sent.setdefault(status.st_ino, name) != name:
                yield name, 0, sent[status.st_ino]
                continue
            with file.open("rb") as content:
                for _ in range(0, max(1, status.st_size), _PIECE_BYTES):
                    yield name, status.st_mode & 0o777, content.read(_PIECE_BYTES)


def _relocated(value: Any, moved: dict[str, Path]) -> Any:
    if isinstance(value, dict):
        return {key: _relocated(item, moved) for key, item in value.items()}
    if isinstance(value, list):
        return [_relocated(item, moved) for item in value]
    for path, copy in moved.items():
        if isinstance(value, str) and (value == path or value.startswith(f"{path}:")):
            return f"{copy}{value.removeprefix(path)}"
    return value
