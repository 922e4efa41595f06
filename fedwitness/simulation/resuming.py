"""What a run was started with, which it must still have when it goes on."""

import shutil
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fedwitness.chaincode.records import Strict, digest_of

from ..errors import BadSetting
from ..plugins.digests import content_digest
from ..runs.folder import RunFolder, write_json
from ..scenarios.own_code import imported_files, own_files, parameter_files
from ..scenarios.schema import Scenario

_FREE_TO_CHANGE = {"workers": True, "report": True, "anchor": True, "data": {"path"}, "ledger": {"programs", "network"}}
_TIMEOUTS = {"round_timeout", "fetch_timeout"}


class Start(Strict):
    """private/start.json: the digests of the scenario's keys, of the user's files and of the samples."""

    format: Literal[1] = 1
    keys: dict[str, str]
    files: dict[str, str | None]
    data_sha256: str
    #: The digest of `server` without its timeouts, which may change. The first release has none.
    server_rules: str | None = None

    @classmethod
    def of(cls, scenario: Scenario, data_sha256: str) -> "Start":
        settled = scenario.for_digest(exclude=_FREE_TO_CHANGE)
        files = (*own_files(scenario), *imported_files(scenario), *parameter_files(scenario))
        return cls(
            keys={key: digest_of(repr(value)) for key, value in settled.items()},
            files={file: content_digest(Path(file)) for file in files},
            data_sha256=data_sha256,
            server_rules=digest_of(repr(scenario.for_digest(exclude={"server": _TIMEOUTS})["server"])),
        )

    @classmethod
    def read(cls, folder: RunFolder) -> "Start":
        try:
            return cls.model_validate_json(folder.start.read_bytes())
        except (OSError, ValidationError):
            raise BadSetting("", f"{folder.start} is missing or damaged, so the run cannot go on") from None

    def require_same(self, folder: RunFolder) -> None:
        then = self.read(folder)
        advice = "A run goes on only as it was started. Undo the change, or run it anew."
        free = {"server"} if self.server_rules == then.server_rules else set()
        if keys := [key for key in self.keys if key not in free and self.keys[key] != then.keys.get(key)]:
            raise BadSetting(keys[0], f"it has changed. {advice}")
        # A file that was not there at the start is one that a plug-in writes.
        if files := [file for file in then.files if self.files.get(file) != then.files[file]]:
            raise BadSetting("", f"{files[0]} has changed. {advice}")
        if self.data_sha256 != then.data_sha256:
            raise BadSetting("data", f"its samples have changed. {advice}")

    def write(self, folder: RunFolder) -> None:
        write_json(folder.start, self.model_dump())


def clear_false_start(folder: RunFolder) -> None:
    """Delete what a kill left half made. Until there is a ledger, nothing has been signed."""
    for path in folder.keys, folder.memory, folder.own_fabric:
        if path.exists():
            shutil.rmtree(path)
