"""Keeps the task owner's certificate authority, and its register of admitted and removed silos."""

import secrets
import shutil
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import TypeAdapter

from fedwitness.chaincode.envelope import Identity, read_identity, to_base64
from fedwitness.chaincode.records import Name, in_node_order
from fedwitness.ledger_gateway.identity import TrustRoots
from fedwitness.network.authority import Authority
from fedwitness.network.consortium import SERVER

from ..errors import InputError, suggestion
from ..runs.folder import replacing, write_json
from ..runs.locks import exclusive_lock
from .config import ServerConfig
from .enrolment import Admission, Request, fingerprint, require_in_date
from .key_register import Change, KeyRegister
from .ledger_pin import writes_embedded_ledger
from .private_files import reading, signer_from

SERVER_KEY_IS_FIXED = (
    "the server's key cannot be replaced or revoked, since every task and admission rests on it. "
    "If it is lost or stolen, begin a new consortium in new folders, with `start_from` the last model."
)
WRITER_KEY_IS_FIXED = (
    "an embedded ledger has one gateway, whose key signs every block and is named in the first. Without that key, "
    "the ledger ends. Stop the gateway, and begin a new consortium in new folders, with `start_from` the last model."
)


@dataclass(frozen=True)
class Member:
    """A silo that the owner has admitted. `identity` has its latest key, and `changes` are those of its keys."""

    identity: Identity
    is_removed: bool
    changes: tuple[Change, ...] = ()

    @property
    def is_revoked(self) -> bool:
        """Whether its latest key is retired, so that it has none."""
        return bool(self.changes) and not self.changes[-1].certificate


