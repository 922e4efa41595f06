"""`fedwitness.localize`: finds each round's faulty clients by one of two methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from fedwitness.chaincode.records import LocalModel, in_node_order
from fedwitness.fl_nodes.defenses import faults as default
from fedwitness.fl_nodes.defenses.judge import LEAST_CLIENTS, MAX_SCORE
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.model_file import ModelFile
from fedwitness.fl_nodes.randomness import generator
from fedwitness.fl_nodes.weights import UnusableModel, Weights, flatten

from ..errors import InputError, suggestion
from ..runs.folder import PathLike, RunFolder
from ..runs.models import whole_model
from ..runs.timeline import Timeline

METHODS = ("default", "feddebug")


@dataclass(frozen=True)
class Localisation:
    """The faulty clients of one round, with each client's score and its reason.

    `unchecked` says why a client that published has no score. Such a client is not cleared. `note` says what the
    method could not test under the task's objective and algorithm.
    """

    round_id: int
    accused: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    note: str = ""


class JudgedHistory:
    """Judges rounds by the default method, which measures each against the first that it could judge."""

    def __init__(self) -> None:
        self._localiser, self._judged = default.Localiser(), 0

    def judge(self, timeline: Timeline, one: Round, found: Localisation) -> None:
        """Enter a round's verdicts in `found`. It reads earlier rounds as far as it needs them."""
        if one.number <= self._judged:
            self._localiser, self._judged = default.Localiser(), 0
        unseen = timeline.rounds[self._judged : one.number - 1]
        for earlier in takewhile(lambda _: self._localiser.first is None, unseen):
            _by_default(timeline, earlier, Localisation(earlier.number), self._localiser)
        _by_default(timeline, one, found, self._localiser)
        self._judged = one.number


def localize(
    run: PathLike,
    round: int | None = None,
    *,
    method: str = "default",
    faults: int | None = None,
    model: Any = None,
    input_shape: Sequence[int] | None = None,
) -> list[Localisation]:
    """Find the faulty clients of one round, or of each. It reads only `ledger/` and `nodes/`.

    Only the method `feddebug` takes the rest: how many to accuse, and a model of your own as `run` takes it.
    """
    _check_options(method, faults)
    if method == "default" and (model or input_shape):
        raise InputError("the default method reads only the weights, so it takes no --model or --input-shape")
    timeline = Timeline.read(RunFolder.existing(run))
    require_single_updates(timeline)
    numbers = range(1, timeline.closed + 1) if round is None else [round]
    history = JudgedHistory()
    return [localize_round(timeline, number, method, faults, model, input_shape, history) for number in numbers]


def localize_round(
    timeline: Timeline,
    number: int,
    method: str = "default",
    faults: int | None = None,
    model: Any = None,
    input_shape: Sequence[int] | None = None,
    history: JudgedHistory | None = None,
) -> Localisation:
    """Localise one round. With the same `history` for each, rounds in rising order are read only once."""
    _check_options(method, faults)
    require_single_updates(timeline)
    one, targets = timeline.round(number), timeline.task.targets
    if one.models and all(model.record.sha256 in timeline.left_out for model in one.models.values()):
        raise timeline.left_out_error()
    note = f"The targets are {targets}, not classes, so updates were judged by their size and not their direction."
    notes = [note] if targets != "classes" else []
    if faults is None and default.has_variates(timeline.task):
        notes.append(default.STALE_VARIATES)
    found = Localisation(number, note=" ".join(notes))
    if faults is None:
        (history or JudgedHistory()).judge(timeline, one, found)
    else:
        _by_feddebug(timeline, one, found, faults, model, input_shape)
    found.accused[:] = in_node_order(found.accused)
    return found


def require_single_updates(timeline: Timeline) -> None:
    """Raise `InputError` if the task hides the updates that both methods compare."""
    if timeline.tasks and timeline.task.secure:
        raise InputError(
            "finding a faulty client needs its own update, which secure aggregation hides. With "
            "`secure_aggregation: {groups: N}`, the debugger's `evaluate` can compare the groups."
        )


