"""Writes a silo's held-out rows to the table that its config asks for."""

import os
from collections.abc import Callable
from pathlib import Path

from fedwitness.fl_nodes.data.notes import counted
from fedwitness.fl_nodes.data.samples import DataSet

from ..errors import BadSetting
from ..experiment.data import share_data
from ..runs.folder import replacing
from ..scenarios.schema import Scenario
from .config import ClientConfig

_KEY = "held_out_file"


def write_held_out(config: ClientConfig, scenario: Scenario, data: DataSet, log: Callable[[str], None]) -> None:
    """Write the file, if the config names one. Only its owner may read it, since it holds real records."""
    if config.held_out_file is None:
        return
    file, rows = Path(config.held_out_file), data.held_out_rows
    if rows is None:
        raise BadSetting(_KEY, "only the rows of a table, which `csv` reads, can be written. Remove this key.")
    number = config.share.number if config.share else 0
    own = share_data(scenario, data)[number].test if config.share or scenario.data.samples_per_client else None
    try:
        # It replaces only what it wrote itself, so that a slip in the config cannot cost the silo its data.
        mark = config.own_state / "held-out-file"
        is_ours = mark.exists() and mark.read_text("utf-8") == str(file)
        if file.exists() and (not is_ours or any(file.samefile(body.path) for body in rows.bodies)):
            raise BadSetting(_KEY, f"{file} exists already. Name a new file, or remove that one.")
        mark.write_text(str(file), "utf-8")
        with replacing(file) as draft, open(draft, "w", encoding="utf-8", newline="", opener=_for_owner) as out:
            rows.write(out, own)
    except OSError as error:
        raise BadSetting(_KEY, f"cannot write {file}: {error.strerror}") from None
    log(f"it has written its {counted(len(data.test if own is None else own), 'held-out row')} to {file}")


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
