"""Reports transactions that are in a block but not in the history. Their signers may be blameless."""

from ..runs.entries import Entry
from .checks.base import location_of
from .findings import AuditReport


class Refusals:
    """Sorts out the transactions that the contract refuses, and those that Fabric marked invalid."""

    codes = ("refused-transaction", "duplicate-transaction", "after-refusal", "invalid-transaction")

    def __init__(self, report: AuditReport) -> None:
        self._report = report
        self._has_refused = False
        self._never_committed: dict[str, Entry] = {}

    def accepts(self, entry: Entry) -> bool:
        """Return whether the entry counts, and report it if it does not."""
        if entry.refusal:
            self._report_refused(entry)
        elif entry.invalid == "MVCC_READ_CONFLICT":
            # Read conflicts are normal on Fabric. One matters only if the record never got in.
            if not entry.is_repeat:
                self._never_committed.setdefault(entry.transaction.tx_id, entry)
        elif entry.invalid:
            self._report_invalid(entry)
        else:
            self._never_committed.pop(entry.transaction.tx_id, None)
            return True
        return False

    def end(self) -> None:
        """Report the records that had a read conflict and were never committed."""
        for entry in self._never_committed.values():
            self._report_invalid(entry)

    def _report_invalid(self, entry: Entry) -> None:
        message = (
            f"Fabric marked a transaction with {_subject(entry)} as {entry.invalid}, so it had no effect. "
            "Anyone who had seen the record could have sent it."
        )
        signer = entry.transaction.record.node_id
        self._report.add(location_of(entry.signed).suspicion("invalid-transaction", signer, message))

    def _report_refused(self, entry: Entry) -> None:
        """Blame the ledger, which let it in, and not the signer: an honest record can be late, or be moved."""
        at = location_of(entry.signed)
        message = f"The ledger holds {_subject(entry)} that the contract refuses: {entry.refusal}."
        if entry.is_repeat:
            self._report.add(at.proof("duplicate-transaction", None, message))
        elif self._has_refused:
            # It may only follow from the first, as every later round does from a round that was cut out.
            self._report.add(at.unchecked("after-refusal", None, message))
        else:
            self._report.add(at.proof("refused-transaction", None, message))
            self._has_refused = True


def _subject(entry: Entry) -> str:
    return f"a {entry.transaction.envelope['method']} of {entry.transaction.record.node_id}"
