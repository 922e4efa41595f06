"""A scenario's data: fetched, shaped and shared out."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

from fedwitness.fl_nodes.data.download import cache_folder
from fedwitness.fl_nodes.data.samples import DataError, DataSet
from fedwitness.fl_nodes.data.sharing import Share, share_out
from fedwitness.fl_nodes.data.source import DataSource, fetch_once
from fedwitness.fl_nodes.hooks import Report
from fedwitness.fl_nodes.randomness import generator
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..plugins.experiments import DATA, PARTITION
from ..plugins.files import source_digest
from ..scenarios.schema import Data, Scenario


def load_data(settings: Data, report: Report) -> DataSet:
    def progress(file: str, done: int, total: int | None) -> None:
        report("download", file=file, done=done, total=total)

    factory, path = DATA.find(settings.name), Path(settings.path) if settings.path else None
    source = DATA.build(settings, DataSource) if isinstance(factory, type) else None
    with blamed_on("data.downloader"):
        if settings.downloader:
            # By its source too, so that a changed downloader runs again.
            key = hashlib.sha256(f"{settings.downloader} {source_digest(settings.downloader)}".encode()).hexdigest()
            path = fetch_once(DATA.find(settings.downloader), cache_folder() / "own" / key[:16])
        elif source and not path:
            path = source.fetch(progress)
    if path and not path.exists():
        raise BadSetting("data.path", f"there is no folder or file {path}")
    with blamed_on(
        "data.shaper" if settings.shaper else "data.path" if source else "data",
        f"cannot read {path or settings.name}: ",
    ):
        if settings.shaper:
            data = DATA.find(settings.shaper)(path)
        else:
            data = source.shape(path) if source else DATA.bind(settings, path=path)()
        if not isinstance(data, DataSet):
            raise TypeError(f"it must give a fedwitness.DataSet, not {type(data).__name__}")
    if settings.standardise:
        return data
    if data.train.x.dtype != "uint8":
        raise BadSetting("data.standardise", "only images from 0 to 255 can be left unstandardised")
    return replace(data, mean=(0.0,), std=(255.0,))


def share_data(scenario: Scenario, data: DataSet) -> list[Share]:
    partition, rng = (
        PARTITION.build(scenario.data.partition),
        generator(scenario.seed, 0, SERVER, "partition"),
    )
    with blamed_on("data.partition"):
        return share_out(data, partition, scenario.clients.count, scenario.data.samples_per_client, rng)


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
