"""Enrols a silo: makes its key and its request, and takes in the owner's answer. The key never leaves the silo."""

import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from fedwitness.chaincode.records import Consent, consent_bytes
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.network.authority import key_pem, signing_request

from ..errors import BadSetting, InputError
from ..runs.folder import replacing, write_json
from ..runs.locks import exclusive_lock
from .config import Applicant
from .enrolment import Admission, fingerprint, point_of, require_in_date
from .private_files import reading, signer_from
from .status import Status

#: `fedwitness serve` starts its role again, in the same process, when it gets this signal.
RESTART = signal.SIGUSR2
_LOOK_SECONDS = 0.5


def new_key_file(config: Applicant) -> Path:
    """Return where a silo keeps a key that the owner has yet to admit in place of its present one."""
    return config.home.keys / config.name / "new-key.pem"


def kept_admission(config: Applicant) -> Path:
    return config.home.keys / config.name / "admission.json"


class Enrolment:
    """A silo's enrolment. Creating one makes the key and the request, unless they are there.

    With `new_key`, it asks for another key under the same name. The present one serves until that is admitted.
    """

    def __init__(self, config: Applicant, *, new_key: bool = False) -> None:
        self._config = config
        self._own, mailbox = config.home.keys / config.name, Path(config.mailbox)
        self._key_file, self._identity_file = self._own / "key.pem", self._own / "identity.pem"
        self._new_key_file, self._kept = new_key_file(config), kept_admission(config)
        self.request_file, self.admission_file = (mailbox / f"{config.name}.{end}" for end in ("request", "admission"))
        #: Whether its request shows that the present key agrees to the new one.
        self.has_consent = False
        self.fingerprint = ""
        config.make_home()
        self._own.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.is_admitted or new_key:
            with suppress(InputError):  # The owner may have sent another, for a new key or with a new address.
                self._accept(Admission.read(self.admission_file))
        with exclusive_lock(self._own):
            if self.is_admitted:
                asked = self._new_key_file if new_key or self.wants_new_key else self._key_file
                is_due = new_key and not asked.exists()
            else:
                asked, is_due = self._key_file, new_key or not self._key_file.exists()
            if is_due:
                _write_secret(asked, key_pem(ec.generate_private_key(ec.SECP256R1())))
            try:
                key = _read_key(asked)
            except InputError as error:
                advice = " Or ask for another key, with `silo request --new-key`." * (asked == self._key_file)
                raise InputError(f"{error}{advice}") from None
            self.fingerprint = fingerprint(point_of(key.public_key()))
            if new_key or not self.is_admitted:
                self._write_request(key)

    @property
    def is_admitted(self) -> bool:
        return self._kept.exists()

    @property
    def wants_new_key(self) -> bool:
        return self._new_key_file.exists()

    @property
    def advice(self) -> str:
        """What the silo's operator must do to be admitted."""
        return (
            f"Send {self.request_file} to the task's owner, and put the answer in {self.admission_file}. "
            f"The key's fingerprint is {self.fingerprint}."
        )

    def await_admission(self, status: Status) -> tuple[Signer, Admission]:
        """Wait for the owner's answer in the mailbox, and return the silo's signer with it.

        If another admission arrives later, the role restarts with that.
        """
        while not self.is_admitted or (self.wants_new_key and not self._has_present_key()):
            try:
                if self.admission_file.exists():
                    self._accept(Admission.read(self.admission_file))
                    continue
                status.set_state("awaiting admission", self.advice)
            except InputError as error:  # It may be arriving just now.
                status.set_state("awaiting admission", str(error))
            time.sleep(_LOOK_SECONDS)
        with exclusive_lock(self._own):
            admission, signer = Admission.read(self._kept), signer_from(self._identity_file)
        if (role := admission.identity.unit) != self._config.role:
            raise BadSetting("name", f"{self._config.name} was admitted as a {role}, not as a {self._config.role}")
        require_in_date(admission.identity.certificate, *admission.roots.certificates)
        status.set_state(
            "admitted", f"The task is {admission.task_id}, and its owner's fingerprint is {admission.owner}."
        )
        if callable(signal.getsignal(RESTART)):
            threading.Thread(target=self._await_another, args=(admission, status), daemon=True).start()
        return signer, admission

    def _await_another(self, present: Admission, status: Status) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with suppress(InputError):
                arrived = Admission.read(self.admission_file)
                if arrived.model_dump() != present.model_dump() and self._key_for(arrived):
                    break
        status.log(f"it restarts with the new admission, for the key {fingerprint(arrived.identity.public_key)}")
        signal.pthread_kill(threading.main_thread().ident or 0, RESTART)

    def _has_present_key(self) -> bool:
        with suppress(InputError):
            return bool(_read_key(self._key_file) and signer_from(self._identity_file))
        return False

    def _write_request(self, key: ec.EllipticCurvePrivateKey) -> None:
        config, consent = self._config, None
        if self.is_admitted and self._has_present_key():
            old, owner_key = _read_key(self._key_file), Admission.read(self._kept).server_key
            message = consent_bytes(owner_key, config.name, point_of(old.public_key()), point_of(key.public_key()))
            by_old, by_new = (one.sign(message, ec.ECDSA(hashes.SHA256())).hex() for one in (old, key))
            consent, self.has_consent = Consent(by_old_key=by_old, by_new_key=by_new).model_dump_json(), True
        self.request_file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.request_file) as draft:
            draft.write_bytes(signing_request(key, config.name, config.role, consent))

    def _key_for(self, admission: Admission) -> Path:
        """Return the file of the key that this admits. Raises `InputError` if the silo must not accept it."""
        identity = admission.identity
        expected = Admission.read(self._kept).owner if self.is_admitted else self._config.owner
        files = [self._new_key_file] if self.wants_new_key else []
        if not files or self._has_present_key():
            files.append(self._key_file)
        own = (file for file in files if point_of(_read_key(file).public_key()) == identity.public_key)
        if identity.node_id != self._config.name or not (file := next(own, None)):
            raise InputError(f"{self.admission_file} admits another key than this silo's. {self.advice}")
        if expected not in (None, admission.owner):
            raise InputError(f"{self.admission_file} is from the owner {admission.owner}, and not from {expected}")
        return file

    def _accept(self, admission: Admission) -> None:
        """Store the admission. A new key's own file goes last, so that after a crash this is done again."""
        with exclusive_lock(self._own):
            key = (file := self._key_for(admission)).read_bytes()
            _write_secret(self._identity_file, key + admission.identity.certificate.public_bytes(Encoding.PEM))
            write_json(self._kept, admission.model_dump(), durable=True)
            file.replace(self._key_file)


def _read_key(file: Path) -> ec.EllipticCurvePrivateKey:
    with reading(file):
        if not isinstance(key := load_pem_private_key(file.read_bytes(), None), ec.EllipticCurvePrivateKey):
            raise ValueError
    return key


def _write_secret(path: Path, content: bytes) -> None:
    with replacing(path, durable=True) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)
