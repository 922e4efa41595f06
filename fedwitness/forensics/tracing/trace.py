"""Traces a final model's mistakes to the updates that taught them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import in_node_order
from fedwitness.fl_nodes.data.samples import Samples

from ...auditing.supplied import Supplied
from ...errors import InputError
from ...runs.results import first_few
from ...runs.secure_rounds import group_members
from ...runs.timeline import Timeline
from .effects import find_effects
from .margins import Margins, Network
from .references import FEWEST, are_images, balanced, distorted_copies
from .result import Contributor, Sign, Trace
from .scores import Evidence, bound_for, scores
from .shares import find_shares
from .similarity import kernels
from .steps import History

# The scores rest on at most so many of the mistakes, evenly spread.
_MOST_SCORED = 50
# What is in nobody's share gets a note once it passes this part of the margin's change, and so many logits.
_NOTABLE_SHARE, _NOTABLE_LOGITS = 0.15, 0.25
_SIGNS: dict[Sign, str] = {
    "singles-out": "raise the wrong class on these inputs far more than on others like them, as a backdoor does",
    "flips-labels": "raise the wrong class on ordinary inputs of the right class too, as flipped labels do",
    "contradicts-labels": "work against the right answers in general, as wrong labels do, whatever their share here",
}


def trace_mistakes(
    timeline: Timeline,
    network: Network,
    inputs: Samples,
    references: Samples | None = None,
    supplied: Supplied | None = None,
    cover_all_sites: bool = True,
) -> Trace:
    """Find who taught the run's last model its mistakes on `inputs`, whose `y` are the right classes.

    `references` are ordinary inputs of any classes, with their right ones. Both are scaled as the model takes them.
    Unless they `cover_all_sites`, they accuse nobody of a backdoor, since a site's own pattern looks like a trigger.
    Raises `InputError` if the model gets no input wrong, or the run cannot be traced.
    """
    require_traceable(timeline)
    with TemporaryDirectory(prefix="fedwitness-trace-") as scratch:
        history = History(timeline, supplied or Supplied.read((), None), Path(scratch))
        final = history.model(history.rounds)
        margins = Margins(network, history.tensors, final)
        predicted = margins.logits(history.state(final), inputs.x).argmax(axis=1)
        if not len(rows := np.flatnonzero(predicted != inputs.y)):
            raise InputError("the model gets every one of these inputs right, so there is no mistake to trace")
        shares = find_shares(history, margins, Samples(inputs.x[rows], predicted[rows]))
        nodes, scored = in_node_order(shares.by_node), rows[:: math.ceil(len(rows) / _MOST_SCORED)]
        mistakes, wrong, notes = inputs[scored], predicted[scored], list[str]()
        real = made_up = None
        is_narrow = not cover_all_sites and len(references or ()) >= FEWEST
        if len(nodes) < 2:
            notes.append("The rules used the updates of no two clients or groups, so nobody can stand out.")
        elif history.passes_influence_on:
            notes.append(
                "The algorithm sends the clients more than the model, which may carry an attacker's doing into honest "
                "updates. So nobody is scored, unless it defines own_update and the updates are not secret."
            )
        else:
            real, made_up = _references(references, inputs[predicted == inputs.y], mistakes, notes)
            if is_narrow and are_images(mistakes.x):
                made_up = distorted_copies(mistakes)
        evidence = [
            _evidence(history, margins, nodes, mistakes, wrong, some, is_real=some is real)
            for some in (real, made_up)
            if some
        ]
    has_pushed = np.array([math.fsum(shares.by_node[node].values()) > 0 for node in nodes])
    bound, groups, contributors = bound_for(len(nodes)), group_members(timeline), []
    by_references = [scores(some, has_pushed) for some in evidence]
    if real and is_narrow and (standing_out := list(compress(nodes, by_references[0].pop("singles-out") > bound))):
        notes.append(_note_on_narrow_references(standing_out, are_images(inputs.x)))
    signs = [found for some in by_references for found in some.items()]
    for place, node in enumerate(nodes):
        score, sign = max((float(values[place]), sign) for sign, values in signs) if signs else (None, None)
        clients, is_accused = tuple(groups.get(node, [node])), score is not None and score > bound
        contributors.append(Contributor(node, clients, shares.by_node[node], score, sign, is_accused))
    trace = Trace(
        contributors=tuple(contributors),
        margins=tuple(shares.margins),
        bound=bound,
        rows=tuple(rows.tolist()),
        predicted=tuple(predicted[rows].tolist()),
        references=len(real or ()),
        is_by_group=bool(groups),
        notes=(),
    )
    return replace(trace, notes=(*_notes_on_signs(trace), *notes, *_notes_on_shares(trace, history)))


def require_traceable(timeline: Timeline) -> None:
    """Raise `InputError` if the ledger alone shows that the run cannot be traced."""
    task = timeline.task
    if task.targets != "classes":
        raise InputError(f"trace follows a wrong class, and this task's targets are {task.targets}")
    if not timeline.closed:
        raise InputError(f"no round of {timeline.folder.path} has closed, so there is nothing to trace")
    if task.secure and task.secure.groups == 1:
        raise InputError(
            "under secure aggregation with one group, only the sum of all updates is known, so no share can be told "
            "from another. With secure_aggregation: {groups: 3}, say, trace compares the groups."
        )
    if task.keep_models != "all":
        try:
            first = timeline.rounds[0].global_record.record
            timeline.file(first.sha256, first.node_id)
        except InputError:
            raise InputError(
                f"trace needs the models of every round, and this run kept only those of the last {task.keep_models}. "
                "Run it with keep_models: all"
            ) from None


def _references(
    given: Samples | None, right: Samples, mistakes: Samples, notes: list[str]
) -> tuple[Samples | None, Samples | None]:
    """Return real references and made-up ones. `right` are the inputs that the model gets right."""
    if given and len(given) >= FEWEST:
        return balanced(given), None
    real = balanced(right) if len(right) >= FEWEST else None
    # Also beside `real`, since those may carry the same trigger as the mistakes.
    made_up = distorted_copies(mistakes) if are_images(mistakes.x) else None
    stand_ins = ["the inputs that the model gets right"] * bool(real) + ["distorted copies of them"] * bool(made_up)
    lack = f"{len(given)} references are too few" if given else "There are no references"
    if stand_ins:
        effect = f"the mistakes were compared with {' and '.join(reversed(stand_ins))}, which finds fewer attackers"
    else:
        effect = "nobody is scored: an honest client with much of the wrong class has a large share too"
    notes.append(f"{lack}, so {effect}. Give at least {FEWEST} ordinary labelled inputs with --reference.")
    return real, made_up


def _evidence(
    history: History,
    margins: Margins,
    nodes: Sequence[str],
    mistakes: Samples,
    wrong: NDArray[Any],
    references: Samples,
    is_real: bool,
) -> Evidence:
    classes, columns, counts = np.unique(wrong, return_inverse=True, return_counts=True)
    effects = find_effects(history, margins, nodes, mistakes.x, references, classes)
    final, x = history.state(history.model(history.rounds)), np.concatenate([mistakes.x, references.x])
    likeness = kernels(margins, final, x, classes[counts.argmax()])
    return Evidence(effects, mistakes.y, wrong, columns, references.y if is_real else None, likeness)


def _note_on_narrow_references(standing_out: list[str], can_be_lifted: bool) -> str:
    return (
        f"The updates of {first_few(standing_out)} {_SIGNS['singles-out']}. That alone accuses nobody here: the "
        "references may lack a site's kind of data, and an honest site then looks the same."
    ) + " Give images from every site with --reference." * can_be_lifted


def _notes_on_signs(trace: Trace) -> Iterator[str]:
    for sign, words in _SIGNS.items():
        if accused := [one.node_id for one in trace.contributors if one.is_accused and one.sign == sign]:
            yield f"The updates of {first_few(accused)} {words}."


def _notes_on_shares(trace: Trace, history: History) -> Iterator[str]:
    if history.departures:
        rounds = first_few(list(map(str, history.departures)))
        yield (
            f"In round {rounds}, the server signed another model than the rules give. "
            "That difference is in nobody's share. Audit the run."
        )
    elif abs(trace.unaccounted) > max(_NOTABLE_SHARE * abs(trace.change), _NOTABLE_LOGITS):
        yield (
            f"{trace.unaccounted:+.2f} of the margin's change is in nobody's share. Noise that a rule adds is not, "
            "and nor is what the server's own data or an own rule adds."
        )
    elif abs(trace.unaccounted) > _NOTABLE_SHARE * abs(trace.change):
        yield (
            f"The margin changed so little that the accounted part says little: {trace.unaccounted:+.2f} is in "
            "nobody's share."
        )
    if trace.margins[0] > max(trace.change, 0):
        yield "The first global model made this mistake already, so most of it comes from the starting weights."
