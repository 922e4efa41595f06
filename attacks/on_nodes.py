"""Calls the hooks of the attacks on one node, and reports each time that one changes something."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from fedwitness.chaincode.records import WitnessCall, WitnessOutcome
from fedwitness.fl_nodes.algorithms.secure.encoding import SCALE, Layout
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.history import PhaseStep
from fedwitness.fl_nodes.nodes.steps import Abandoned
from fedwitness.fl_nodes.parts import Parts
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .base import Context, NodeContext, PhaseContext, WitnessContext, overridden
from .campaign import AttackFailed, Campaign
from .checks import as_count, as_outcome, as_samples, is_same
from .model_access import ModelAccess, TaskModel

Value = TypeVar("Value")


class NodeAttacks:
    """The campaigns on one node. They run in the scenario's order, each on what the one before returned."""

    def __init__(self, node_id: str, campaigns: Sequence[Campaign], model: TaskModel, emit: Emit) -> None:
        self._node_id = node_id
        self._campaigns: list[tuple[Campaign, dict[Any, Any]]] = [(c.for_one_node(), {}) for c in campaigns]
        self.model = model
        self._emit = emit
        self._last_to_change: dict[str, Campaign] = {}
        self._one_report_at_a_time = threading.Lock()

    @property
    def parts(self) -> Parts:
        return {name: part for campaign, state in self._campaigns for name, part in campaign.parts(state).items()}

    def held_samples(self, samples: Samples, first_model: Weights) -> Samples:
        """Run the `attack_data` of the attacks that act before the commitment."""
        try:
            return self.run("attack_data", samples, partial(as_samples, samples, self.model.data), 0, first_model)
        except Abandoned as hung:
            raise AttackFailed(f"{hung.step.what} did not return, so {self._node_id} has no samples") from None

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
        found = self.context_fields(hook, round_id, base, victim)
        contexts = ((campaign, NodeContext(**fields, **copy.deepcopy(known))) for campaign, fields in found)
        return self._pass_through(hook, value, check, contexts)

    def run_in_phase(
        self, hook: str, value: Any, check: Callable[[Any], Value], round_id: int, known: Callable[[], dict[str, Any]]
    ) -> Value:
        """Like `run`, in a step of secure aggregation. It seeds no global generator, as a client may be training."""
        contexts = (
            (c, PhaseContext(**vars(c.context(round_id, self._node_id, hook, state, self._emit)), **known()))
            for c, state in self._campaigns_with((hook,), round_id)
        )
        return self._pass_through(hook, value, check, contexts)

    def reported_outcome(self, found: WitnessOutcome, call: WitnessCall) -> WitnessOutcome:
        """Run `attack_witness_report`. If it hung before, the witness abstains."""
        hook, round_id, purpose = "attack_witness_report", call.round_id, f"attack_witness_report/{call.holder}"
        plain = (
            (c, c.context(round_id, self._node_id, purpose, state, self._emit))
            for c, state in self._campaigns_with((hook,), round_id)
        )
        contexts = ((campaign, WitnessContext(**vars(context), holder=call.holder)) for campaign, context in plain)
        try:
            with self._one_report_at_a_time:
                return self._pass_through(hook, found, as_outcome, contexts)
        except Abandoned:
            return "abstained"

    def calls_witnesses(self, round_id: int) -> bool:
        """Whether an attack on the server has it call witnesses for the failures that it makes up."""
        hooks = "attack_exclusions", "attack_phase_request"
        return any(campaign.attack.calls_witnesses for campaign, _ in self._campaigns_with(hooks, round_id))

    def has_any(self, hooks: tuple[str, ...], round_id: int) -> bool:
        """Whether an attack with one of these hooks is active in this round."""
        return bool(self._campaigns_with(hooks, round_id))

    def report_effect(self, hook: str, round_id: int, node_id: str, action: str, detail: str) -> None:
        """Report what came of the last change that this hook made."""
        self._last_to_change[hook].report_act(self._emit, round_id, node_id, action, detail)

    def context_fields(
        self, hook: str, round_id: int, base: Weights, victim: str | None = None
    ) -> Iterator[tuple[Campaign, dict[str, Any]]]:
        """Yield each campaign that has this hook now, with the fields of its context."""
        for campaign, state in self._campaigns_with((hook,), round_id):
            if victim is None or campaign.reaches(victim):
                node_id = victim or self._node_id
                seed_libraries(campaign.rng(round_id, node_id, f"{hook}/libraries"))
                context = campaign.context(round_id, node_id, hook, state, self._emit)
                own = {"own_samples": copy.deepcopy(campaign.samples)}
                yield campaign, vars(context) | model_fields(self.model, base) | own

    def report_act(self, campaign: Campaign, hook: str, context: Context) -> None:
        campaign.report_act(self._emit, context.round_id, context.node_id, _action(hook))

    def _campaigns_with(self, hooks: tuple[str, ...], round_id: int) -> list[tuple[Campaign, dict[Any, Any]]]:
        return [
            (c, state) for c, state in self._campaigns if c.fires_on_nodes(round_id) and overridden(c.attack, hooks)
        ]

    def _pass_through(
        self, hook: str, value: Any, check: Callable[[Any], Value], contexts: Iterable[tuple[Campaign, Context]]
    ) -> Value:
        for campaign, context in contexts:
            if not is_same(result := campaign.call(hook, copy.deepcopy(value), context, check), value):
                campaign.report_act(self._emit, context.round_id, context.node_id, *_act(hook, value, result))
                value, self._last_to_change[hook] = result, campaign
            if value is None:
                break
        return cast(Value, value)


def _action(hook: str) -> str:
    """Return what truth.json calls a change that this hook made."""
    return hook.removeprefix("attack_").replace("_", "-")


def _act(hook: str, before: Any, after: Any) -> tuple[str, str | None]:
    """Return the action and its detail, which is the phase for a request or a reply."""
    if hook not in ("attack_phase_reply", "attack_phase_request"):
        return _action(hook), None
    return ("silence", before["phase"]) if after is None else (_action(hook), after["phase"])


def model_fields(model: TaskModel, base: Weights) -> dict[str, Any]:
    """Return the fields of a `NodeContext` that describe the model."""
    return {
        "classes": model.data.classes,
        "global_model": copy.deepcopy(base),
        "model": ModelAccess(model, base),
        "tensors": tuple(model.tensors),
        "frozen": tuple(model.frozen),
    }


def phase_fields(layout: Layout, steps: Sequence[PhaseStep], asked: Sequence[str]) -> dict[str, Any]:
    """Return the fields that a `PhaseContext` adds to a `Context`."""
    return {
        "requests": tuple(step.request.record.model_dump() for step in steps),
        "asked": tuple(asked),
        "trained": slice(2 * layout.wide, layout.words),
        "unit": layout.terms.clip / SCALE,
    }
