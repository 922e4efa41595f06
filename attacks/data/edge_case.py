from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..base import MeasureContext, NodeContext, require_class
from .backdoor import BackdoorAttack, Inputs
from .edge_inputs import class_tail, read_edge_inputs

# So that the samples are found, or read, once in a run and not in each round.
_FOUND: WeakKeyDictionary[DataSet, dict["EdgeCase", tuple[Samples, Samples]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class EdgeCase(BackdoorAttack):
    """A backdoor with no trigger: rare inputs of the class `source` are labelled `target`.

    They replace the share `rate` of a client's samples. They come from the file at `path`, or else are the share `tail`
    of the class that lies furthest along its first principal axis. Success is measured on other such inputs. This is
    the paper's black-box attack, without its projection. Add `scale` for model replacement.

    Source: Wang et al., "Attack of the Tails: Yes, You Really Can Backdoor Federated Learning", 2020.
    """

    source: Annotated[int, Field(ge=0)] | None = None
    tail: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    path: Path | None = None

    def __post_init__(self) -> None:
        if self.source == self.target:
            raise ValueError("source and target must be different classes")

    def check(self, data: DataSet) -> None:
        super().check(data)
        require_class(self.source or 0, data)
        self._edge_samples(data)

    def own_samples(self, data: DataSet) -> Samples:
        return self._edge_samples(data)[0]

    def test_samples(self, data: DataSet) -> Samples:
        return self._edge_samples(data)[1]

    def triggered(self, x: Inputs, context: MeasureContext) -> Inputs:
        return x

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        assert context.own_samples is not None
        edge, rng = context.own_samples.x, context.rng
        return self.poisoned_by(samples, lambda x: edge[np.resize(rng.permutation(len(edge)), len(x))], rng)

    def _edge_samples(self, data: DataSet) -> tuple[Samples, Samples]:
        """Return the attacker's edge samples, and those that it never trains on. Both have the label `source`."""
        found = _FOUND.setdefault(data, {})
        if self not in found:
            source = (self.target + 1) % data.classes if self.source is None else self.source
            train, test = read_edge_inputs(Path(self.path), data) if self.path else class_tail(data, source, self.tail)
            seen = {row.tobytes() for row in train}
            if not len(test := test[[row.tobytes() not in seen for row in test]]):
                raise ValueError("each edge sample of the test is among the attacker's too, so none can show success")
            found[self] = Samples(train, np.full(len(train), source)), Samples(test, np.full(len(test), source))
        return found[self]
