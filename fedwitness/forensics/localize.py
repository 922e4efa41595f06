"""`fedwitness.localize`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from fedwitness.chaincode.records import LocalModel, in_node_order
from fedwitness.fl_nodes.defenses import faults as default
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.randomness import generator
from fedwitness.fl_nodes.weights import UnusableModel, flatten, load_weights

from ..auditing.exclusions import diverged
from ..errors import InputError, suggestion
from ..runs.folder import PathLike, RunFolder
from ..runs.timeline import Timeline
from ..settings.groups import PlugIn

METHODS = ("default", "feddebug")


@dataclass(frozen=True)
class Localisation:
    """`unchecked` says why a client that published has no score. Such a client is not cleared."""

    round_id: int
    accused: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)


def localize(
    run: PathLike,
    round: int | None = None,
    *,
    method: str = "default",
    faults: int | None = None,
    model: str | None = None,
    input_shape: Sequence[int] | None = None,
) -> list[Localisation]:
    """The faulty clients of one round, or of each. It reads only `ledger/` and `nodes/`.

    Only the method `feddebug` takes the rest: how many to accuse, and a model of your own as `file.py:function`.
    """
    _check_options(method, faults)
    if method == "default" and (model or input_shape):
        raise InputError("the default method reads only the weights, so it takes no --model or --input-shape")
    timeline = Timeline.read(RunFolder.existing(run))
    numbers = range(1, timeline.closed + 1) if round is None else [round]
    localiser = None if round else default.Localiser()
    return [localize_round(timeline, number, method, faults, model, input_shape, localiser) for number in numbers]


def localize_round(
    timeline: Timeline,
    number: int,
    method: str = "default",
    faults: int | None = None,
    model: str | PlugIn | None = None,
    input_shape: Sequence[int] | None = None,
    localiser: default.Localiser | None = None,
) -> Localisation:
    """`localiser` has seen the rounds before. Without it, they are read as far as they are needed."""
    _check_options(method, faults)
    one, found = timeline.round(number), Localisation(number)
    if faults is None:
        _by_default(timeline, one, found, localiser or _localiser_before(timeline, number))
    else:
        _by_feddebug(timeline, one, found, faults, model, input_shape)
    found.accused[:] = in_node_order(found.accused)
    return found


def _check_options(method: str, faults: int | None) -> None:
    if method not in METHODS:
        raise InputError(f"there is no method {method!r:.40}. {suggestion(method, METHODS)}")
    if method == "feddebug" and (faults is None or faults < 1):
        raise InputError("feddebug must be told how many clients are faulty: give --faults N, from 1")
    if method == "default" and faults is not None:
        raise InputError("the default method needs no count. Leave out --faults, or add --method feddebug.")


def _read(timeline: Timeline, one: Round, found: Localisation, digest: Any) -> dict[str, tuple[LocalModel, Any]]:
    """What `digest` makes of each usable model."""
    read = {}
    for client in in_node_order(one.models):
        record = one.models[client].record
        try:
            if record.size > timeline.task.max_model_size:
                raise InputError("its model is larger than the task allows")
            read[client] = (
                record,
                digest(load_weights(timeline.file(record.sha256, client), timeline.task.model.tensors)),
            )
        except InputError as error:
            found.unchecked[client] = str(error)
        except UnusableModel as fault:
            found.accused.append(client)
            found.scores[client], found.reasons[client] = default.MAX_SCORE, f"its model is unusable: {fault}"
    return read


def _localiser_before(timeline: Timeline, number: int) -> default.Localiser:
    localiser = default.Localiser()
    for earlier in takewhile(lambda _: localiser.first is None, timeline.rounds[: number - 1]):
        _by_default(timeline, earlier, Localisation(earlier.number), localiser)
    return localiser


def _by_default(timeline: Timeline, one: Round, found: Localisation, localiser: default.Localiser) -> None:
    tensors, read = timeline.task.model.tensors, {}
    try:
        origin = flatten(timeline.load(one.global_record.record.sha256, timeline.task.node_id), tensors)
    except InputError as error:
        found.unchecked.update(dict.fromkeys(in_node_order(one.models), str(error)))
    else:
        judge = default.Judge(tensors, origin)
        read = _read(
            timeline, one, found, lambda model: judge.trace_with_buffers(flatten(model, tensors) - origin, model)
        )
    for client in diverged(one.excluded, len(one.models)):
        if client in found.accused:
            found.accused.remove(client)
            del found.scores[client], found.reasons[client]
            found.unchecked[client] = "its training diverged, as that of most of the round did"
    if len(read) < default.LEAST_CLIENTS:
        localiser.miss([default.Claim.of(model.record) for model in one.models.values()])
        why = f"it takes {default.LEAST_CLIENTS} models to tell which is odd, and the round has {len(read)}"
        found.unchecked.update(dict.fromkeys(read, why))
        return
    claims = [default.Claim.of(record) for record, _ in read.values()]
    for client, verdict in zip(read, localiser.see(judge, [trace for _, trace in read.values()], claims), strict=True):
        found.scores[client], found.reasons[client] = round(verdict.score, 4), verdict.reason
        found.accused.extend([client] if verdict.is_faulty else [])


def _by_feddebug(
    timeline: Timeline,
    one: Round,
    found: Localisation,
    faults: int,
    model: str | PlugIn | None,
    input_shape: Sequence[int] | None,
) -> None:
    from . import feddebug
    from .models import build_model, with_shape

    spec = with_shape(timeline.task.model, input_shape)
    built, read = build_model(spec, model), _read(timeline, one, found, lambda weights: None)
    found.unchecked.update(found.reasons)  # It cannot run an unusable model, and has no other way to accuse.
    for part in found.accused, found.scores, found.reasons:
        part.clear()
    if len(read) <= faults:
        found.unchecked.update(dict.fromkeys(read, f"to accuse {faults} it needs more models than {len(read)}"))
        return
    loaders = [partial(timeline.load, record.sha256, client) for client, (record, _) in read.items()]
    rng = generator(timeline.task.cohort_rule.seed, one.number, "localize", "feddebug")
    found.scores.update(zip(read, feddebug.shares_of_inputs(built, spec, loaders, faults, rng), strict=True))
    found.accused.extend(sorted(read, key=found.scores.__getitem__)[-faults:])
    for client, share in found.scores.items():
        found.reasons[client] = f"accused on {round(share * feddebug.INPUTS)} of {feddebug.INPUTS} inputs"
