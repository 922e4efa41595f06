"""Events about a run as a whole. Those of its nodes are in `fl_nodes.events`, whose rules for names hold here too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fedwitness.fl_nodes.events import Event, NodeEvent


@dataclass(frozen=True, kw_only=True)
class FolderOpened(Event):
    """A run is about to start, or to resume, in the folder `path`. It is not written to the journal."""

    kind = "folder"
    path: str
    rounds: int
    cohort_size: int
    #: The name of the objective's own metric.
    metric: str


@dataclass(frozen=True, kw_only=True)
class RunStarted(Event):
    """The data and the ledger are ready, and the nodes are about to start. Also emitted each time they start again."""

    kind = "started"
    data_sha256: str | None
    ledger: str
    disk_estimate: int | None = None
    #: Of two classes, the label of the one that sensitivity is about.
    positive_class: str | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerReplaced(Event):
    """A worker process died, and the run's processes start again."""

    kind = "replaced"
    why: str


@dataclass(frozen=True, kw_only=True)
class StepHung(Event):
    """An attack's hook did not return in time. `step` holds the fields of its `Step`, in order."""

    kind = "stuck"
    step: Sequence[Any]


@dataclass(frozen=True, kw_only=True)
class StepAbandoned(NodeEvent):
    """A client misses the round, as the hook `what` hung on it before."""

    kind = "abandoned"
    what: str


@dataclass(frozen=True, kw_only=True)
class PacketsCounted(Event):
    """The packet interceptor has stopped. It lost `overflowed` packets, and could not save `uncaptured`."""

    kind = "packets"
    overflowed: int
    uncaptured: int | None


@dataclass(frozen=True, kw_only=True)
class TrainingCompleted(Event):
    """The task is finished, and the gateway has closed the ledger."""

    kind = "completed"


@dataclass(frozen=True, kw_only=True)
class PrivacyAttackScored(Event):
    """An attack on privacy has run, after training."""

    kind = "privacy-attack"
    name: str
    observer: str
    value: float | None
    control: float | None


@dataclass(frozen=True, kw_only=True)
class FolderClosed(Event):
    """The checkpoint and truth.json of a completed run are written."""

    kind = "closed"


@dataclass(frozen=True, kw_only=True)
class RunAnchored(Event):
    """The run's last block is anchored on a public chain."""

    kind = "anchored"
    receipt: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ProcessFailed(Event):
    """One of the run's processes failed. If they may all start again, `restart` is the cause."""

    kind = "error"
    message: str
    traceback: str | None = None
    can_resume: bool = True
    restart: Literal["death", "pause", "hang"] | None = None


@dataclass(frozen=True, kw_only=True)
class SettingRefused(Event):
    """The launcher cannot run the scenario, because of the setting `key`."""

    kind = "bad-setting"
    key: str
    problem: str
