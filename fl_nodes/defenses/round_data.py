"""What goes into a round's aggregation, and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedwitness.chaincode.records import GlobalModel, LocalModel, Tensor

from ..learning.engine import Score
from ..model_file import ModelFile
from ..weights import Weights, flatten
from .base import Vector
from .server_data import Evaluator


@dataclass(frozen=True)
class Candidate:
    """A usable local model, whose files are read when they are needed."""

    node_id: str
    num_samples: int
    load: Callable[[], Weights]
    record: LocalModel | None = None
    load_payload: Callable[[], Weights] = dict
    #: Under secure aggregation it is a group's mean: of these clients, with this update, unless it has a `fault`.
    clients: Sequence[str] = ()
    load_update: Callable[[], Vector] | None = None
    fault: str | None = None
    #: Returns the file that `load` reads, so that a part of it can be read alone.
    open: Callable[[], ModelFile] | None = None

    @cached_property
    def _file(self) -> ModelFile | None:
        return self.open() if self.open else None

    def vector(self, tensors: Sequence[Tensor], part: slice) -> Vector:
        """Return a part of its trained values, in a new array."""
        return self._file.vector(part) if self._file else flatten(self.load(), tensors, part)

    def buffers(self) -> Weights:
        """Return its buffers, with or without its other tensors."""
        return self._file.buffers() if self._file else self.load()


@dataclass(frozen=True)
class RoundInputs:
    """All that a round's result follows from, besides the rules' state. `candidates` are in node order."""

    global_record: GlobalModel
    members: Sequence[str]
    base: Weights
    candidates: Sequence[Candidate]
    evaluator: Evaluator | None = None
    #: In a replay: the exclusions that the server recorded, which settle near ties.
    recorded: Mapping[str, str] = field(default_factory=dict)
    #: If given, it is filled in as the round is aggregated.
    stages: "Stages | None" = None

    @property
    def round_id(self) -> int:
        return self.global_record.round_id


@dataclass
class Stages:
    """What a round's updates became on their way to the next model. Each is None if the round stopped before it."""

    #: The aggregator's result, what the server's optimiser was given, and what that returned.
    aggregate: Vector | None = None
    update: Vector | None = None
    step: Vector | None = None
    #: The weight of each candidate that the aggregator kept, and of each whose buffers were combined.
    weights: dict[str, float] = field(default_factory=dict)
    buffer_weights: dict[str, float] = field(default_factory=dict)


@dataclass
class Outcome:
    """The result of a round. Without `weights`, the model stays as it was."""

    weights: Weights | None = None
    excluded: dict[str, str] = field(default_factory=dict)
    #: The clients that each rule was given, by its label.
    seen: dict[str, list[str]] = field(default_factory=dict)
    why_skipped: str = ""
    has_near_tie: bool = False
    #: What the rules were told of the server's data: the model that it trained, each score, and each measurement.
    root_model: Weights | None = None
    scores: list[Score] = field(default_factory=list)
    measurements: list[Vector] = field(default_factory=list)
