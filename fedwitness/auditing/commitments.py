"""Keeps track of the commitments that a ledger holds."""

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

Answer = records.LocalModel | records.MaskKey


class Commitments:
    """Each client's commitments, with the first round in which each counts."""

    def __init__(self) -> None:
        self._first_rounds: dict[tuple[str, str, str], int] = {}

    def add(self, record: records.Record) -> None:
        """Take in a record, which may be of any type."""
        if isinstance(record, records.Join | records.Commitment) and record.commitment_sha256:
            first = record.from_round if isinstance(record, records.Commitment) else 1
            self._first_rounds[record.task_id, record.node_id, record.commitment_sha256] = first

    def gap(self, answer: Answer, round: Round) -> str | None:
        """Say why no commitment covers this answer, if none does."""
        if not (named := answer.provenance):
            return "its record names no commitment"
        if named.global_tx_id != round.global_record.tx_id:
            return "it signed that it was shown another global record than the ledger holds"
        first = self._first_rounds.get((answer.task_id, answer.node_id, named.commitment_sha256))
        if first is None or first > answer.round_id:
            return "the commitment that its record names was not on the ledger when the round opened"
        return None


def trained_answers(round: Round) -> dict[str, Signed[Answer]]:
    """Return the records in which clients signed that they had trained."""
    return {**round.models, **round.keys}
