"""Transactions that are in a block but not in the history. Their signers may be blameless."""

from ..runs.entries import Entry
from .findings import AuditReport, Place


class Refusals:
    def __init__(self, report: AuditReport) -> None:
        self._report = report
        self._has_refused = False
        self._never_committed: dict[str, Entry] = {}

    def sets_aside(self, entry: Entry) -> bool:
        if entry.refusal:
            self._report_refused(entry)
        elif entry.invalid == "MVCC_READ_CONFLICT":
            # A lost race is everyday business. It matters only if the record never got in.
            if not entry.is_repeat:
                self._never_committed.setdefault(entry.transaction.tx_id, entry)
        elif entry.invalid:
            self._suspect(entry)
        else:
            self._never_committed.pop(entry.transaction.tx_id, None)
            return False
        return True

    def see_end(self) -> None:
        for entry in self._never_committed.values():
            self._suspect(entry)

    def _suspect(self, entry: Entry) -> None:
        self._place(entry).suspect(
            "invalid-transaction",
            entry.transaction.record.node_id,
            f"Fabric marked a transaction with {_subject(entry)} as {entry.invalid}, so it had no effect. "
            "Anyone who had seen the record could have sent it.",
        )

    def _report_refused(self, entry: Entry) -> None:
        """The ledger let it in. An honest record can be late, or be moved, so its signer is not accused."""
        place = self._place(entry)
        message = f"The ledger holds {_subject(entry)} that the contract refuses: {entry.refusal}."
        if entry.is_repeat:
            place.prove("duplicate-transaction", None, message)
        elif self._has_refused:
            # It may only follow from the first, as every later round does from a round that was cut out.
            place.cannot_check("after-refusal", None, message)
        else:
            place.prove("refused-transaction", None, message)
            self._has_refused = True

    def _place(self, entry: Entry) -> Place:
        return Place(self._report, getattr(entry.transaction.record, "round_id", None), entry.block)


def _subject(entry: Entry) -> str:
    return f"a {entry.transaction.envelope['method']} of {entry.transaction.record.node_id}"