class Owner:
    """The task's owner. Creating one creates the authority, unless it is there. The server acts on the register."""

    def __init__(self, config: ServerConfig) -> None:
        self._address, self._own_state = config.address, config.own_state
        config.make_home()
        self._folder = folder = config.home.private / "owner"
        with exclusive_lock(config.home.private):
            if not folder.exists():
                _create_authority(folder)
        self.keys = KeyRegister(folder)
        self._authority = Authority(signer_from(folder / "authority.pem").path)
        self.signer = signer_from(folder / "server.pem")
        self.roots = TrustRoots([self._authority.certificate])
        with reading(folder / "task") as file:
            self.task_id: str = TypeAdapter(Name).validate_python(file.read_text("ascii"))
        self.fingerprint = self._admission(self.signer.identity).owner

    def require_in_date(self) -> None:
        require_in_date(self.signer.identity.certificate, self._authority.certificate)

    def admit(self, files: list[Path], *, replace: bool = False) -> list[tuple[Request, Path]]:
        """Admit all the requests or none. Returns each with the admission that was written beside it.

        A key that asks again gets its admission again. With `replace`, each takes the place of its name's last key.
        """
        self.require_in_date()
        with exclusive_lock(self._folder):
            requests, members = [Request.read(file) for file in files], self.members()
            taken = {name.lower(): (name, m.identity.public_key, m.identity.unit) for name, m in members.items()}
            holders = {member.identity.public_key: name for name, member in members.items()}
            for file, request in zip(files, requests, strict=True):
                if self.is_removed(request.name):
                    raise InputError(f"{file}: {request.name} was removed. To come back, it needs a new name.")
                if self.keys.is_retired(request.public_key):
                    raise InputError(f"{file}: that key was retired. Ask for another, from `silo request --new-key`.")
                if (holder := holders.setdefault(request.public_key, request.name)) != request.name:
                    raise InputError(f"{file}: that is the key of {holder}. Each silo needs its own.")
                if replace:
                    self._require_replaceable(request, file, members, requests)
                else:
                    _require_free_name(request, file, taken)
            for request in requests:
                if (member := members.get(request.name)) and member.identity.public_key != request.public_key:
                    members[request.name] = self._replace(member, request)
            return [
                (request, self._write_admission(request, file, members.get(request.name)))
                for file, request in zip(files, requests, strict=True)
            ]

    def revoke(self, name: str) -> Member:
        """Retire a silo's key, with none in its place. The name can get a new key later."""
        with exclusive_lock(self._folder):
            if not (member := self._member(name)).is_revoked:
                self._require_no_writer(member.identity)
                self._retire(member.identity)
            return member

    def remove(self, name: str) -> Member:
        """Mark a silo as removed for good. A gateway is no member of a task, so its key is revoked."""
        if (member := self._member(name)).identity.unit == "gateway":
            self.revoke(name)
        (self._folder / "removed" / name).touch()
        return member

    def is_removed(self, name: str) -> bool:
        return (self._folder / "removed" / name).exists()

    def members(self) -> dict[str, Member]:
        """Return every silo that was ever admitted, by name."""
        files = {file.stem: file for file in self._folder.glob("members/*.crt")}
        changes = defaultdict(list)
        for change in self.keys.changes():
            changes[change.name].append(change)
        found = {}
        for name in in_node_order(files):
            identities = [_read_identity(files[name]), *filter(None, (change.identity for change in changes[name]))]
            found[name] = Member(identities[-1], self.is_removed(name), tuple(changes[name]))
        return found

    def _member(self, name: str) -> Member:
        if name == SERVER:
            raise InputError(SERVER_KEY_IS_FIXED)
        if name not in (members := self.members()):
            raise InputError(f"no client or gateway is named {name!r:.80}. {suggestion(name, list(members)[:50])}")
        return members[name]

    def _require_replaceable(
        self, request: Request, file: Path, members: dict[str, Member], requests: list[Request]
    ) -> None:
        name = request.name
        if not (member := members.get(name)):
            raise InputError(f"{file}: no silo is named {name}, so it has no key to replace. Leave out --replace.")
        if (role := member.identity.unit) != request.role:
            raise InputError(f"{file}: {name} was admitted as a {role}, and cannot become a {request.role}.")
        if any(other.name == name and other.public_key != request.public_key for other in requests):
            raise InputError(f"{file}: another of these requests asks for another key under the name {name}.")
        if member.identity.public_key != request.public_key:
            self._require_no_writer(member.identity)

    def _require_no_writer(self, identity: Identity) -> None:
        if identity.unit == "gateway" and writes_embedded_ledger(self._own_state, identity.public_key):
            raise InputError(f"{identity.node_id}: {WRITER_KEY_IS_FIXED}")

    def _replace(self, member: Member, request: Request) -> Member:
        old, consent = member.identity, request.consent
        keys = self.signer.identity.public_key, request.name, old.public_key, request.public_key
        # Whoever stole a revoked key could sign with it too.
        if consent and (member.is_revoked or not consent.holds(*keys)):
            consent = None
        certificate = self._authority.certify(request.key, request.name, request.role)
        self._retire(old, certificate=to_base64(certificate.public_bytes(Encoding.DER)), consent=consent)
        return self._member(request.name)

    def _retire(self, old: Identity, **successor: Any) -> None:
        facts = {"time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "name": old.node_id, "role": old.unit}
        self.keys.add(Change.model_validate(facts | {"old_key": old.public_key} | successor))

    def _write_admission(self, request: Request, file: Path, member: Member | None) -> Path:
        if not (kept := self._folder / "members" / f"{request.name}.crt").exists():
            with replacing(kept) as draft:
                draft.write_bytes(
                    self._authority.certify(request.key, request.name, request.role).public_bytes(Encoding.PEM)
                )
        admission = self._admission(member.identity if member else _read_identity(kept))
        write_json(answer := file.with_name(f"{request.name}.admission"), admission.model_dump())
        return answer

    def _admission(self, identity: Identity) -> Admission:
        return Admission(
            task_id=self.task_id,
            certificate=to_base64(identity.der),
            authority=to_base64(self.roots.der[0]),
            server_key=self.signer.identity.public_key,
            server_address=self._address,
        )


def describe_member(member: Member) -> dict[str, Any]:
    """Return a member as `fedwitness silo members` lists it."""
    identity = member.identity
    return {
        "name": identity.node_id,
        "role": identity.unit,
        "fingerprint": fingerprint(identity.public_key),
        "removed": member.is_removed,
        "revoked": member.is_revoked,
        "history": [
            {
                "time": change.time,
                "old_fingerprint": fingerprint(change.old_key),
                "new_fingerprint": fingerprint(change.new_key) if change.new_key else None,
                "consent": change.consent is not None,
            }
            for change in member.changes
        ],
    }


def _require_free_name(request: Request, file: Path, taken: dict[str, tuple[str, str, str | None]]) -> None:
    asked = request.name, request.public_key, request.role
    if request.name.lower() == SERVER or (held := taken.setdefault(request.name.lower(), asked)) != asked:
        is_same_silo = request.name.lower() != SERVER and held[::2] == asked[::2]
        advice = " If this is that silo's new key, add --replace." if is_same_silo else ""
        raise InputError(f"{file}: the name {request.name} is taken. That silo must choose another.{advice}")


def _create_authority(folder: Path) -> None:
    shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
    task_id = f"task-{secrets.token_hex(6)}"
    Authority.create(task_id, draft / "authority.pem").enrol(SERVER, draft / "server.pem", unit=SERVER)
    (draft / "task").write_text(task_id, "ascii")
    for name in "members", "removed":
        (draft / name).mkdir()
    draft.rename(folder)


def _read_identity(file: Path) -> Identity:
    with reading(file):
        return read_identity(x509.load_pem_x509_certificate(file.read_bytes()).public_bytes(Encoding.DER))
