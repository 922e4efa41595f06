"""The files that a silo's audit needs: the server hands them out, and a silo fetches them.

They are those that an evidence folder holds by default. `/public/BLOCK/SHA256` is a file that this block names, and
with `/size` after it the answer is its size in 8 bytes, or 0 if the server no longer has it.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.roster import Roster
from fedwitness.fl_nodes.exchange.routes import Body, Exchange, Remote, file_body
from fedwitness.fl_nodes.exchange.store import ModelStore, remove_scratch_files
from fedwitness.fl_nodes.round_rules import payload_tensors
from fedwitness.fl_nodes.weights import UnusableModel, size_limit
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.ledger import VerifiedBlock
from fedwitness.ledger_gateway.world_state import KeyValues
from fedwitness.network.consortium import SERVER

from ..evidence_folder.selection import Selection
from ..runs.entries import replay_on
from ..runs.stored_ledger import Scope
from .config import NodeConfig
from .connections import RetryingGatewayClient
from .key_register import KeyRegister
from .ledger_follower import AuditStop, LedgerFollower
from .status import Status

_PATH = re.compile(r"/public/([0-9]{1,12})/([0-9a-f]{64})(/size)?")
_SIZE_BYTES = 8
# How long the server waits for its own copy of the ledger to reach the block that a silo names.
_LAG_SECONDS = 2.0
# For the files whose size the task does not bound, such as that of a rule's scores.
_SPARE_BYTES = 64 * 2**20


class ServersFiles:
    """A silo's copies of the server's files, in nodes/server/models. Its audit and its training download each once."""

    def __init__(self, config: NodeConfig) -> None:
        self._store = ModelStore(config.home.nodes, SERVER)
        self.path = self._store.path
        self._locks = [threading.Lock() for _ in range(256)]
        if len(list(config.own_state.parent.iterdir())) == 1:  # Another role of this folder may be writing one.
            remove_scratch_files(config.home.nodes, SERVER)

    def fetch(
        self, exchange: Exchange, me: Signer, server: Remote, task: records.Task, block: int, sha256: str
    ) -> bool:
        """Fetch a public file. Returns False if the server says that it has none. Raises `UnusableModel`."""
        path = f"/public/{block}/{sha256}"
        if not (size := int.from_bytes(b"".join(exchange.download(me, server, f"{path}/size", _SIZE_BYTES)))):
            return False
        if size > _largest_public_file(task):
            raise UnusableModel("wrong-digest", f"the server offers {size} bytes, which is more than the task needs")
        self.keep(records.FileRef(sha256=sha256, size=size), exchange.download(me, server, path, size))
        return True

    def keep(self, file: records.FileRef, download: Iterator[bytes]) -> Path:
        """Return where the file is. The download is started only if it is not there."""
        with self._locks[int(file.sha256[:2], 16)]:
            if not self.path(file.sha256).exists():
                self._store.receive(file, SERVER, download)
        return self.path(file.sha256)

    def keeping(self, exchange: Exchange) -> Exchange:
        """Return an exchange like this one, whose downloads from the server go through these copies."""
        return _KeepingExchange(**vars(exchange), files=self)


@dataclass(frozen=True)
class _KeepingExchange(Exchange):
    files: ServersFiles = field(kw_only=True)

    def download_file(self, me: Signer, holder: Remote, file: records.FileRef) -> Iterator[bytes]:
        download = super().download_file(me, holder, file)
        body = file_body(self.files.keep(file, download)) if holder.node_id == SERVER else None
        yield from body[1] if body and body[0] == file.size else super().download_file(me, holder, file)


def _largest_public_file(task: records.Task) -> int:
    frozen = task.model.frozen.tensors if task.model.frozen else []
    # A sum has 8 bytes for each value, and a model at least 1.
    most = max(8 * task.max_model_size, size_limit(frozen), size_limit(payload_tensors(task, "global")), _SPARE_BYTES)
    return min(most, records.MAX_MODEL_BYTES)


class ServerLedger(LedgerFollower):
    """The server's copy of the ledger, by which it tells which files are public, and who is a member."""

    def __init__(self, config: NodeConfig, gateway: RetryingGatewayClient, series: str, status: Status) -> None:
        super().__init__(config, gateway, series, status)
        self._store_of_files = ModelStore(config.home.nodes, SERVER)
        self._state, self._scope, self._selection = KeyValues(), Scope([series]), Selection()
        self._rosters: dict[str, Roster] = {}
        self._keys = KeyRegister(config.home.private / "owner")
        #: For each public file, the first task that names it. It stays public whatever a later record says of its
        #: digest, since a silo that is behind cannot know of that record, and would wait for the file for ever.
        self._task_of: dict[str, str] = {}

    def answer(self, path: str, caller: Identity) -> Body | None:
        """Answer a silo's request for a public file, or return None."""
        if not (asked := _PATH.fullmatch(path)):
            return None
        block, sha256 = int(asked[1]), asked[2]
        if self._failure or not (
            self.wait_until(lambda: self.height > block, _LAG_SECONDS) and self._may_have(caller, sha256)
        ):
            return None
        body = None
        with suppress(FileNotFoundError):  # It was pruned just now.
            body = file_body(self._store_of_files.path(sha256))
        return (_SIZE_BYTES, iter([(body[0] if body else 0).to_bytes(_SIZE_BYTES)])) if asked[3] else body

    def _may_have(self, caller: Identity, sha256: str) -> bool:
        """Whether the file is public, and the caller is still a client of the task that names it, or of a later one."""
        if sha256 not in self._task_of or self._keys.is_retired(caller.public_key):
            return False
        for task_id, roster in reversed(list(self._rosters.items())):
            if caller.node_id in roster.pinned_keys:
                return roster.clients.get(caller.node_id) == caller.public_key
            if task_id == self._task_of[sha256]:
                break
        return False

    def _take(self, block: VerifiedBlock) -> None:
        for entry in replay_on(self._state, [block], self._scope):
            record = entry.transaction.record
            if entry.refusal:
                raise AuditStop(f"block {block.number} holds a record that the contract refuses: {entry.refusal}.")
            if entry.invalid:
                continue
            if isinstance(record, records.Task):
                self._rosters[record.task_id] = Roster(record)
            elif isinstance(record, records.MembershipChange) and record.task_id in self._rosters:
                self._rosters[record.task_id].change(record)
            for file in self._selection.add(entry.signed):
                if file.is_held_by_default:
                    self._task_of.setdefault(file.sha256, record.task_id)
