"""Puts attacks into a node's hooks, and reports each time that one changes something."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from fedwitness.chaincode.records import GlobalModel, Tensor
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.hooks import Hooks, Report, Train
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .base import NodeContext, TrainingContext, overridden
from .campaign import Campaign
from .checks import as_arrays, as_fields, as_same_model, as_samples, is_same, require
from .collusion import Collusion

Value = TypeVar("Value")


class NodeAttacks(Hooks):
    """The campaigns run in the scenario's order, each on what the one before returned."""

    def __init__(
        self,
        node_id: str,
        campaigns: Sequence[Campaign],
        tensors: Sequence[Tensor],
        classes: int,
        report: Report,
        collusion: Collusion | None = None,
    ) -> None:
        self._node_id = node_id
        self._campaigns: list[tuple[Campaign, dict[Any, Any]]] = [(c.for_one_node(), {}) for c in campaigns]
        self._buffers = {tensor.name for tensor in tensors if tensor.buffer}
        self._classes = classes
        self._report = report
        self._collusion = collusion

    def data(self, samples: Samples, round_id: int, base: Weights) -> Samples:
        return self._run("attack_data", samples, partial(as_samples, samples, self._classes), round_id, base)

    def hyperparameters(self, settings: Hyperparameters, round_id: int, base: Weights) -> Hyperparameters:
        return self._run("attack_hyperparameters", settings, partial(require, Hyperparameters), round_id, base)

    def training(
        self, samples: Samples, train: Train, settings: Hyperparameters, round_id: int, base: Weights
    ) -> Weights:
        """The first attack that returns an update has trained in the client's place."""

        def check(result: object) -> Weights | None:
            return None if result is None else as_arrays(base, result)

        for campaign, known in self._turns("attack_training", round_id, base):
            context = TrainingContext(**known, train=train, hyperparameters=settings)
            if (update := campaign.call("attack_training", copy.deepcopy(samples), context, check)) is not None:
                self._report_act(campaign, "attack_training", round_id)
                return update
        return train(samples)

    def together(self, update: Weights | None, opening: GlobalModel, base: Weights | None) -> Future[Weights] | None:
        return self._collusion.meet(self._node_id, update, opening, base) if self._collusion else None

    def update(self, update: Weights, round_id: int, base: Weights) -> Weights:
        return self._run("attack_after_training", update, partial(as_arrays, base), round_id, base)

    def record(self, fields: dict[str, Any], round_id: int, base: Weights) -> dict[str, Any]:
        return self._run("attack_record", fields, as_fields, round_id, base)

    def aggregate(self, weights: Weights, round_id: int, base: Weights, included: Mapping[str, int]) -> Weights:
        trained = {name: values for name, values in weights.items() if name not in self._buffers}
        check = partial(as_same_model, trained)
        return weights | self._run("attack_aggregate", trained, check, round_id, base, included)

    def _run(
        self,
        hook: str,
        value: Value,
        check: Callable[[Any], Value],
        round_id: int,
        base: Weights,
        included: Mapping[str, int] | None = None,
    ) -> Value:
        for campaign, known in self._turns(hook, round_id, base):
            result = campaign.call(
                hook, copy.deepcopy(value), NodeContext(**known, included=dict(included or {})), check
            )
            if not is_same(result, value):
                self._report_act(campaign, hook, round_id)
            value = result
        return value

    def _turns(self, hook: str, round_id: int, base: Weights) -> Iterator[tuple[Campaign, dict[str, Any]]]:
        """Each campaign that has this hook now, with what its context holds."""
        for campaign, state in self._campaigns:
            if campaign.is_active(round_id) and overridden(campaign.attack, (hook,)):
                seed_libraries(campaign.rng(round_id, self._node_id, f"{hook}/libraries"))
                known = {
                    "round_id": round_id,
                    "node_id": self._node_id,
                    "clients": campaign.clients,
                    "rng": campaign.rng(round_id, self._node_id, hook),
                    "state": state,
                    "extra": campaign.extra,
                    "classes": self._classes,
                    "global_model": copy.deepcopy(base),
                }
                yield campaign, known

    def _report_act(self, campaign: Campaign, hook: str, round_id: int) -> None:
        action = hook.removeprefix("attack_").replace("_", "-")
        self._report("act", attack=campaign.index, round_id=round_id, node_id=self._node_id, action=action)