def _check_options(method: str, faults: int | None) -> None:
    if method not in METHODS:
        raise InputError(f"there is no method {method!r:.40}. {suggestion(method, METHODS)}")
    if method == "feddebug" and (faults is None or faults < 1):
        raise InputError("feddebug must be told how many clients are faulty: give --faults N, from 1")
    if method == "default" and faults is not None:
        raise InputError("the default method needs no count. Leave out --faults, or add --method feddebug.")


def _load(timeline: Timeline, found: Localisation, record: LocalModel) -> ModelFile | None:
    """Load a client's model. If that fails, note in `found` why: it is unchecked, or accused if it is unusable."""
    client = record.node_id
    try:
        if record.size > timeline.task.max_model_size:
            raise InputError("its model is larger than the task allows")
        return ModelFile(timeline.file(record.sha256, client), timeline.task.model.tensors).checked()
    except InputError as error:
        found.unchecked[client] = str(error)
    except UnusableModel as fault:
        found.accused.append(client)
        found.scores[client], found.reasons[client] = MAX_SCORE, f"its model is unusable: {fault}"
    return None


def _by_default(timeline: Timeline, one: Round, found: Localisation, localiser: default.Localiser) -> None:
    task, origin, loaded = timeline.task, None, list[str]()
    try:
        origin = flatten(timeline.load(one.global_record.record.sha256, task.node_id), task.model.tensors)
    except InputError as error:
        found.unchecked.update(dict.fromkeys(in_node_order(one.models), str(error)))
    verdicts = localiser.judge_round(
        task, one, origin, partial(_load, timeline, found), lambda record, _: loaded.append(record.node_id)
    )
    for client in default.diverged(one.excluded, len(one.models)):
        if client in found.accused:
            found.accused.remove(client)
            del found.scores[client], found.reasons[client]
            found.unchecked[client] = "its training diverged, as that of most of the round did"
    if not verdicts:
        why = f"it takes {LEAST_CLIENTS} models to tell which is odd, and the round has {len(loaded)}"
        found.unchecked.update(dict.fromkeys(loaded, why))
    for client, verdict in verdicts.items():
        found.scores[client], found.reasons[client] = round(verdict.score, 4), verdict.reason
        found.accused.extend([client] if verdict.is_faulty else [])


def _by_feddebug(
    timeline: Timeline,
    one: Round,
    found: Localisation,
    faults: int,
    model: Any,
    input_shape: Sequence[int] | None,
) -> None:
    from . import feddebug
    from .models import build_model, with_shape

    if objective := timeline.task.objective if timeline.task.targets != "classes" else None:
        raise InputError(
            f"feddebug needs a classifier, and this task's objective is {objective.name!r:.80}. Use the default method."
        )
    spec, published = with_shape(timeline.task.model, input_shape), one.local_records(in_node_order(one.models))
    built = build_model(spec, model)
    read = {record.node_id: record.sha256 for record in published if _load(timeline, found, record)}
    found.unchecked.update(found.reasons)  # It cannot run an unusable model, and has no other way to accuse.
    for part in found.accused, found.scores, found.reasons:
        part.clear()
    if len(read) <= faults:
        found.unchecked.update(dict.fromkeys(read, f"to accuse {faults} it needs more models than {len(read)}"))
        return

    def load_whole(client: str) -> Weights:
        return whole_model(timeline, timeline.load(read[client], client))

    loaders = [partial(load_whole, client) for client in read]
    rng = generator(timeline.task.cohort_rule.seed, one.number, "localize", "feddebug")
    found.scores.update(zip(read, feddebug.shares_of_inputs(built, spec, loaders, faults, rng), strict=True))
    found.accused.extend(sorted(read, key=found.scores.__getitem__)[-faults:])
    for client, share in found.scores.items():
        found.reasons[client] = f"accused on {round(share * feddebug.INPUTS)} of {feddebug.INPUTS} inputs"
