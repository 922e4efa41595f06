"""Works out what each update added to a margin, from the last round back to the first."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.defenses.base import Vector

from .margins import Margins
from .steps import History


@dataclass
class Shares:
    """The shares of several margins. Each vector has one value for each margin."""

    #: Under the first model, and after each round.
    margins: list[Vector] = field(default_factory=list)
    by_node: dict[str, dict[int, Vector]] = field(default_factory=dict)

    def add(self, node: str, round_id: int, share: Vector) -> None:
        rounds = self.by_node.setdefault(node, {})
        rounds[round_id] = rounds.get(round_id, 0) + share


def find_shares(history: History, rounds: int, margins: Margins, probes: Sequence[Samples]) -> Shares:
    """Divide the change of each probe's mean margin among the updates.

    It goes backwards, since an update also moves later models, through momentum or an aggregator that remembers.
    """
    shares, end = Shares(), history.state(history.model(rounds))
    shares.margins.append(np.array([margins.mean(end, probe) for probe in probes]))
    # The gradients of the final margins with respect to the optimiser's running sum, and to the aggregate.
    of_sum = of_later_aggregates = np.zeros(())
    for round_id in range(rounds, 0, -1):
        start = history.state(history.model(round_id - 1))
        shares.margins.append(np.array([margins.mean(start, probe) for probe in probes]))
        if step := history.steps.get(round_id):
            changes = zip(probes, shares.margins[-2] - shares.margins[-1], strict=True)
            slopes = np.array([margins.slope(start, end, probe, change) for probe, change in changes])
            trained, buffers = np.split(slopes, [history.trained_size], axis=1)
            of_sum = step.gains * trained + (history.decay or 0) * of_sum
            of_aggregate = of_sum + of_later_aggregates
            of_later_aggregates = step.carried * of_aggregate
            for node, part in history.parts(round_id):
                shares.add(node, round_id, of_aggregate @ part)
            for node, part in history.buffer_parts(round_id):
                shares.add(node, round_id, buffers @ part)
        end = start
    shares.margins.reverse()
    return shares
