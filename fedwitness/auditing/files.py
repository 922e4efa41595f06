"""The level `files`: every copy of every model against its digest."""

import os
import re
from contextlib import suppress
from pathlib import Path

from fedwitness.chaincode.records import ModelRecord, weights_file
from fedwitness.fl_nodes.exchange.store import file_digest, models_folder
from fedwitness.ledger_gateway.world_state import KeyValues

from ..runs.folder import RunFolder
from .findings import AuditReport, Place

_MODEL_FILE = re.compile(r"[0-9a-f]{64}\.safetensors")


class ModelFiles:
    def __init__(self, folder: RunFolder, report: AuditReport) -> None:
        self._folder = folder
        self._report = report
        # By inode, so that hard links are hashed, and reported, once. By name too, as inodes are reused.
        self._digests = KeyValues()
        self._reported: set[str] = set()

    def locate(self, record: ModelRecord, owner: str, place: Place) -> Path | None:
        """A copy that has the signed digest, from the signer's folder or the server's."""
        good = self.find(record.sha256, [record.node_id, owner], place)
        if good and (size := good.stat().st_size) != record.size:
            place.prove(
                "wrong-size",
                record.node_id,
                f"{record.node_id} signed a size of {record.size} bytes for a file that has {size}.",
            )
        return good

    def find(self, sha256: str, holders: list[str], place: Place) -> Path | None:
        """`holders` starts with the model's maker."""
        paths = [models_folder(self._folder.nodes, holder) / weights_file(sha256) for holder in dict.fromkeys(holders)]
        intact = {path: self._is_intact(path, place) for path in paths if path.is_file()}
        if not intact:
            place.cannot_check("model-missing", holders[0], f"{holders[0]}'s model {paths[0].name} is not in nodes/.")
        return next((path for path in intact if intact[path]), None)

    def check_the_rest(self) -> None:
        """Files that no record led to, such as one stored just before a crash."""
        for folder in sorted(path for path in self._folder.nodes.glob("*/models") if path.is_dir()):
            with suppress(PermissionError), os.scandir(folder) as entries:
                for entry in entries:
                    if _MODEL_FILE.fullmatch(entry.name) and Path(entry).is_file():
                        self._is_intact(Path(entry), Place(self._report))

    def close(self) -> None:
        self._digests.close()

    def _is_intact(self, path: Path, place: Place) -> bool:
        name = path.relative_to(self._folder.path)
        try:
            status = path.stat()
            inode = f"{status.st_dev}/{status.st_ino}/{path.name}"
            if (digest := self._digests.get(inode)) is None:
                self._digests.update({inode: (digest := bytes.fromhex(file_digest(path)))})
                self._report.checked["model files"] += 1
        except OSError as error:
            place.cannot_check("model-unreadable", None, f"Cannot read {name}: {error.strerror}.")
            return False
        found = digest.hex()
        if found != path.stem and inode not in self._reported:
            self._reported.add(inode)
            place.prove("model-damaged", None, f"{name} was changed after it was stored: it hashes to {found}.")
        return found == path.stem
