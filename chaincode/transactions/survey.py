"""The records of a survey, in which the silos agree on their tables' encoding before a task is created.

A survey has an id of its own, under which the keys `rules` and `member` are as a task's. Its further keys are `survey`,
the signed opening, and `STEP/NODE`, a silo's signed answer.
"""

from typing import Annotated, ClassVar, Generic, Literal, TypeVar

from pydantic import Field

from ..fields import MAX_SUMMED, Digest, Name, PublicKey, Strict, Targets, digest_of, in_node_order
from ..identity import Identity
from ..refusal import Refusal
from ..state import TaskState
from ..task_parts import Encoding, Member
from .base import Record, RecordType, Transaction
from .mask_key import read_point

MAX_SURVEY_COLUMNS = 10_000
MAX_SURVEY_VALUES = 1000
MAX_CELL_LENGTH = 2048

Cell = Annotated[str, Field(max_length=MAX_CELL_LENGTH)]
Values = Annotated[list[Cell], Field(max_length=MAX_SURVEY_VALUES)]
ColumnNames = Annotated[list[Cell], Field(max_length=MAX_SURVEY_COLUMNS)]
# Two kinds of input, and a label column under classification, regression, and the two forms of multi-label.
ColumnRole = Literal["number", "category", "classes", "target", "label", "tags"]
SurveyStep = Literal["description", "sums", "confirmation", "objection"]
ObjectionReason = Literal[
    "too-few", "not-a-peer", "not-a-table", "objective", "columns", "values", "rare-class", "units", "scale", "changed"
]


class SurveyReference(Strict):
    """Names the survey that gave a task's encoding, the digest of that encoding, and the silos that it comes from."""

    survey_id: Name
    sha256: Digest
    silos: Annotated[list[Name], Field(max_length=MAX_SUMMED)]


class SurveyRecord(Record):
    """A record whose `task_id` is a survey's."""


class SurveyTerms(Strict):
    """What the server's config says of the silos' tables."""

    targets: Targets
    #: The columns that must be labels, categories or left out. Null leaves it to the silos.
    label: ColumnNames | None
    categorical: ColumnNames | None
    ignore: ColumnNames
    #: All the values of some columns, and the labels that every silo must have renamed.
    values: Annotated[dict[Cell, Values], Field(max_length=MAX_SURVEY_COLUMNS)]
    relabelled: Values


class Survey(SurveyRecord, SurveyTerms):
    """Opens a survey among these silos."""

    public_key: PublicKey
    members: Annotated[list[Member], Field(min_length=2, max_length=MAX_SUMMED)]

    @property
    def silos(self) -> list[str]:
        return in_node_order(member.node_id for member in self.members)


class SurveyColumn(Strict):
    """A column of a silo's table. It lists only the values, and admits only to the gaps, that many rows have."""

    name: Cell
    role: ColumnRole
    values: Values
    has_gaps: bool


class SurveyAnswer(SurveyRecord):
    """A silo's part in one step of a survey."""

    step: ClassVar[SurveyStep]

    survey_tx_id: Digest


class SurveyDescription(SurveyAnswer):
    """A silo's columns, and its key for this survey's masks."""

    step = "description"

    key: PublicKey
    columns: Annotated[list[SurveyColumn], Field(min_length=2, max_length=MAX_SURVEY_COLUMNS)]
    #: How its file writes a class, where that is not how `columns` does.
    spellings: Annotated[dict[Cell, Cell], Field(max_length=MAX_SURVEY_VALUES)]
    missing_marks: Values


class SurveySums(SurveyAnswer):
    """A silo's rounded statistics, masked, in base64."""

    step = "sums"

    masked: Annotated[str, Field(max_length=4 * 2**20)]


class SurveyConfirmation(SurveyAnswer):
    """A silo's acceptance of the encoding with this digest."""

    step = "confirmation"

    sha256: Digest


class SurveyObjection(SurveyAnswer):
    """A silo's refusal to go on, which ends the survey. Only its own log has the details."""

    step = "objection"

    reason: ObjectionReason
    column: Cell | None


def encoding_digest(encoding: Encoding) -> str:
    """Return the digest by which silos confirm an encoding."""
    return digest_of(encoding.model_dump())


