"""Enrols a silo: makes its key and its request, and takes in the owner's answer. The key never leaves the silo."""

import time
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from fedwitness.ledger_gateway.identity import Signer
from fedwitness.network.authority import key_pem, signing_request

from ..errors import BadSetting, InputError
from ..runs.folder import replacing, write_json
from .config import Applicant
from .enrolment import Admission, Request, fingerprint, require_in_date
from .private_files import reading, signer_from
from .status import Status

_LOOK_SECONDS = 0.5


class Enrolment:
    """A silo's enrolment. Creating one makes the key and the request, unless they are there."""

    def __init__(self, config: Applicant) -> None:
        self._config = config
        own, mailbox = config.home.keys / config.name, Path(config.mailbox)
        self._key_file, self._identity_file, self._kept = own / "key.pem", own / "identity.pem", own / "admission.json"
        self.request_file, self.admission_file = (mailbox / f"{config.name}.{end}" for end in ("request", "admission"))
        config.make_home()
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (self._key_file.exists() or self.is_admitted):
            _write_secret(self._key_file, key_pem(ec.generate_private_key(ec.SECP256R1())))
        with reading(self._key_file):
            key = load_pem_private_key(self._key_file.read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._request = Request(config.name, config.role, key.public_key())
        self.fingerprint = fingerprint(self._request.public_key)
        if not self.is_admitted:
            mailbox.mkdir(parents=True, exist_ok=True)
            with replacing(self.request_file) as draft:
                draft.write_bytes(signing_request(key, config.name, config.role))
        elif self.admission_file.exists():
            with suppress(InputError):  # The same owner may have sent another, with the server's new address.
                if (newer := Admission.read(self.admission_file)).owner == Admission.read(self._kept).owner:
                    self._accept(newer)

    @property
    def is_admitted(self) -> bool:
        return self._kept.exists()

    @property
    def advice(self) -> str:
        """What the silo's operator must do to be admitted."""
        return (
            f"Send {self.request_file} to the task's owner, and put the answer in {self.admission_file}. "
            f"The key's fingerprint is {self.fingerprint}."
        )

    def await_admission(self, status: Status) -> tuple[Signer, Admission]:
        """Wait for the owner's answer in the mailbox, and return the silo's signer with it."""
        while not self.is_admitted:
            try:
                if self.admission_file.exists():
                    self._accept(Admission.read(self.admission_file))
                    continue
                status.set_state("awaiting admission", self.advice)
            except InputError as error:  # It may be arriving just now.
                status.set_state("awaiting admission", str(error))
            time.sleep(_LOOK_SECONDS)
        admission = Admission.read(self._kept)
        if (role := admission.identity.unit) != self._config.role:
            raise BadSetting("name", f"{self._config.name} was admitted as a {role}, not as a {self._config.role}")
        require_in_date(admission.identity.certificate, *admission.roots.certificates)
        status.set_state(
            "admitted", f"The task is {admission.task_id}, and its owner's fingerprint is {admission.owner}."
        )
        return signer_from(self._identity_file), admission

    def _accept(self, admission: Admission) -> None:
        identity, expected = admission.identity, self._config.owner
        if (identity.node_id, identity.public_key) != (self._request.name, self._request.public_key):
            raise InputError(f"{self.admission_file} admits another key than this silo's. {self.advice}")
        if expected not in (None, admission.owner):
            raise InputError(f"{self.admission_file} is from the owner {admission.owner}, and not from {expected}")
        _write_secret(
            self._identity_file, self._key_file.read_bytes() + identity.certificate.public_bytes(Encoding.PEM)
        )
        write_json(self._kept, admission.model_dump())


def _write_secret(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)
