"""Traces a final model's mistakes to the updates that taught them."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedwitness.chaincode.records import in_node_order
from fedwitness.fl_nodes.data.samples import Samples

from ...auditing.supplied import Supplied
from ...errors import InputError
from ...runs.results import first_few
from ...runs.secure_rounds import group_members
from ...runs.timeline import Timeline
from .margins import Margins, Network
from .result import Contributor, Trace
from .scores import BOUND, FEWEST, scores
from .shares import find_shares
from .steps import History


def trace_mistakes(
    timeline: Timeline,
    network: Network,
    inputs: Samples,
    references: Samples | None = None,
    supplied: Supplied | None = None,
) -> Trace:
    """Find who taught the run's last model its mistakes on `inputs`, whose `y` are the right classes.

    `references` are ordinary inputs of any classes, with their right ones. Both are scaled as the model takes them.
    Raises `InputError` if the model gets no input wrong, or the run cannot be traced.
    """
    require_traceable(timeline)
    with TemporaryDirectory(prefix="fedwitness-trace-") as scratch:
        history = History(timeline, supplied or Supplied.read((), None), Path(scratch))
        final = history.model(timeline.closed)
        margins = Margins(network, history.tensors, final)
        predicted = margins.logits(history.state(final), inputs.x).argmax(axis=1)
        if not len(rows := np.flatnonzero(predicted != inputs.y)):
            raise InputError("the model gets every one of these inputs right, so there is no mistake to trace")
        probes = [Samples(inputs.x[rows], predicted[rows])]
        if references is not None and len(like := np.flatnonzero(np.isin(references.y, predicted[rows]))):
            probes.append(references[like[:50]])
        shares = find_shares(history, timeline.closed, margins, probes)
    nodes, groups = in_node_order(shares.by_node), group_members(timeline)
    means = np.array([np.mean(list(shares.by_node[node].values()), axis=0) for node in nodes])
    found = scores(means).tolist() if len(nodes) >= FEWEST else [None] * len(nodes)
    contributors = (
        Contributor(
            node_id=node,
            clients=tuple(groups.get(node, [node])),
            by_round={number: float(share[0]) for number, share in sorted(shares.by_node[node].items())},
            score=score,
            is_accused=score is not None and score > BOUND,
        )
        for node, score in zip(nodes, found, strict=True)
    )
    return Trace(
        contributors=tuple(contributors),
        margins=tuple(float(margin[0]) for margin in shares.margins),
        bound=BOUND,
        rows=tuple(rows.tolist()),
        predicted=tuple(predicted[rows].tolist()),
        references=sum(map(len, probes[1:])),
        is_by_group=bool(groups),
        notes=tuple(_notes(history, len(nodes))),
    )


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
            "from another. With secure_aggregation: {groups: 3} or more, trace compares the groups."
        )


def _notes(history: History, contributors: int) -> Iterator[str]:
    if contributors < FEWEST:
        yield f"With fewer than {FEWEST} to compare, nobody can stand out."
    if history.departures:
        yield (
            f"The server signed another model than the rules give in round {first_few(list(map(str, history.departures)), 5)}. "
            "That difference is in nobody's share. Audit the run."
        )
