"""Calls the hooks of the attacks on one node, and reports each time that one changes something."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.parts import Parts
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .base import Context, NodeContext, overridden
from .campaign import Campaign
from .checks import as_count, is_same
from .model_access import ModelAccess, TaskModel

Value = TypeVar("Value")


class NodeAttacks:
    """The campaigns on one node. They run in the scenario's order, each on what the one before returned."""

    def __init__(self, node_id: str, campaigns: Sequence[Campaign], model: TaskModel, emit: Emit) -> None:
        self._node_id = node_id
        self._campaigns: list[tuple[Campaign, dict[Any, Any]]] = [(c.for_one_node(), {}) for c in campaigns]
        self.model = model
        self._emit = emit

    @property
    def parts(self) -> Parts:
        return {name: part for campaign, state in self._campaigns for name, part in campaign.parts(state).items()}

    def claimed_samples(self, num_samples: int) -> int:
        """Run `attack_join`."""
        for campaign, state in self._campaigns:
            if overridden(campaign.attack, ("attack_join",)):
                context = campaign.context(0, self._node_id, "attack_join", state, self._emit)
                before, num_samples = num_samples, campaign.call("attack_join", num_samples, context, as_count)
                if num_samples != before:
                    self.report_act(campaign, "attack_join", context)
        return num_samples

    def run(
        self,
        hook: str,
        value: Any,
        check: Callable[[Any], Value],
        round_id: int,
        base: Weights,
        victim: str | None = None,
        **known: Any,
    ) -> Value:
        """Pass `value` through a hook. Returns `value` itself if no attack changed it. `known` joins the context."""
        for campaign, fields in self.turns(hook, round_id, base, victim):
            context = NodeContext(**fields, **copy.deepcopy(known))
            if not is_same(result := campaign.call(hook, copy.deepcopy(value), context, check), value):
                self.report_act(campaign, hook, context)
                value = result
            if value is None:
                break
        return cast(Value, value)

    def turns(
        self, hook: str, round_id: int, base: Weights, victim: str | None = None
    ) -> Iterator[tuple[Campaign, dict[str, Any]]]:
        """Yield each campaign that has this hook now, with the fields of its context."""
        for campaign, state in self._campaigns:
            is_aimed = victim is None or victim in campaign.targets
            if is_aimed and campaign.is_active(round_id) and overridden(campaign.attack, (hook,)):
                node_id = victim or self._node_id
                seed_libraries(campaign.rng(round_id, node_id, f"{hook}/libraries"))
                context = campaign.context(round_id, node_id, hook, state, self._emit)
                yield campaign, vars(context) | model_fields(self.model, base)

    def report_act(self, campaign: Campaign, hook: str, context: Context) -> None:
        action = hook.removeprefix("attack_").replace("_", "-")
        campaign.report_act(self._emit, context.round_id, context.node_id, action)


def model_fields(model: TaskModel, base: Weights) -> dict[str, Any]:
    """Return the fields of a `NodeContext` that tell of the model."""
    return {
        "classes": model.data.classes,
        "global_model": copy.deepcopy(base),
        "model": ModelAccess(model, base),
        "tensors": tuple(model.tensors),
        "frozen": tuple(model.frozen),
    }
