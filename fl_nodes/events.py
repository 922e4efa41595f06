"""What nodes, attacks and data readers report while a run goes on.

Events feed the results, the progress display and the logs. Nothing in the protocol depends on them.
A run's journal stores each event's `kind` and field names, and stored runs resume from it: rename neither,
and give a new field a default.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fedwitness.chaincode.records import Masked, ModelRecord, Phase


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened in a run."""

    #: The event's name in the journal.
    kind: ClassVar[str]


Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    """Discard the event. The `Emit` for when nobody listens."""


@dataclass(frozen=True, kw_only=True)
class DownloadProgress(Event):
    """`done` bytes of a data set's file have arrived, of `total` if that is known."""

    kind = "download"
    file: str
    done: int
    total: int | None


@dataclass(frozen=True, kw_only=True)
class DataRead(Event):
    """The data set was read. `notes` say what the reader did to it."""

    kind = "data"
    notes: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class CommittedAnew(Event):
    """A client's samples, code or platform have changed. Its new commitment counts from round `round_id`."""

    kind = "nodeCommit"
    node_id: str
    round_id: int


@dataclass(frozen=True, kw_only=True)
class TaskCreated(Event):
    """The server is about to put the task on the ledger."""

    kind = "taskCreate"
    node_id: str
    clients: int
    rounds: int
    #: The task's terms of secure aggregation, if it has any.
    secure: Mapping[str, Any] | None = None
    #: Whether the silos score its models, since the server has no data.
    is_scored_at_silos: bool = False


@dataclass(frozen=True, kw_only=True)
class TaskFinished(Event):
    """The server is about to finish the task. `reason` is `rounds`, `accuracy` or `score`."""

    kind = "taskFinish"
    node_id: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Resumed(Event):
    """The server goes on from the ledger, in this round. The round's events may be emitted a second time."""

    kind = "resumed"
    round_id: int


@dataclass(frozen=True, kw_only=True)
class ModelEvent(Event):
    """Base of the events in which `node_id` does something with a model that `holder` published."""

    node_id: str
    holder: str = ""
    round_id: int
    role: str
    sha256: str
    size: int
    training_accuracy: float | None = None
    test_accuracy: float | None = None


def model_fields(model: ModelRecord | Masked) -> dict[str, Any]:
    """Return the fields of a `ModelEvent` that come from the model's record: all but `node_id`."""
    fields = {"holder": model.node_id, "round_id": model.round_id, "sha256": model.sha256, "size": model.size}
    if isinstance(model, Masked):
        return fields | {"role": "masked"}
    return fields | {
        "role": model.role,
        "training_accuracy": model.training_accuracy,
        "test_accuracy": model.test_accuracy,
    }


@dataclass(frozen=True, kw_only=True)
class GlobalModelPublished(ModelEvent):
    """The server is about to open a round for `cohort` clients. The final model has a cohort of 0."""

    kind = "metadataPublish"
    cohort: int


@dataclass(frozen=True, kw_only=True)
class LocalModelPublished(ModelEvent):
    """A client is about to submit the record of its model."""

    kind = "metadataPublish"


@dataclass(frozen=True, kw_only=True)
class ModelFound(ModelEvent):
    """A node has read another node's model record from the ledger."""

    kind = "metadataGet"


@dataclass(frozen=True, kw_only=True)
class FetchStarted(ModelEvent):
    """A node starts to fetch a model's file. `is_cached` is whether it already knew the holder's address."""

    kind = "dataGet"
    is_cached: bool
    is_retry: bool = False


@dataclass(frozen=True, kw_only=True)
class NodeEvent(Event):
    """Base of the events about one node in one round."""

    node_id: str
    round_id: int


@dataclass(frozen=True, kw_only=True)
class FetchRetrying(NodeEvent):
    """The first try to fetch a file from `node_id` failed, and more follow while the round lasts."""

    kind = "retry"
    detail: str


@dataclass(frozen=True, kw_only=True)
class FetchRerouted(NodeEvent):
    """The server got the model of `node_id` through the client `mirror`."""

    kind = "rerouted"
    mirror: str


@dataclass(frozen=True, kw_only=True)
class WitnessesCalled(NodeEvent):
    """The server is about to call `witnesses`, since a file of `node_id` did not arrive."""

    kind = "witnessCall"
    witnesses: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class WitnessReported(NodeEvent):
    """A witness is about to sign what it found when it asked `holder` for its file."""

    kind = "witnessReport"
    holder: str
    outcome: str


@dataclass(frozen=True, kw_only=True)
class RowsOffered(Event):
    """A silo will score the task's models on this many held-out rows, or on none for this reason."""

    kind = "held-out"
    node_id: str
    rows: int
    why_none: str


@dataclass(frozen=True, kw_only=True)
class ScoreGiven(NodeEvent):
    """A silo is about to sign its score of the model that the round gave, or else its refusal."""

    kind = "scoreReply"
    why_refused: str = ""


@dataclass(frozen=True, kw_only=True)
class ScoreMissing(Event):
    """The silos give no score of the model that the round gave."""

    kind = "no-score"
    round_id: int
    why: str


