"""Tells the holders of one name apart, so that no silo answers for a key that the owner put in its place."""

from collections import defaultdict
from dataclasses import dataclass, field

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Transaction
from fedwitness.chaincode.identity import fingerprint
from fedwitness.chaincode.task_ids import series_of


def name_of(holder: str | None) -> str | None:
    """Return the name under which this holder signs: `north` for `north@1a2b-3c4d`."""
    return holder and holder.partition("@")[0]


@dataclass
class _Use:
    """A key's first block in a task, and the first round for which it signed."""

    key: str
    block: int
    round_id: int | None = None


@dataclass
class _Name:
    """What a consortium's records show of the keys under one name."""

    first_key: str
    #: New key -> the key that it replaced, and whether both signed that they have one holder.
    replaced: dict[str, tuple[str, bool]] = field(default_factory=dict)
    revoked: set[str] = field(default_factory=set)
    uses: dict[str, list[_Use]] = field(default_factory=lambda: defaultdict(list))

    def origin(self, key: str) -> str:
        """Return the earliest key from which this one's holder has reached it by consent."""
        keys = [key]
        while (link := self.replaced.get(keys[-1])) and link[1] and link[0] not in keys:
            keys.append(link[0])
        return keys[-1]

    def is_first_holder(self, key: str) -> bool:
        origin = self.origin(key)
        return origin == self.origin(self.first_key) and origin not in self.replaced


class Holders:
    """Follows the keys under each name, through all tasks of a consortium.

    The first holder goes by the name. A key that replaced another without consent starts the holder `NAME@FINGERPRINT`.
    """

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], _Name] = {}

    def add(self, transaction: Transaction, block: int) -> None:
        """Take in the next record that the contract accepted."""
        record, key = transaction.record, transaction.signer.public_key
        # A task's first record is its owner's.
        if self._owners.setdefault(record.task_id, key) != key:
            self._use(record.task_id, record.node_id, key, block, getattr(record, "round_id", None))
        elif isinstance(record, records.KeyChange):
            name = self._name(record.task_id, record.member_id, record.old_key)
            if not record.new_key:
                name.revoked.add(record.old_key)
            else:
                has_consent = record.consent is not None and record.old_key not in name.revoked
                name.replaced.setdefault(record.new_key, (record.old_key, has_consent))
        else:
            for member in [record.member] if isinstance(record, records.Admission) else getattr(record, "members", ()):
                self._use(record.task_id, member.node_id, member.public_key, block, None)

    def is_unexplained(self, task_id: str, member: records.Member) -> bool:
        """Whether an earlier task had another key under this name, and no record says that this one replaced it."""
        name = self._name(task_id, member.node_id, member.public_key)
        origin = name.origin(member.public_key)
        return origin != name.origin(name.first_key) and origin not in name.replaced

    def has_no_key(self, task_id: str, node_id: str) -> bool:
        """Whether the owner has revoked this silo's key, and has given it no other so far."""
        name = self._names.get((self._owners.get(task_id, ""), series_of(task_id), node_id))
        return bool(name and name.revoked - {old for old, _ in name.replaced.values()})

    def attribute(self, task_id: str, node_id: str, round_id: int | None, block: int | None) -> tuple[str, str]:
        """Return the holder whom a finding at this place is about, and what to add to its message, if anything."""
        owner = self._owners.get(task_id, "")
        if not (name := self._names.get((owner, series_of(task_id), node_id))) or not (uses := name.uses.get(task_id)):
            return node_id, ""
        if round_id is not None:
            earlier = [use for use in uses if use.round_id is not None and use.round_id <= round_id]
        else:
            earlier = [use for use in uses if block is None or use.block <= block]
        key = (earlier[-1] if earlier else uses[0]).key
        if not name.is_first_holder(key):
            return f"{node_id}@{fingerprint(name.origin(key))[:9]}", (
                f" This is about a key that the owner put under the name {node_id} without the consent of the key "
                "before it. Its holder may be another than that silo."
            )
        if name.revoked or not all(has_consent for _, has_consent in name.replaced.values()):
            return node_id, (
                f" The owner has retired a key of {node_id} without its consent. Somebody else may have had that key, "
                "or have answered under that name since."
            )
        return node_id, ""

    def _use(self, task_id: str, node_id: str, key: str, block: int, round_id: int | None) -> None:
        uses = self._name(task_id, node_id, key).uses[task_id]
        if not uses or uses[-1].key != key:
            uses.append(_Use(key, block))
        uses[-1].round_id = uses[-1].round_id or round_id

    def _name(self, task_id: str, node_id: str, key: str) -> _Name:
        if (place := (self._owners.get(task_id, ""), series_of(task_id), node_id)) not in self._names:
            self._names[place] = _Name(key)
        return self._names[place]
