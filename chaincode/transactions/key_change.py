"""`keyChange`: the owner retires a silo's key, and may pin another under the same name."""

from typing import Annotated, Literal

import rfc8785
from pydantic import Field

from ..fields import Name, PublicKey, RoundId, Strict
from ..identity import fingerprint, has_signed
from ..refusal import Refusal
from ..state import TaskState
from .base import RecordType, Transaction
from .membership_change import MembershipChange, require_next_sequence

#: What is pinned for a client whose key is revoked. It equals no key.
NO_KEY = "revoked"

_Signature = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){8,72}$")]


def consent_bytes(owner_key: str, node_id: str, old_key: str, new_key: str) -> bytes:
    """Return what both keys sign to say that they have one holder. It counts in every task of that owner."""
    return rfc8785.dumps(["fedwitness key consent 1", owner_key, node_id, old_key, new_key])


class Consent(Strict):
    """The signatures of the old key and of the new one over `consent_bytes`, as DER in hex."""

    by_old_key: _Signature
    by_new_key: _Signature

    def holds(self, owner_key: str, node_id: str, old_key: str, new_key: str) -> bool:
        message = consent_bytes(owner_key, node_id, old_key, new_key)
        signatures = (old_key, self.by_old_key), (new_key, self.by_new_key)
        return all(has_signed(key, message, bytes.fromhex(signature)) for key, signature in signatures)


class KeyChange(MembershipChange):
    """Retires `old_key` at once. Without a `new_key`, a client stays a member with no key, and a gateway is removed.

    If `old_key` is not the last that the task pinned for that name, the record only states an earlier change.
    """

    member_id: Name
    role: Literal["client", "gateway"]
    old_key: PublicKey
    new_key: PublicKey | None
    consent: Consent | None
    #: The task's latest round. The old key has signed for no later one.
    last_round: RoundId | None

    def has_consent(self, owner_key: str) -> bool:
        """Whether both keys have signed that they have one holder."""
        if not (self.consent and self.new_key):
            return False
        return self.consent.holds(owner_key, self.member_id, self.old_key, self.new_key)

    def in_words(self) -> str:
        """Return what the owner did, in one or two sentences."""
        old = f"the key {fingerprint(self.old_key)} of the {self.role} {self.member_id}"
        if not self.new_key:
            return f"{self.node_id} revoked {old}."
        replaced = f"{self.node_id} replaced {old} by {fingerprint(self.new_key)}."
        if self.consent:
            return f"{replaced} Both keys signed that they have one holder."
        return f"{replaced} The old key did not consent, so only the owner says that they have one holder."


class KeyChangeType(RecordType[KeyChange]):
    """Reads `change`, `round`, `retired` and the client's `member`. Writes `change`, `retired` and `member`.

    A finished task takes it too, since its members may still read.
    """

    method = "keyChange"
    schema = KeyChange

    def apply(self, task: TaskState, record: KeyChange, transaction: Transaction) -> None:
        require_next_sequence(task, record)
        _require_latest_round(task, record.last_round)
        name, old, new, owner_key = record.member_id, record.old_key, record.new_key, transaction.signer.public_key
        if name == record.node_id or owner_key in (old, new):
            raise Refusal("malformed", "the owner's own key cannot be changed")
        retired = task.get("retired", old)
        if new == old or (new and task.get("retired", new)):
            raise Refusal("conflict", "a key that was retired cannot come back")
        if retired and (retired["member_id"] != name or retired["new_key"] or not new):
            raise Refusal("conflict", f"that key of {name} was retired already")
        if record.consent and (retired or not record.has_consent(owner_key)):
            raise Refusal("bad-signature", "the consent was not signed by both keys, or the old one was revoked")
        member = task.get("member", name) if record.role == "client" else None
        if member and member.get("revoked", member["public_key"]) == old:
            task.put("member", name, value={"public_key": new} if new else {"public_key": NO_KEY, "revoked": old})
        task.put("retired", old, value={"member_id": name, "new_key": new})
        task.put("change", record.sequence, value=transaction.envelope)


def _require_latest_round(task: TaskState, round_id: int | None) -> None:
    if round_id and task.get("round", round_id) is None:
        raise Refusal("future-round", f"round {round_id} has not opened")
    if task.get("round", following := (round_id or task.rules.get("repaired_round", 0)) + 1) is not None:
        raise Refusal("closed-round", f"round {following} has opened")
