"""Follows a ledger for the keys that a consortium's owner has retired, for a gateway to act on in all its tasks."""

import threading
from collections.abc import Iterator

from fedwitness.chaincode.envelope import Envelope, Identity, from_base64, open_envelope, read_identity
from fedwitness.chaincode.records import KeyChange
from fedwitness.chaincode.task_ids import series_of
from fedwitness.ledger_gateway.ledger import Ledger


class RetiredKeys:
    """The keys that `owner_key` has retired in any task of `series`. The contract goes by one task at a time."""

    def __init__(self, ledger: Ledger, series: str, owner_key: str) -> None:
        self._ledger = ledger
        self._series = series
        self._owner_key = owner_key
        self._retired: set[str] = set()
        self._replaced: dict[str, str] = {}
        self._certificates: set[str] = set()
        self._signers: dict[tuple[str, str], Identity] = {}
        self._block = 0
        self._lock = threading.Lock()

    def __contains__(self, public_key: str) -> bool:
        with self._lock:
            while self._block < self._ledger.last_block:
                envelopes, self._block = self._ledger.committed_after(self._block)
                for envelope in envelopes:
                    if series_of(envelope["fields"]["task_id"]) == self._series:
                        self._add(envelope)
            return public_key in self._retired

    def earlier_identities(self, node: Identity) -> Iterator[Identity]:
        """Yield the identities that this one has replaced and that have signed a record, newest first."""
        keys = [node.public_key]
        while (earlier := self._replaced.get(keys[-1])) and earlier not in keys:
            keys.append(earlier)
        return filter(None, (self._signers.get((node.node_id, key)) for key in keys[1:]))

    def _add(self, envelope: Envelope) -> None:
        if (certificate := envelope["certificate"]) not in self._certificates:
            self._certificates.add(certificate)
            signer = read_identity(from_base64(certificate))
            self._signers[signer.node_id, signer.public_key] = signer
        if envelope["method"] == "keyChange":
            found = open_envelope(envelope, self._ledger.ledger_id)
            if isinstance(change := found.record, KeyChange) and found.signer.public_key == self._owner_key:
                self._retired.add(change.old_key)
                if change.new_key:
                    self._replaced[change.new_key] = change.old_key
