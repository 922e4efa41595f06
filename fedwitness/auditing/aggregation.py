"""The level `aggregation`: each global model, recomputed from the models that it claims to include."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from safetensors.numpy import save

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.fedavg import AGGREGATORS, next_global_model
from fedwitness.fl_nodes.round_rules import fault_in_metadata
from fedwitness.fl_nodes.weights import UnusableModel, Weights, load_weights

from .findings import Place
from .rounds import Published, Round

# In units of the dtype's precision, at the size of the value before and after the round.
TOLERANCE = 4


class _WronglyIncluded(Exception):
    pass


def check_first_model(task: records.Task, first: Published[records.GlobalModel], place: Place) -> None:
    try:
        if first.file:
            _load(task, first)
    except UnusableModel as fault:
        message = f"{task.node_id} signed a first model that does not fit its own task: {fault}."
        place.prove("unusable-global-model", task.node_id, message)


def check_aggregate(
    task: records.Task, closed: Round, closing: Published[records.GlobalModel], place: Place
) -> None:
    server, signed = task.node_id, closing.record
    if not signed.included:
        if signed.sha256 != signed.base_sha256:
            place.prove("wrong-aggregate", server, f"{server} included no model, yet changed the global one.")
        place.report.checked["rounds"] += 1
        return
    try:
        recomputed = _recompute(task, closed, signed.included)
    except _WronglyIncluded as error:
        place.prove("wrong-inclusion", server, f"{server} included {error}.")
        return
    if isinstance(recomputed, str):
        place.cannot_check("aggregate", None, f"The round's result cannot be recomputed: {recomputed}.")
        return
    base, expected = recomputed
    digest = hashlib.sha256(save(expected)).hexdigest()
    if digest != signed.sha256:
        if closing.file is None:
            message = (
                "The recomputed model has another digest, and only the signed file could show by how much."
            )
            place.cannot_check("aggregate", None, message)
            return
        if difference := _difference(task, closing, expected, base):
            place.prove(
                "wrong-aggregate",
                server,
                f"{server} signed {signed.sha256[:12]}, the global model of round {signed.round_id}, as the "
                f"{task.aggregator.name} of {len(signed.included)} models. "
                f"They give {digest[:12]}: {difference}.",
            )
    place.report.checked["rounds"] += 1


def _recompute(task: records.Task, closed: Round, included: list[str]) -> tuple[Weights, Weights] | str:
    """The round's base and its rightful result, or why they cannot be had."""
    inputs = [closed.models[node_id] for node_id in included]
    for local in inputs:
        if fault := fault_in_metadata(local.record, task):
            raise _WronglyIncluded(f"{local.record.node_id}, whose record in block {local.block} is {fault}")
    if task.aggregator.name not in AGGREGATORS or task.aggregator.parameters or task.defenses:
        return f"this release does not have the rule {task.aggregator.name!r} as the task declares it"
    needed: list[Published[Any]] = [closed.opening, *inputs]
    if lacking := [model.record.node_id for model in needed if model.file is None]:
        return f"there is no intact copy of the model of {', '.join(lacking[:5])}"
    try:
        base = _load(task, closed.opening)
    except UnusableModel as fault:
        return f"the round began with an unusable model ({fault})"

    def models() -> Iterator[tuple[Weights, int]]:
        for local in inputs:
            try:
                yield _load(task, local), local.record.num_samples
            except UnusableModel as fault:
                raise _WronglyIncluded(f"{local.record.node_id}, whose model is unusable: {fault}") from None

    mean = AGGREGATORS[task.aggregator.name]()(models())
    return base, next_global_model(base, mean, task.server_learning_rate, task.model.tensors)


def _difference(
    task: records.Task, closing: Published[records.GlobalModel], expected: Weights, base: Weights
) -> str:
    """The first difference that rounding cannot explain, in words."""
    try:
        signed = _load(task, closing)
    except UnusableModel as fault:
        return f"in the signed file, {fault}"
    for name, values in expected.items():
        precision = np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
        right, given, before = (
            np.ravel(model[name]).astype(np.float64) for model in (expected, signed, base)
        )
        gaps = np.abs(given - right)
        beyond = (gaps > TOLERANCE * float(precision) * (np.abs(right) + np.abs(before))) | np.isinf(right)
        if beyond.any():
            return f"{beyond.sum()} of the {beyond.size} values of {name!r} differ, by up to {gaps.max():.3g}"
    return ""


def _load(task: records.Task, model: Published[Any]) -> Weights:
    assert model.file
    return load_weights(model.file, task.model.tensors)
