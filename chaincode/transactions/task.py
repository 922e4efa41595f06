"""`taskCreate`: the server creates a task, and becomes its owner."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..fields import (
    MAX_MEMBERS,
    MAX_MODEL_BYTES,
    MAX_ROUNDS,
    MAX_WITNESSES,
    Accuracy,
    ClientCount,
    Digest,
    Number,
    PublicKey,
    SampleCount,
    Targets,
    Text,
    in_node_order,
    optional,
)
from ..identity import Identity
from ..refusal import Refusal
from ..state import TaskState
from ..task_ids import nth_task, number_of, series_of
from ..task_parts import (
    CohortRule,
    Follows,
    Member,
    ModelSpec,
    ObjectiveRule,
    Parent,
    Payloads,
    Rule,
    SecureAggregation,
    StartFrom,
)
from .base import Record, RecordType, Transaction
from .survey import SurveyReference, require_confirmed
from .withdrawal import withdrawals_in

# The fields that are copied to the small key `rules`, so that other transactions need not read the whole task.
_RULE_FIELDS = {"max_samples", "min_clients", "rounds", "stop_at_accuracy", "secure", "witnesses", "score_every"}


class Task(Record):
    """A training task: its members, its model, and the rules that its server commits to."""

    public_key: PublicKey
    members: Annotated[list[Member], Field(max_length=MAX_MEMBERS)]
    model: ModelSpec
    cohort_rule: CohortRule
    aggregator: Rule
    server_learning_rate: Annotated[Number, Field(gt=0)]
    defenses: Annotated[list[Rule], Field(max_length=32)]
    min_clients: ClientCount
    min_samples: Annotated[SampleCount, Field(ge=1)]
    max_samples: SampleCount
    max_model_size: Annotated[int, Field(ge=1, le=MAX_MODEL_BYTES)]
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    stop_at_accuracy: Accuracy | None
    keep_models: Literal["all"] | Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    parent: Parent | None
    weighting: Literal["samples", "equal"] = "samples"
    secret_sha256: Digest | None = None
    rules_version: Literal[1, 2] = optional(1)
    # Without these, a task is FedAvg on a classifier, with plain steps at a constant rate.
    algorithm: Rule | None = optional()
    payloads: Payloads | None = optional()
    server_optimizer: Rule | None = optional()
    schedule: Rule | None = optional()
    objective: ObjectiveRule | None = optional()
    #: The task ends once the objective's own metric is this good.
    stop_at: Number | None = optional()
    start_from: StartFrom | None = optional()
    #: For each rule that runs models on data of the server's own, by its label, the digest of those samples.
    server_data_sha256: Annotated[dict[Text, Digest], Field(max_length=64)] = optional({})
    secure: SecureAggregation | None = optional()
    #: If set, the server has no data. The silos score the last round's model, and that of one in so many rounds.
    score_every: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] | None = optional()
    #: Whether its clients commit to what they train from, so that they can be replayed.
    commitments: bool = optional(False)
    #: How many other clients the server must call as witnesses when a client's file does not arrive.
    witnesses: Annotated[int, Field(ge=0, le=MAX_WITNESSES)] = optional(0)
    follows: Follows | None = optional()
    #: If its server has no data: the survey in which the silos agreed on `model.encoding`.
    survey: SurveyReference | None = optional()
    #: The Flower app that its clients run. They learn their sample counts only as they train, and join with none.
    app: Rule | None = optional()

    @property
    def targets(self) -> Targets:
        return self.objective.targets if self.objective else "classes"

    @property
    def metric(self) -> str:
        """The name of the objective's own metric."""
        return self.objective.metric if self.objective else "accuracy"

    @property
    def higher_is_better(self) -> bool:
        return not self.objective or self.objective.higher_is_better

    @property
    def repairs(self) -> Parent | None:
        """The parent, if this task is a repair of it."""
        return self.parent if self.parent and self.parent.without is not None else None

    @property
    def terms(self) -> dict[str, Any]:
        """The fields that a repair must keep from its parent."""
        return self.model_dump(exclude={"task_id", "members", "parent"})


