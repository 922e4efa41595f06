"""The base class of data sets: one method downloads the files, and one reads them. A user can replace either."""

import copy
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Self

from fedwitness.chaincode.records import Targets

from .download import Progress
from .samples import DataError, DataSet


class DataSource:
    default_model: ClassVar[str] = "mlp"
    #: The kinds of target that a built-in data set can give.
    possible_targets: ClassVar[tuple[Targets, ...]] = ("classes",)
    #: The kind that `shape` is to give.
    wanted_targets: Targets = "classes"
    #: How many samples `shape` is to hold out, if that was given as a count.
    wanted_test_samples: int | None = None

    def for_targets(self, targets: Targets, test_samples: int | None = None) -> Self:
        """Return a copy whose `shape` gives this kind of target, and holds out this many samples if it splits them."""
        source = copy.copy(self)
        object.__setattr__(source, "wanted_targets", targets)  # Most subclasses are frozen.
        object.__setattr__(source, "wanted_test_samples", test_samples)
        return source

    def fetch(self, progress: Progress) -> Path:
        """Download the files if need be, and return where they are."""
        raise DataError("data.path", "this data set has no download. Name its files here.")

    def shape(self, path: Path) -> DataSet:
        """Read the files."""
        raise NotImplementedError


def fetch_once(downloader: Callable[[Path], object], folder: Path) -> Path:
    """Let a user's downloader fill `folder`, unless that exists. It appears only when it is complete."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
        try:
            downloader(draft)
            if not folder.exists():  # Another run may have been quicker.
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