@dataclass(frozen=True, kw_only=True)
class ClientDeclined(NodeEvent):
    """A client is about to decline the round."""

    kind = "roundDecline"
    reason: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class KeyPublished(NodeEvent):
    """A client has trained, and is about to offer its update for a secure sum."""

    kind = "maskKey"


@dataclass(frozen=True, kw_only=True)
class UpdateClipped(NodeEvent):
    """`secure_aggregation.clip` has cut this many values of a client's update."""

    kind = "clipped"
    values: int


@dataclass(frozen=True, kw_only=True)
class PhasePublished(NodeEvent):
    """A node is about to submit a request or a reply of secure aggregation."""

    kind = "roundPhase"
    phase: str
    group: int

    @classmethod
    def of(cls, record: Phase) -> "PhasePublished":
        return cls(node_id=record.node_id, round_id=record.round_id, phase=record.phase, group=record.group)


@dataclass(frozen=True, kw_only=True)
class SumOpened(NodeEvent):
    """The server has the seeds that unmask a group's sum of this many `clients`."""

    kind = "sum"
    group: str
    clients: int
    rounding_error: float


@dataclass(frozen=True, kw_only=True)
class ClientWithdrew(NodeEvent):
    """A client is about to refuse a request of secure aggregation."""

    kind = "withdrew"
    reason: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class RefusalNoticed(NodeEvent):
    """The server has read that a client declines the round or withdraws from its sum, with the client's reason."""

    kind = "refusal"
    reason: str


@dataclass(frozen=True, kw_only=True)
class ClientExcluded(NodeEvent):
    """The server leaves a client out of the round, as its model is missing or unusable."""

    kind = "excluded"
    reason: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class ExclusionNoticed(NodeEvent):
    """A client has read on the ledger that the server left it out of the round."""

    kind = "left-out"
    reason: str


@dataclass(frozen=True, kw_only=True)
class AdmissionNoticed(NodeEvent):
    """A client has read on the ledger that the server admitted `node_id`."""

    kind = "admitted"
    public_key: str


@dataclass(frozen=True, kw_only=True)
class GatewayLost(NodeEvent):
    """A client could not reach the ledger's gateway, and gives up the round."""

    kind = "cut-off"
    detail: str


@dataclass(frozen=True, kw_only=True)
class StateNotSaved(NodeEvent):
    """What a node's plug-ins remember could not be stored, so the run cannot resume from this round."""

    kind = "forgotten"
    why: str


@dataclass(frozen=True, kw_only=True)
class AttackActed(NodeEvent):
    """An attack did something to `node_id`, or as it. `attack` is its index in the scenario."""

    kind = "act"
    attack: int
    action: str
    detail: str | None = None


@dataclass(frozen=True, kw_only=True)
class AwaitingClients(Event):
    """The server still waits for these clients."""

    kind = "awaiting"
    round_id: int
    clients: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class CostMeasured(Event):
    """Bytes and seconds to add to a round's costs. Downloads go to the clients, and uploads to the server."""

    kind = "phase"
    round_id: int
    bytes_download: int = 0
    bytes_upload: int = 0
    seconds_download: float = 0
    seconds_training: float = 0
    seconds_upload: float = 0
    seconds_aggregation: float = 0
    #: The digest of the masked vector that this upload was. A resumed round fetches only some of them again.
    masked_sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class RuleApplied(Event):
    """The defence or aggregator `label` has run on the updates `seen`. `filters` is whether it is made to reject."""

    kind = "rule"
    round_id: int
    label: str
    seen: Sequence[str]
    rejected: Sequence[str]
    filters: bool


@dataclass(frozen=True, kw_only=True)
class RoundSkipped(Event):
    """A rule left the global model as it was."""

    kind = "skip"
    round_id: int
    why: str


@dataclass(frozen=True, kw_only=True)
class RoundScored(Event):
    """A round is closed, and the model that it gave has been scored.

    Round 0 is the model that a run with `start_from` starts with. It has no clients, and may be emitted again.
    """

    kind = "round"
    round: int
    #: Of the model that the round gave.
    sha256: str
    #: None in a round that is not evaluated, or if the objective has no accuracy.
    accuracy: float | None = None
    loss: float | None = None
    #: The objective's further metrics.
    scores: Mapping[str, float | None] = field(default_factory=dict)
    #: The columns of the scenario's metric plug-ins and attacks.
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    reported_training_accuracy: float | None = None
    reported_test_accuracy: float | None = None
    included: Sequence[str] = ()
    #: The reason, by client.
    excluded: Mapping[str, str] = field(default_factory=dict)
    skipped: str | None = None
    is_final: bool = False
    #: None if the round was not timed from its start.
    seconds: float | None = None
    seconds_evaluation: float = 0
    #: If the score comes from the silos: how many gave it, and on how many held-out rows.
    silos: int | None = None
    rows: int | None = None

    def score(self, metric: str) -> float | None:
        """Return the value of one of the objective's metrics, or None if the round has none."""
        return {"accuracy": self.accuracy, "loss": self.loss, **self.scores}.get(metric)
