"""A survey as a node sees it through a gateway that it need not trust: every record is verified."""

from typing import Any, TypeVar, cast

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Transaction, open_envelope
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.task_ids import survey_id
from fedwitness.fl_nodes.nodes.task_view import ForgedRecord
from fedwitness.ledger_gateway.client import GatewayClient

Answer = TypeVar("Answer", bound=records.SurveyAnswer)


class SurveyView:
    """Reads one survey. Raises `Refusal` if there is none with this id, or if the caller is not in it."""

    def __init__(self, gateway: GatewayClient, survey_id: str, owner_key: str) -> None:
        self._gateway = gateway
        self.id = survey_id
        opening = self._open(gateway.call("surveyGet", task_id=survey_id)["survey"])
        if not isinstance(opening.record, records.Survey) or opening.signer.public_key != owner_key:
            raise ForgedRecord(f"{survey_id} was not signed by the task's owner")
        self.survey, self.tx_id = opening.record, opening.tx_id
        self.keys = {member.node_id: member.public_key for member in self.survey.members}
        self._answers: dict[str, dict[str, records.SurveyAnswer]] = {}

    def answers(self, kind: type[Answer]) -> dict[str, Answer]:
        """Return the answers of this kind so far, by silo. Each is fetched only once."""
        found = self._answers.setdefault(kind.step, {})
        while lacking := self.lacking(kind):
            reply = self._gateway.call("surveyGet", task_id=self.id, step=kind.step, silos=lacking)
            for answer in map(self._open, reply["records"]):
                record = answer.record
                is_asked = isinstance(record, kind) and record.survey_tx_id == self.tx_id and record.node_id in lacking
                if not is_asked or answer.signer.public_key != self.keys[record.node_id]:
                    raise ForgedRecord(f"the gateway answered with a record of {record.node_id} that does not count")
                found[record.node_id] = cast(Answer, record)
            if not (reply["records"] and reply["has_more"]):
                break
        return cast(dict[str, Answer], found)

    def lacking(self, kind: type[records.SurveyAnswer]) -> list[str]:
        """Return the silos whose answer of this kind has not been fetched. It calls nobody."""
        return [silo for silo in self.keys if silo not in self._answers.get(kind.step, ())]

    def _open(self, envelope: Any) -> Transaction:
        try:
            transaction = open_envelope(envelope, self._gateway.gateway.ledger_id)
        except Refusal as refusal:
            raise ForgedRecord(f"the gateway answered with a forged record: {refusal}") from None
        if transaction.record.task_id != self.id:
            raise ForgedRecord("the gateway answered with a record of another survey")
        return transaction


class Surveys:
    """Follows the surveys before one task. Only the latest counts."""

    def __init__(self, gateway: GatewayClient, task_id: str, owner_key: str) -> None:
        self._gateway = gateway
        self._owner_key = owner_key
        self.task_id = task_id
        self._count = 0
        self._latest: SurveyView | None = None

    @property
    def next_id(self) -> str:
        return survey_id(self.task_id, self._count + 1)

    def latest(self) -> SurveyView | None:
        """Return the latest survey, or None if there is none or the caller is not in it."""
        while True:
            try:
                self._latest = SurveyView(self._gateway, self.next_id, self._owner_key)
            except Refusal as refusal:
                if refusal.reason == "no-task":
                    return self._latest
                if refusal.reason != "not-a-member":
                    raise
                self._latest = None
            self._count += 1
