"""A file of plain functions as an attack, in the form of FADO's paper."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.weights import Weights

from .base import Attack, NodeContext, TrainingContext
from .fado_packets import attack_from_fado_class

FUNCTIONS = ("attack_data", "attack_training", "attack_after_training")


def attack_from_functions(module: Mapping[str, Any]) -> type[Attack]:
    """Make an attack of a file's functions. Each takes the value, and `context` if it has that parameter."""
    if callable(module.get("get_class")):
        return attack_from_fado_class(module["get_class"]())
    if not (defined := [name for name in FUNCTIONS if callable(module.get(name))]):
        raise ValueError(f"it defines none of {', '.join(FUNCTIONS)}. To name a class, write file.py:Class")
    hooks = {"attack_data": _once, "attack_training": _in_place_of_training, "attack_after_training": _after}
    return type("Functions", (Attack,), {name: hooks[name](_with_context(module[name])) for name in defined})


_Function = Callable[[Any, NodeContext], Any]


def _with_context(function: Callable[..., Any]) -> _Function:
    wants_context = "context" in inspect.signature(function).parameters
    return lambda value, context: function(value, context=context) if wants_context else function(value)


def _once(function: _Function) -> Callable[..., Any]:
    def attack_data(self: Attack, samples: Samples, context: NodeContext) -> Any:
        if "samples" not in context.state:
            result = function(samples, context)
            context.state["samples"] = Samples(*result) if isinstance(result, tuple | list) else result
        return context.state["samples"]

    return attack_data


def _in_place_of_training(function: _Function) -> Callable[..., Any]:
    def attack_training(self: Attack, samples: Samples, context: TrainingContext) -> Any:
        if (result := function(samples, context)) is None:
            raise TypeError("it must return the update")
        return _named(result, context.train(samples[:0], replace(context.hyperparameters, epochs=0)))

    return attack_training


def _after(function: _Function) -> Callable[..., Any]:
    def attack_after_training(self: Attack, update: Weights, context: NodeContext) -> Any:
        return _named(function(dict(update), context), update)

    return attack_after_training


def _named(result: Any, like: Weights) -> Any:
    return dict(zip(like, result, strict=True)) if isinstance(result, list | tuple) else result