class TaskType(RecordType[Task]):
    """Reads `rules`, and of a parent task `round` and, for a repair, `task` and `member`. Writes the task's keys.

    Of a task that it follows, it reads `task`, `finish` and `withdrawal`, and writes `next`.
    """

    method = "taskCreate"
    schema = Task

    def authenticate(self, task: TaskState, record: Task, transaction: Transaction) -> None:
        """Require that the key which the record names signed it. No key is pinned yet."""
        if record.public_key != transaction.signer.public_key:
            raise Refusal("wrong-signer", "the task names a key that did not sign it")

    def authorise(self, task: TaskState, signer: Identity) -> None:
        """Allow any node to create a task."""

    def apply(self, task: TaskState, record: Task, transaction: Transaction) -> None:
        if task.get("rules") is not None:
            raise Refusal("conflict", f"task {record.task_id} exists already")
        members = [Member(node_id=record.node_id, public_key=record.public_key), *record.members]
        if len({member.node_id for member in members}) < len(members):
            raise Refusal("malformed", "a node is listed twice among the members")
        if len({tensor.name for tensor in record.model.tensors}) < len(record.model.tensors):
            raise Refusal("malformed", "a tensor is listed twice")
        if parent := record.parent:
            origin = task.of(parent.task_id).get("round", parent.round_id)
            if origin is None or origin["sha256"] != parent.sha256:
                raise Refusal("wrong-base", "the parent names no global model on this ledger")
        if record.repairs:
            _require_repairable(task.of(record.repairs.task_id), record.repairs.round_id, record)
        if follows := record.follows:
            _require_next_in_series(task, record, follows)
            task.of(follows.task_id).put("next", value=record.task_id)
        if record.survey:
            require_confirmed(task, record.survey, record.public_key, record.model.encoding)
        task.put("task", value=transaction.envelope)
        task.put(
            "rules",
            value=record.model_dump(include=_RULE_FIELDS)
            | {"owner": record.node_id, "tx_id": transaction.tx_id, "parent": parent and parent.sha256}
            | ({"withdrawn": follows.withdrawn, "fresh": follows.fresh and follows.fresh.sha256} if follows else {})
            | ({"counts_by_round": True} if record.app else {})
            | ({"repaired_round": record.repairs.round_id} if record.repairs else {})
            | (
                {}
                if record.stop_at is None
                else {"stop_at": record.stop_at, "higher_is_better": record.higher_is_better}
            ),
        )
        for member in members:
            task.put("member", member.node_id, value={"public_key": member.public_key})


def _require_next_in_series(task: TaskState, record: Task, follows: Follows) -> None:
    last, series = task.of(follows.task_id), series_of(follows.task_id)
    if record.task_id != nth_task(series, number_of(follows.task_id) + 1) or last.get("finish") is None:
        raise Refusal("wrong-base", f"{record.task_id} does not come after a finished task {follows.task_id}")
    if last.get("task")["fields"]["public_key"] != record.public_key:
        raise Refusal("not-the-owner", f"only the owner of {follows.task_id} may go on from it")
    withdrawn = [*last.rules.get("withdrawn", ()), *(signed["fields"]["member_id"] for signed in withdrawals_in(last))]
    if follows.withdrawn != in_node_order(withdrawn):
        raise Refusal("stale-membership", "the task does not list the silos that have withdrawn")
    if back := {member.node_id for member in record.members} & {*withdrawn}:
        raise Refusal("not-a-member", f"{min(back)} has withdrawn")
    if bool(follows.fresh) != bool(withdrawn and not record.parent):
        raise Refusal("wrong-base", "after a withdrawal, and only then, a task with no parent declares a fresh start")
    if parent := record.parent:
        # The model's scaling and frozen tensors have then come the same way as its weights.
        spec = Task.model_validate(task.of(parent.task_id).get("task")["fields"]).model
        if record.repairs or series_of(parent.task_id) != series or spec != record.model:
            raise Refusal("wrong-base", "the parent must be a task of this consortium, with the same model")


def _require_repairable(parent: TaskState, round_id: int, record: Task) -> None:
    if Task.model_validate(parent.get("task")["fields"]).terms != record.terms:
        raise Refusal("wrong-base", "a repair keeps its parent's owner, model and rules")
    if record.secure:
        raise Refusal("wrong-base", "a secure round cannot be closed again: two sums would give away their difference")
    if parent.get("round", round_id + 1) is None:
        raise Refusal("future-round", f"round {round_id} of {parent.task_id} has not closed")
    parent.prefetch(*(("member", member.node_id) for member in record.members))
    for member in record.members:
        if parent.get("member", member.node_id) != {"public_key": member.public_key}:
            raise Refusal("not-a-member", f"{member.node_id} has not that key in {parent.task_id}. Admit it later.")
