"""A round as colluders know it: the ledger's records, their own samples, and the updates that they were shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.strategy import Rules
from fedwitness.fl_nodes.weights import Weights, first_non_finite, flatten, unflatten_update, with_update

from .checks import as_update
from .model_access import TaskModel


@dataclass(frozen=True)
class KnownTask:
    """What colluders know before any round: all that a member reads on the ledger, and their own samples."""

    task: records.Task
    model: TaskModel
    #: The plug-ins that the task declares, as they were built and without the server's secret.
    rules: Rules
    members: tuple[str, ...]
    #: Each member's place in the order of admission.
    places: Mapping[str, int]
    #: Returns the sample count that each client joined with.
    joined: Callable[[], Mapping[str, int]]
    #: Returns the training samples of a compromised client.
    samples_of: Callable[[str], Samples]


@dataclass(frozen=True)
class KnownRound:
    """One round. `seen` has the updates of the `colluders`, and of the others too if the attack is shown them."""

    known: KnownTask
    global_record: records.GlobalModel
    base: Weights
    colluders: Sequence[str]
    seen: Mapping[str, Weights]
    #: The figures that each client of `seen` is about to sign.
    figures: Mapping[str, Mapping[str, Any]]
    #: The rest of the cohort, whose updates are estimated.
    unseen: Sequence[str]
    rng: Callable[[str], np.random.Generator]

    @property
    def tensors(self) -> Sequence[records.Tensor]:
        return self.known.task.model.tensors

    def samples(self) -> dict[str, Samples]:
        """Return a copy of each colluder's training samples."""
        return {node_id: self.known.samples_of(node_id) for node_id in self.colluders}

    def models(self, updates: Mapping[str, Weights]) -> dict[str, Weights]:
        """Return the cohort's finite models in node order, if the colluders send these updates."""
        if strangers := set(updates).difference(self.colluders):
            raise ValueError(f"{min(map(str, strangers))!r:.60} is none of this round's colluders")
        models = self._models | {node_id: self._model(update) for node_id, update in updates.items()}
        return {node_id: model for node_id in records.in_node_order(models) if (model := models[node_id])}

    def record(self, node_id: str) -> records.LocalModel:
        """Return a client's record, without its file's digest. An unseen client has the first colluder's figures."""
        fields = dict(self.figures.get(node_id) or self.figures[self.colluders[0]])
        # The clients of a Flower app join with no count.
        fields["num_samples"] = self.known.joined().get(node_id) or fields["num_samples"]
        opened = self.global_record
        place = {"task_id": opened.task_id, "round_id": opened.round_id, "node_id": node_id, "role": "local"}
        no_file: dict[str, Any] = {"weights_file": "", "sha256": "", "size": opened.size, "base_sha256": opened.sha256}
        fields.update(place | no_file)
        return records.LocalModel.model_construct(**fields)

    @cached_property
    def _models(self) -> dict[str, Weights | None]:
        return {node_id: self._model(update) for node_id, update in {**self.seen, **self._estimates()}.items()}

    def _model(self, update: Weights) -> Weights | None:
        """Return the model as the server would read it, or None if the server would exclude it as not finite."""
        model = with_update(self.base, as_update(self.base, update), self.base, self.tensors)
        if {name: values.shape for name, values in model.items()} != {t.name: tuple(t.shape) for t in self.tensors}:
            raise ValueError("an update must have an array for each trained tensor, by name and in its shape")
        return None if first_non_finite(model) else model

    def _estimates(self) -> dict[str, Weights]:
        """Draw each unseen update from a normal distribution with the mean and the deviation of the colluders' own."""
        if not self.unseen:
            return {}
        own, rng = np.array([flatten(self.seen[c], self.tensors) for c in self.colluders]), self.rng("estimates")
        with np.errstate(all="ignore"):
            mean, spread = own.mean(axis=0), own.std(axis=0, ddof=min(1, len(own) - 1))
            drawn = ((node_id, mean + spread * rng.standard_normal(len(mean))) for node_id in self.unseen)
            return {node_id: unflatten_update(vector, self.tensors) for node_id, vector in drawn}


def pooled(samples: Mapping[str, Samples]) -> Samples:
    """Return the colluders' samples as one set."""
    return Samples(*map(np.concatenate, zip(*samples.values(), strict=True)))
