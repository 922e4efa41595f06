"""Downloads and reads a scenario's data, and shares it out among the clients."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from fedwitness.chaincode.records import Targets
from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.download import Progress, cache_folder
from fedwitness.fl_nodes.data.encoding import require_declarable
from fedwitness.fl_nodes.data.partitions import Natural
from fedwitness.fl_nodes.data.samples import DataError, DataSet
from fedwitness.fl_nodes.data.sets.plain_text import Text
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.data.sharing import Share, share_out
from fedwitness.fl_nodes.data.source import DataSource, fetch_once
from fedwitness.fl_nodes.data.targets import DESCRIPTIONS, OBJECTIVES
from fedwitness.fl_nodes.events import DataRead, DownloadProgress, Emit
from fedwitness.fl_nodes.randomness import generator
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..plugins.experiments import DATA, PARTITION
from ..plugins.files import public_name, source_digest
from ..scenarios.schema import Data, Scenario

_LARGEST_SCALED = 10


def load_data(settings: Data, emit: Emit, targets: Targets = "classes") -> DataSet:
    """Read the data set with the targets that the objective needs, and report what the reader did to it."""

    def progress(file: str, done: int, total: int | None) -> None:
        emit(DownloadProgress(file=file, done=done, total=total))

    source = _source(settings, targets)
    if isinstance(settings.path, list):
        data = _read_list(settings, source, list(map(Path, settings.path)))
    else:
        data = _read(settings, source, _fetch(settings, source, progress))
    if settings.test_samples not in (None, len(data.test)):
        problem = f"this data comes with a test split of its own, of {len(data.test)} samples"
        raise BadSetting("data.test_samples", f"{problem}. Remove this key.")
    if not settings.standardise:
        if data.train.x.dtype != "uint8":
            raise BadSetting("data.standardise", "only images from 0 to 255 can be left unstandardised")
        data = replace(data, mean=(0.0,), std=(255.0,))
    with blamed_on("data"):
        data = data.with_targets(targets)
        require_declarable(data)
    if targets == "numbers":
        _require_varying_targets(data)
    if notes := [*data.notes, *_scale_notes(data)]:
        emit(DataRead(notes=notes))
    return data


def load_with_digest(settings: Data, emit: Emit, targets: Targets) -> tuple[DataSet, str]:
    """Do `load_data`, and hash the samples. It is for a run or a server, which needs test samples."""
    data = load_data(settings, emit, targets)
    if not len(data.test):
        raise BadSetting("data", "the server scores each model on the test samples, and there are none. Hold some out.")
    return data, data.digest()


def share_data(scenario: Scenario, data: DataSet) -> list[Share]:
    """Choose each client's training and test samples."""
    partition, rng = (
        PARTITION.build(scenario.data.partition),
        generator(scenario.seed, 0, SERVER, "partition"),
    )
    if isinstance(partition, Natural):
        _require_a_client_for_each_file(scenario, data)
    with blamed_on("data.partition"):
        return share_out(data, partition, scenario.clients.count, scenario.data.samples_per_client, rng)


def _source(settings: Data, targets: Targets) -> DataSource | None:
    if not isinstance(DATA.find(settings.name), type):
        return None
    source: DataSource = DATA.build(settings.model_copy(update=earlier_defaults(settings)), DataSource)
    if settings.name in DATA.built_in and not settings.shaper and targets not in source.possible_targets:
        choices = " or ".join(OBJECTIVES[kind] for kind in source.possible_targets)
        problem = f"the objective needs {DESCRIPTIONS[targets]}, which the data set {settings.name} cannot give"
        raise BadSetting("objective", f"{problem}. Set this to {choices}.")
    return source.for_targets(targets, settings.test_samples)


def earlier_defaults(stored: Data) -> dict[str, object]:
    """Return the settings that read a stored scenario's data as its release did, if that lacked these keys."""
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
    if settings.shaper or not isinstance(source, Csv | Text):
        reader = public_name(settings.shaper or settings.name)
        raise BadSetting("data.path", f"{reader} reads one file or folder. Only csv and text take a list.")
    seen = set()
    for path in paths:
        if not path.exists():
            raise BadSetting("data.path", f"there is no file {path}")
        if path.resolve() in seen:
            raise BadSetting("data.path", f"{path} is listed twice, so the model would be tested on its training rows")
        seen.add(path.resolve())
    with blamed_on("data.path", "cannot read the files: "):
        return source.shape(paths)


def _scale_notes(data: DataSet) -> list[str]:
    """A user's own data is taken as it is, since it may be scaled for a pretrained model. Say if it looks raw."""
    if data.vocabulary or not data.is_unscaled:
        return []
    if (size := max(-float(data.train.x.min()), float(data.train.x.max()))) <= _LARGEST_SCALED:
        return []
    return [
        f"The model gets the inputs as they are, up to {size:g} in size. To scale them, use DataSet.standardised()."
    ]


def _require_varying_targets(data: DataSet) -> None:
    """Refuse a constant label, which gives nothing to learn and no scale for other silos' values."""
    names = [phrase for phrase in data.meaning if meaning.is_output(phrase)]
    for n in np.flatnonzero((data.train.y == data.train.y[0]).all(axis=0))[:1]:
        name, key = (names[n], "data.label") if len(names) == data.classes else (f"column {n} of y", "data")
        raise BadSetting(key, f"{name} is {data.train.y[0, n]:g} in every training row, so there is nothing to predict")


def _require_a_client_for_each_file(scenario: Scenario, data: DataSet) -> None:
    """Refuse another number of clients, with which some files would be tested on but never trained on."""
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
    """Report any error in the block as a bad setting at `key`. Readers and users' code can raise anything."""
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
