"""Keeps the task owner's certificate authority, and its register of admitted and removed silos."""

import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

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
from .private_files import reading, signer_from


@dataclass(frozen=True)
class Member:
    """A silo that the owner has admitted."""

    identity: Identity
    is_removed: bool


class Owner:
    """The task's owner. Creating one creates the authority, unless it is there. The server acts on the register."""

    def __init__(self, config: ServerConfig) -> None:
        self._address = config.address
        config.make_home()
        self._folder = folder = config.home.private / "owner"
        with exclusive_lock(config.home.private):
            if not folder.exists():
                _create_authority(folder)
        self._authority = Authority(signer_from(folder / "authority.pem").path)
        self.signer = signer_from(folder / "server.pem")
        self.roots = TrustRoots([self._authority.certificate])
        with reading(folder / "task") as file:
            self.task_id: str = TypeAdapter(Name).validate_python(file.read_text("ascii"))
        self.fingerprint = self._admission(self.signer.identity).owner

    def require_in_date(self) -> None:
        require_in_date(self.signer.identity.certificate, self._authority.certificate)

    def admit(self, files: list[Path]) -> list[tuple[Request, Path]]:
        """Admit all the requests or none. Returns each with the admission that was written beside it.

        A key that asks again gets its admission again.
        """
        self.require_in_date()
        with exclusive_lock(self._folder):
            requests = [Request.read(file) for file in files]
            taken = {name.lower(): (name, m.identity.public_key, m.identity.unit) for name, m in self.members().items()}
            for file, request in zip(files, requests, strict=True):
                asked = request.name, request.public_key, request.role
                if request.name.lower() == SERVER or taken.setdefault(request.name.lower(), asked) != asked:
                    raise InputError(f"{file}: the name {request.name} is taken. That silo must choose another.")
                if self.is_removed(request.name):
                    raise InputError(f"{file}: {request.name} was removed. To come back, it needs a new name.")
            return [
                (request, self._write_admission(request, file)) for file, request in zip(files, requests, strict=True)
            ]

    def remove(self, name: str) -> None:
        """Mark a client as removed for good."""
        clients = [name for name, member in self.members().items() if member.identity.unit == "client"]
        if name not in clients:
            raise InputError(f"no client is named {name!r:.80}. {suggestion(name, clients[:50])}")
        (self._folder / "removed" / name).touch()

    def is_removed(self, name: str) -> bool:
        return (self._folder / "removed" / name).exists()

    def members(self) -> dict[str, Member]:
        """Return every silo that was ever admitted, by name."""
        files = {file.stem: file for file in self._folder.glob("members/*.crt")}
        return {name: Member(_read_identity(files[name]), self.is_removed(name)) for name in in_node_order(files)}

    def _write_admission(self, request: Request, file: Path) -> Path:
        if not (kept := self._folder / "members" / f"{request.name}.crt").exists():
            with replacing(kept) as draft:
                draft.write_bytes(
                    self._authority.certify(request.key, request.name, request.role).public_bytes(Encoding.PEM)
                )
        write_json(
            answer := file.with_name(f"{request.name}.admission"), self._admission(_read_identity(kept)).model_dump()
        )
        return answer

    def _admission(self, identity: Identity) -> Admission:
        return Admission(
            task_id=self.task_id,
            certificate=to_base64(identity.der),
            authority=to_base64(self.roots.der[0]),
            server_key=self.signer.identity.public_key,
            server_address=self._address,
        )


def describe_member(member: Member) -> dict[str, str | bool | None]:
    """Return a member as `fedwitness silo members` lists it."""
    identity = member.identity
    return {
        "name": identity.node_id,
        "role": identity.unit,
        "fingerprint": fingerprint(identity.public_key),
        "removed": member.is_removed,
    }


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
