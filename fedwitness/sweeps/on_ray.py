"""Runs a sweep's jobs on a Ray cluster that exists already, and brings their folders back. Needs the extra."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray

from ..errors import InputError
from ..plugins.object_names import KNOWN, object_names_in
from ..plugins.object_store import SUFFIX, open_object
from ..runs.folder import write_json
from ..settings.yaml_text import write_yaml
from ..version import __version__
from .jobs import Job, JobProcess, job_server

_PIECE_BYTES = 2**23
# A file's name, its mode, and some of its bytes or the name of the file that it is a link to.
_Piece = tuple[str, int, bytes | str]


@contextmanager
def cluster(address: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            ray.init(address, logging_level="error", log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {_last_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def run_on_cluster(jobs: list[Job], folder: Path) -> Iterator[tuple[Job, str | None]]:
    """Run the jobs, and yield each with its error as it ends.

    Plug-ins and their files are sent to the nodes. Folders, data and fedwitness itself are not.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for job in jobs:
        _require_room(job, nodes)
    files = {path for job in jobs for path in _files_to_send(job)}
    contents = {path: ray.put(Path(path).read_bytes()) for path in files}
    runner = ray.remote(scheduling_strategy="SPREAD")(_Runner)
    running = {}
    for job in jobs:
        actor = runner.options(num_cpus=job.scenario["workers"], num_gpus=_gpus(job)).remote()
        own = {path: contents[path] for path in _files_to_send(job)}
        running[actor.run.remote(job.scenario, own, __version__)] = job, actor
    while running:
        (outcome,), _ = ray.wait(list(running))
        job, actor = running.pop(outcome)
        try:
            error = _receive(actor, outcome, job, folder)
        finally:
            ray.kill(actor)  # Frees its cores for the next run.
        yield job, error


def _last_line(error: Exception) -> str:
    """Return an error without the traceback that Ray puts before it."""
    return str(error).strip().rpartition("\n")[2]


def _gpus(job: Job) -> int:
    """Return how many GPUs to ask for. Ray hides every GPU from a job that asks for none."""
    return int(job.scenario["device"] == "cuda")


def _files_to_send(job: Job) -> list[str]:
    objects = (str(KNOWN[name].path) for name in object_names_in(job.scenario))
    return [*job.code, *filter(os.path.isfile, job.inputs), *objects]


def _require_room(job: Job, nodes: list[dict[str, float]]) -> None:
    """Refuse a job that fits no node, for which Ray would wait for ever."""
    if not (able := [node for node in nodes if node.get("GPU", 0) >= _gpus(job)]):
        raise InputError("a run has `device: cuda`, and no node of the cluster has a GPU")
    if (needed := job.scenario["workers"]) > (most := max(int(node.get("CPU", 0)) for node in able)):
        which = "node with a GPU" if _gpus(job) else "node"
        raise InputError(f"a run needs {needed} cores, and the cluster's largest {which} has {most}")


def _receive(actor: Any, outcome: Any, job: Job, folder: Path) -> str | None:
    """Copy a run's folder from its node, and return its error. The folder gets its name only once it is whole."""
    draft = Path(tempfile.mkdtemp(prefix=".", dir=folder))
    try:
        error, node = ray.get(outcome)
        for name, mode, content in chain.from_iterable(iter(lambda: ray.get(actor.next_pieces.remote()), [])):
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
        return f"Ray: {_last_line(failure)}"
    finally:
        shutil.rmtree(draft)


class _Runner:
    """Makes one run on a node and hands over its folder. An actor, since Ray Client has no streaming generators."""

    def run(self, scenario: dict[str, Any], files: dict[str, Any], version: str) -> tuple[str | None, str]:
        """Make the run. Return its error or None, and the node's id."""
        if version != __version__:
            raise RuntimeError(f"this node has fedwitness {__version__}, and the sweep {version}")
        self._scratch = tempfile.TemporaryDirectory()
        moved = {path: Path(self._scratch.name, "files", path.lstrip("/")) for path in files}
        for path, copy in moved.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(ray.get(files[path]))
            if copy.suffix == SUFFIX and "@" in copy.stem:
                open_object(copy)
        run = Path(self._scratch.name, "run")
        self._pieces = _pieces_of(run)
        lifeline, held = os.pipe()
        with job_server() as server, open(lifeline, "rb"), open(held, "wb"):
            error = JobProcess(server, _relocated(scenario, moved), run, lifeline).wait()
        return error, ray.get_runtime_context().get_node_id()

    def next_pieces(self) -> list[_Piece]:
        """Return about `_PIECE_BYTES` more of the folder. At its end, return nothing and remove the folder."""
        pieces, size = [], 0
        while size < _PIECE_BYTES and (piece := next(self._pieces, None)):
            pieces.append(piece)
            size += len(piece[2])
        if not pieces:
            self._scratch.cleanup()
        return pieces


def _pieces_of(run: Path) -> Iterator[_Piece]:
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
