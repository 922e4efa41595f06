"""Works out what each update added to the mistakes' margin, from the last round back to the first."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from fedwitness.fl_nodes.data.samples import Samples

from .margins import Margins
from .steps import History


@dataclass(frozen=True)
class Shares:
    #: The margin under the first model, and after each round.
    margins: list[float]
    #: Each node's share in each round that used its update.
    by_node: dict[str, dict[int, float]]


def find_shares(history: History, margins: Margins, mistakes: Samples) -> Shares:
    """Divide the change of the mistakes' mean margin among the updates. Their `y` are the wrong classes.

    It goes backwards, since an update also moves later models, through momentum or a rule that remembers.
    """
    by_node = defaultdict[str, dict[int, float]](lambda: defaultdict(float))
    end = history.state(history.model(history.rounds))
    backwards = [margins.mean(end, mistakes)]
    # The gradients of the last margin with respect to the optimiser's running sum, and to the round's aggregate.
    of_sum = through_later_aggregates = np.zeros(())
    for round_id in range(history.rounds, 0, -1):
        start = history.state(history.model(round_id - 1))
        backwards.append(margins.mean(start, mistakes))
        if step := history.steps.get(round_id):
            slope = margins.slope(start, end, mistakes, backwards[-2] - backwards[-1])
            of_trained, of_buffers = np.split(slope, [history.trained_size])
            of_sum = step.gains() * of_trained + (history.decay or 0) * of_sum
            of_aggregate = of_sum + through_later_aggregates
            through_later_aggregates = step.carried * of_aggregate
            for node, trained, buffers in history.parts(round_id):
                by_node[node][round_id] += float(of_aggregate @ trained + of_buffers @ buffers)
            for update, factor in step.corrected.earlier if step.corrected else ():
                by_node[update.node][update.round_id] += factor * float(of_aggregate @ update.load())
        end = start
    return Shares(backwards[::-1], {node: dict(sorted(rounds.items())) for node, rounds in by_node.items()})