class SurveyType(RecordType[Survey]):
    """Reads `rules`. Writes `survey`, `rules` and each `member`."""

    method = "surveyOpen"
    schema = Survey

    def authenticate(self, task: TaskState, record: Survey, transaction: Transaction) -> None:
        """Require that the key which the record names signed it. No key is pinned yet."""
        if record.public_key != transaction.signer.public_key:
            raise Refusal("wrong-signer", "the survey names a key that did not sign it")

    def authorise(self, task: TaskState, signer: Identity) -> None:
        """Allow any node to open a survey."""

    def apply(self, task: TaskState, record: Survey, transaction: Transaction) -> None:
        if task.get("rules") is not None:
            raise Refusal("conflict", f"{record.task_id} exists already")
        members = [Member(node_id=record.node_id, public_key=record.public_key), *record.members]
        if len({member.node_id for member in members}) < len(members):
            raise Refusal("malformed", "a node is listed twice among the members")
        task.put("survey", value=transaction.envelope)
        task.put("rules", value={"owner": record.node_id, "tx_id": transaction.tx_id, "is_survey": True})
        for member in members:
            task.put("member", member.node_id, value={"public_key": member.public_key})


Answer = TypeVar("Answer", bound=SurveyAnswer)


class SurveyAnswerType(RecordType[Answer], Generic[Answer]):
    """Reads the signer's own answers, and writes one. It must have answered the step that this one `follows`."""

    def __init__(self, method: str, schema: type[Answer], follows: SurveyStep | None = None) -> None:
        self.method = method
        self.schema = schema
        self._follows = follows

    def apply(self, task: TaskState, record: Answer, transaction: Transaction) -> None:
        silo = record.node_id
        if silo == task.rules["owner"]:
            raise Refusal("not-in-cohort", "the owner of a survey is not one of its silos")
        if record.survey_tx_id != task.rules["tx_id"]:
            raise Refusal("wrong-base", f"{silo} answers another version of this survey")
        if any(task.get(step, silo) for step in dict.fromkeys((record.step, "confirmation", "objection"))):
            raise Refusal("conflict", f"{silo} has answered already")
        if self._follows and not task.get(self._follows, silo):
            raise Refusal("future-round", f"{silo} has not sent its {self._follows}")
        if isinstance(record, SurveyDescription):
            _require_sound(record)
        task.put(record.step, silo, value=transaction.envelope)


SURVEY_TYPES = (
    SurveyType(),
    SurveyAnswerType("surveyDescribe", SurveyDescription),
    SurveyAnswerType("surveySum", SurveySums, follows="description"),
    SurveyAnswerType("surveyConfirm", SurveyConfirmation, follows="sums"),
    SurveyAnswerType("surveyObject", SurveyObjection),
)


def _require_sound(description: SurveyDescription) -> None:
    if len({column.name for column in description.columns}) < len(description.columns):
        raise Refusal("malformed", "a column is listed twice")
    try:
        read_point(description.key)
    except ValueError:
        raise Refusal("malformed", "the key is not a point of P-256") from None


def require_same_kind(task: TaskState, record: Record) -> None:
    """Refuse a task's record under a survey's id, and a survey's under a task's."""
    if (rules := task.get("rules")) and rules.get("is_survey", False) != isinstance(record, SurveyRecord):
        kind = "survey" if isinstance(record, SurveyRecord) else "task"
        raise Refusal("no-task", f"{task.task_id} is not a {kind}")


def require_confirmed(task: TaskState, reference: SurveyReference, owner_key: str, encoding: Encoding | None) -> None:
    """Require that this owner opened the survey among just these silos, and that each confirmed this encoding."""
    state = task.of(reference.survey_id)
    if not (opening := state.get("survey")) or opening["fields"]["public_key"] != owner_key:
        raise Refusal("wrong-base", f"the task's owner has opened no survey {reference.survey_id}")
    if reference.silos != Survey.model_validate(opening["fields"]).silos:
        raise Refusal("wrong-base", f"{reference.survey_id} had other silos than the task says")
    if encoding is None or encoding_digest(encoding) != reference.sha256:
        raise Refusal("wrong-base", "the task's encoding does not have the digest that it names")
    state.prefetch(*(("confirmation", silo) for silo in reference.silos))
    for silo in reference.silos:
        if not (answer := state.get("confirmation", silo)) or answer["fields"]["sha256"] != reference.sha256:
            raise Refusal("wrong-base", f"{silo} has not confirmed the task's encoding")
