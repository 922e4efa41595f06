"""`scoreRequest` and `scoreReply`: the silos score a new global model on their held-out rows, before it is published.

A round has at most one request, so no model is summed over two sets of silos. Whether the right silos were asked, and
what their replies add up to, is for the audit to say.
"""

from typing import Annotated, Literal

from pydantic import Field

from ..fields import (
    MAX_MEMBERS,
    ClientCount,
    Digest,
    Exclusion,
    FileRef,
    Name,
    Number,
    RoundId,
    Strict,
    Text,
    Whole,
    in_node_order,
    optional,
)
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import Record, RecordType, Transaction
from .round_record import require_open

_MOST_FIGURES = 8
#: By name. None stands for a figure that is undefined, or has diverged.
Figures = Annotated[dict[Text, Number | None], Field(max_length=_MOST_FIGURES)]
#: 48 bytes in base64.
MaskedNumber = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{64}$")]
ScoreRefusal = Literal["no-model", "too-few", "not-a-peer", "bad-request", "restarted"]


class SiloScore(Strict):
    """A global model's score on the held-out `rows` of this many `silos`. It has no figures unless all gave theirs."""

    silos: ClientCount
    rows: Annotated[Whole, Field(ge=1)]
    figures: Figures


class ScoreRequest(Record):
    """The server's request that `silos` score the model which round `round_id` gave."""

    round_id: RoundId
    model: FileRef
    silos: Annotated[list[Name], Field(min_length=1, max_length=MAX_MEMBERS)]
    #: The clients whose updates were missing or unusable. A server that restarts makes the same model from this.
    excluded: Annotated[dict[Name, Exclusion], Field(max_length=MAX_MEMBERS)]


class ScoreReply(Record):
    """A silo's `figures`, which are `masked` under secure aggregation, or else its `refusal`."""

    round_id: RoundId
    request_tx_id: Digest
    figures: Figures = optional({})
    masked: Annotated[dict[Text, MaskedNumber], Field(max_length=_MOST_FIGURES)] = optional({})
    refusal: ScoreRefusal | None = optional()


class ScoreRequestType(RecordType[ScoreRequest]):
    """Reads the round, and the answers of the silos that it names. Writes `scoring`."""

    method = "scoreRequest"
    schema = ScoreRequest

    def keys_read(self, record: ScoreRequest) -> list[Parts]:
        return _round_keys(record) + [("record", record.round_id, silo) for silo in record.silos]

    def apply(self, task: TaskState, record: ScoreRequest, transaction: Transaction) -> None:
        task.require_owner(record.node_id)
        if "score_every" not in task.rules:
            raise Refusal("malformed", f"the silos do not score task {task.task_id}")
        if record.silos != in_node_order(set(record.silos)):
            raise Refusal("malformed", "silos must list each client once, in node order")
        require_open(task, record.round_id)
        if task.get(*_request_key(record)) is not None:
            raise Refusal("conflict", f"round {record.round_id} has another request for a score")
        for silo in record.silos:
            answer = task.get("record", record.round_id, silo)
            if not (answer and answer["envelope"]["fields"].get("held_out")):
                raise Refusal("not-in-cohort", f"{silo} has offered no held-out rows in round {record.round_id}")
        task.put(*_request_key(record), value={"tx_id": transaction.tx_id, "envelope": transaction.envelope})


class ScoreReplyType(RecordType[ScoreReply]):
    """Reads the request, and no other silo's keys. Writes the signer's `score`."""

    method = "scoreReply"
    schema = ScoreReply

    def keys_read(self, record: ScoreReply) -> list[Parts]:
        return [*_round_keys(record), _reply_key(record)]

    def apply(self, task: TaskState, record: ScoreReply, transaction: Transaction) -> None:
        request = task.get(*_request_key(record))
        if request is None or request["tx_id"] != record.request_tx_id:
            raise Refusal("wrong-base", "it answers a request that is not on the ledger")
        if record.node_id not in request["envelope"]["fields"]["silos"]:
            raise Refusal("not-in-cohort", f"{record.node_id} was not asked for a score")
        given = [name for name in ("figures", "masked", "refusal") if getattr(record, name)]
        if given not in (["refusal"], [due := "masked" if "secure" in task.rules else "figures"]):
            raise Refusal("malformed", f"in this task a reply has either `{due}` or `refusal`")
        if task.get(*_reply_key(record)) is not None:
            raise Refusal("conflict", f"{record.node_id} has another reply to this request")
        require_open(task, record.round_id)
        task.put(*_reply_key(record), value={"tx_id": transaction.tx_id, "envelope": transaction.envelope})


def _round_keys(record: ScoreRequest | ScoreReply) -> list[Parts]:
    return [("round", record.round_id), ("round", record.round_id + 1), _request_key(record)]


def _request_key(record: ScoreRequest | ScoreReply) -> Parts:
    return "scoring", record.round_id, "request"


def _reply_key(record: ScoreReply) -> Parts:
    return "score", record.round_id, record.node_id
