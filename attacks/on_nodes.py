"""Puts attacks into a node's hooks, and reports each time that one changes something."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar, cast

from fedwitness.chaincode.records import Exclusion, GlobalModel, Tensor, in_node_order
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.nodes.hooks import Hooks, Report, Train
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .base import Context, NodeContext, TrainingContext, overridden
from .campaign import Campaign
from .checks import (
    as_arrays,
    as_cohort,
    as_count,
    as_exclusions,
    as_factors,
    as_fields,
    as_same_model,
    as_samples,
    as_served,
    is_same,
    require,
)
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
        self._tensors = tuple(tensors)
        self._buffers = {tensor.name for tensor in tensors if tensor.buffer}
        self._classes = classes
        self._report = report
        self._collusion = collusion

    @property
    def remembered(self) -> list[dict[Any, Any]]:
        return [part for campaign, state in self._campaigns for part in campaign.remembered(state)]

    def join(self, num_samples: int) -> int:
        for campaign, state in self._campaigns:
            if overridden(campaign.attack, ("attack_join",)):
                context = campaign.context(0, self._node_id, "attack_join", state, self._report)
                before, num_samples = num_samples, campaign.call("attack_join", num_samples, context, as_count)
                if num_samples != before:
                    self._report_act(campaign, "attack_join", context)
        return num_samples

    def data(self, samples: Samples, round_id: int, base: Weights) -> Samples:
        return self._run("attack_data", samples, partial(as_samples, samples, self._classes), round_id, base)

    def hyperparameters(self, settings: Hyperparameters, round_id: int, base: Weights) -> Hyperparameters:
        return self._run("attack_hyperparameters", settings, partial(require, Hyperparameters), round_id, base)

    def training(
        self, samples: Samples, train: Train, settings: Hyperparameters, round_id: int, base: Weights
    ) -> Weights:
        """The first attack that returns an update has trained in the client's place."""
        for campaign, known in self._turns("attack_training", round_id, base):
            context = TrainingContext(**known, train=train, hyperparameters=settings)
            if (
                update := campaign.call("attack_training", copy.deepcopy(samples), context, partial(as_served, base))
            ) is not None:
                self._report_act(campaign, "attack_training", context)
                return update
        return train(samples)

    def together(self, update: Weights | None, opening: GlobalModel, base: Weights | None) -> Future[Weights] | None:
        return self._collusion.meet(self._node_id, update, opening, base) if self._collusion else None

    def update(self, update: Weights, round_id: int, base: Weights) -> Weights:
        return self._run("attack_after_training", update, partial(as_arrays, base), round_id, base)

    def record(self, fields: dict[str, Any], round_id: int, base: Weights) -> dict[str, Any]:
        return self._run("attack_record", fields, as_fields, round_id, base)

    def serve_local(self, weights: Weights, round_id: int, base: Weights) -> Weights | None:
        return self._run("attack_serve_local", weights, partial(as_served, base), round_id, base)

    def exclusions(self, round_id: int, base: Weights, usable: Mapping[str, int]) -> dict[str, Exclusion]:
        return self._run("attack_exclusions", {}, partial(as_exclusions, usable), round_id, base, included=usable)

    def emphasis(self, round_id: int, base: Weights, usable: Mapping[str, int]) -> dict[str, float]:
        even = dict.fromkeys(usable, 1.0)
        return self._run("attack_weights", even, partial(as_factors, usable), round_id, base, included=usable)

    def aggregate(self, weights: Weights, round_id: int, base: Weights, included: Mapping[str, int]) -> Weights:
        trained = {name: values for name, values in weights.items() if name not in self._buffers}
        check = partial(as_same_model, trained)
        return weights | self._run("attack_aggregate", trained, check, round_id, base, included=included)

    def cohort(self, drawn: list[str], round_id: int, base: Weights, members: Collection[str]) -> list[str]:
        return drawn and self._run("attack_cohort", drawn, partial(as_cohort, members), round_id, base, members=members)

    def serve_global(self, weights: Weights, round_id: int, reader: str) -> Weights | None:
        return self._run("attack_serve_global", weights, partial(as_served, weights), round_id, weights, victim=reader)

    def _run(
        self,
        hook: str,
        value: Any,
        check: Callable[[Any], Value],
        round_id: int,
        base: Weights,
        *,
        included: Mapping[str, int] | None = None,
        members: Collection[str] = (),
        victim: str | None = None,
    ) -> Value:
        """Gives `value` itself if no attack changed it."""
        for campaign, known in self._turns(hook, round_id, base, victim):
            context = NodeContext(**known, included=dict(included or {}), members=tuple(in_node_order(members)))
            if not is_same(result := campaign.call(hook, copy.deepcopy(value), context, check), value):
                self._report_act(campaign, hook, context)
                value = result
            if value is None:
                break
        return cast(Value, value)

    def _turns(
        self, hook: str, round_id: int, base: Weights, victim: str | None = None
    ) -> Iterator[tuple[Campaign, dict[str, Any]]]:
        """Each campaign that has this hook now, with what its context holds."""
        for campaign, state in self._campaigns:
            is_aimed = victim is None or victim in campaign.targets
            if is_aimed and campaign.is_active(round_id) and overridden(campaign.attack, (hook,)):
                node_id = victim or self._node_id
                seed_libraries(campaign.rng(round_id, node_id, f"{hook}/libraries"))
                known = vars(campaign.context(round_id, node_id, hook, state, self._report))
                of_task = {"classes": self._classes, "tensors": self._tensors}
                yield campaign, known | of_task | {"global_model": copy.deepcopy(base)}

    def _report_act(self, campaign: Campaign, hook: str, context: Context) -> None:
        campaign.report_act(
            self._report, context.round_id, context.node_id, hook.removeprefix("attack_").replace("_", "-")
        )
