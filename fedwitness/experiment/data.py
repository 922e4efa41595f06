"""A scenario's data: fetched, shaped and shared out."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from fedwitness.chaincode.records import Targets
from fedwitness.fl_nodes.data.download import Progress, cache_folder
from fedwitness.fl_nodes.data.encoding import require_declarable
from fedwitness.fl_nodes.data.partitions import Natural
from fedwitness.fl_nodes.data.samples import DataError, DataSet
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.data.sharing import Share, share_out
from fedwitness.fl_nodes.data.source import DataSource, fetch_once
from fedwitness.fl_nodes.nodes.hooks import Report
from fedwitness.fl_nodes.randomness import generator
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..plugins.experiments import DATA, PARTITION
from ..plugins.files import public_name, source_digest
from ..scenarios.schema import Data, Scenario


def load_data(settings: Data, report: Report, targets: Targets = "classes") -> DataSet:
    """Read the data set, and report what the reader did to it."""

    def progress(file: str, done: int, total: int | None) -> None:
        report("download", file=file, done=done, total=total)

    source = _source(settings)
    if isinstance(settings.path, list):
        data = _read_list(settings, source, list(map(Path, settings.path)))
    else:
        data = _read(settings, source, _fetch(settings, source, progress))
    if not settings.standardise:
        if data.train.x.dtype != "uint8":
            raise BadSetting("data.standardise", "only images from 0 to 255 can be left unstandardised")
        data = replace(data, mean=(0.0,), std=(255.0,))
    with blamed_on("data"):
        data = data.with_targets(targets)
        require_declarable(data)
    if data.notes:
        report("data", notes=list(data.notes))
    return data


def share_data(scenario: Scenario, data: DataSet) -> list[Share]:
    partition, rng = (
        PARTITION.build(scenario.data.partition),
        generator(scenario.seed, 0, SERVER, "partition"),
    )
    if isinstance(partition, Natural):
        _require_a_client_for_each_file(scenario, data)
    with blamed_on("data.partition"):
        return share_out(data, partition, scenario.clients.count, scenario.data.samples_per_client, rng)


def _source(settings: Data) -> DataSource | None:
    if not isinstance(DATA.find(settings.name), type):
        return None
    source: DataSource = DATA.build(settings.model_copy(update=earlier_defaults(settings)), DataSource)
    return source


def earlier_defaults(stored: Data) -> dict[str, object]:
    """A stored scenario has every key that its release knew. With these, one that lacks them is read as it was then."""
    if stored.name not in ("npz", "synthetic") or "renumber" in stored.parameters:
        return {}
    return {"renumber": False} | ({"layout": "images"} if stored.name == "npz" else {})


def _fetch(settings: Data, source: DataSource | None, progress: Progress) -> Path | None:
    with blamed_on("data.downloader"):
        if settings.downloader:
            # By its source too, so that a changed downloader runs again.
            key = hashlib.sha256(f"{settings.downloader} {source_digest(settings.downloader)}".encode()).hexdigest()
            return fetch_once(DATA.find(settings.downloader), cache_folder() / "own" / key[:16])
        if isinstance(settings.path, str) and settings.path:
            return Path(settings.path)
        return source.fetch(progress) if source else None


def _read(settings: Data, source: DataSource | None, path: Path | None) -> DataSet:
    if path and not path.exists():
        raise BadSetting("data.path", f"there is no folder or file {path}")
    with blamed_on(
        "data.shaper" if settings.shaper else "data.path" if source else "data",
        f"cannot read {path or settings.name}: ",
    ):
        if settings.shaper:
            data = DATA.find(settings.shaper)(path)
        else:
            data = source.shape(cast(Path, path)) if source else DATA.bind(settings, path=path)()
        if not isinstance(data, DataSet):
            raise TypeError(f"it must give a fedwitness.DataSet, not {type(data).__name__}")
    return data


def _read_list(settings: Data, source: DataSource | None, paths: list[Path]) -> DataSet:
    if settings.shaper or not isinstance(source, Csv):
        reader = public_name(settings.shaper or settings.name)
        raise BadSetting("data.path", f"{reader} reads one file or folder. Only csv takes a list.")
    seen = set()
    for path in paths:
        if not path.exists():
            raise BadSetting("data.path", f"there is no file {path}")
        if path.resolve() in seen:
            raise BadSetting("data.path", f"{path} is listed twice, so the model would be tested on its training rows")
        seen.add(path.resolve())
    with blamed_on("data.path", "cannot read the files: "):
        return source.shape(paths)


def _require_a_client_for_each_file(scenario: Scenario, data: DataSet) -> None:
    """Or some files would be drawn at random, and the others tested on but never trained on."""
    paths, count = scenario.data.path, scenario.clients.count
    if not isinstance(paths, list) or scenario.data.parameters.get("group") is not None:
        return
    if count != len(paths):
        problem = f"under natural each file is one client, so this must be {len(paths)}, not {count}"
        raise BadSetting("clients.count", f"{problem}. To train fewer in a round, set clients.per_round.")
    assert data.train.groups is not None
    for n in np.setdiff1d(np.arange(count), data.train.groups)[:1]:
        raise BadSetting("data.path", f"{paths[n]} has so few rows that all are held out, and its client has none")


@contextmanager
def blamed_on(key: str, opening: str = "") -> Iterator[None]:
    """Readers meet files of any content, and users' code raises anything. Either is bad input at `key`."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BadSetting:
        raise
    except DataError as error:
        raise BadSetting(error.key, str(error)) from None
    except Exception as error:
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
        raise BadSetting(key, f"{opening}{kind}{error!s:.400}") from None
