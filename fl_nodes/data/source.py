"""A data set as a plug-in: a downloader and a shaper, each of which a user can replace."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from .download import Progress
from .samples import DataError, DataSet


class DataSource:
    default_model: ClassVar[str] = "mlp"

    def fetch(self, progress: Progress) -> Path:
        """Where the files are, after downloading them if need be."""
        raise DataError("data.path", "this data set has no download. Name its files here.")

    def shape(self, path: Path) -> DataSet:
        raise NotImplementedError


def fetch_once(downloader: Callable[[Path], object], folder: Path) -> Path:
    """A user's downloader fills a folder that gets its name only when it is complete."""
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
