"""SCAFFOLD.

Each client has a control variate c_i, an estimate of its own gradient, and the server has their mean c. Each is one
vector over the trained tensors. The server sends c beside the model. A client sends nothing more than its model: the
change of its c_i follows from its update, so both ends compute it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..defenses.base import CannotRun, Vector
from ..learning.engine import Correction, Hyperparameters
from ..weights import Weights, blocks
from .base import Algorithm, BroadcastContext, ClientContext, LocalTraining, ServerContext, Setup

# Far above any real gradient, and far enough below the largest float32 that sums of variates stay finite.
_LARGEST = 1e30


@dataclass(frozen=True)
class Scaffold(Algorithm):
    """Corrects each local step by how the client's gradient differs from the mean of all clients'.

    This is the paper's option II. Under `server.weighting: samples`, that mean is weighted too.

    Source: Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020.
    """

    corrects_gradients = counts_steps = remembers = weighs_equally = True

    def check(self, setup: Setup) -> None:
        if setup.hyperparameters.optimizer != "sgd" or setup.hyperparameters.momentum:
            raise CannotRun(
                "it reads a client's mean gradient from its update, which takes plain SGD. "
                "Set clients.optimizer to sgd and clients.momentum to 0"
            )
        if not setup.is_plain_mean:
            raise CannotRun(
                "its control variates take in each update as it was sent, so an update would get past any rule on "
                "the server. Set server.aggregator to fedavg and remove the defences that act there, or use fedprox"
            )

    def server_payload(self, trained: Sequence[Tensor]) -> Sequence[Tensor]:
        dtype = "float64" if any(tensor.dtype == "float64" for tensor in trained) else "float32"
        size = sum(math.prod(tensor.shape) for tensor in trained)
        return (
            Tensor.model_validate({"name": "variate", "shape": [size], "dtype": dtype, "buffer": False}),
            Tensor(name="generation", shape=[1], dtype="int64", buffer=False),
        )

    def broadcast(self, context: BroadcastContext) -> Weights:
        state = context.state
        if state.get("members") != list(context.members):
            # A departed client's variate would stay in the mean for ever, so all start again from zero.
            declared = self.server_payload(context.tensors)[0]
            zeros = np.zeros(declared.shape, declared.dtype)
            state.update(members=list(context.members), generation=context.round_id, variate=zeros, weights={})
        return {"variate": state["variate"], "generation": np.array([state["generation"]])}

    def client_step(self, train: LocalTraining, context: ClientContext) -> Weights:
        shift, model = context.payload["variate"] - _own_variate(context.state, context.payload), context.global_model
        parts = np.split(shift, np.cumsum([values.size for values in model.values()])[:-1])
        shifts = {name: part.reshape(model[name].shape) for name, part in zip(model, parts, strict=True)}
        return train(correction=Correction(shift=shifts))

    def reply(self, update: Weights, context: ClientContext) -> Weights:
        mean, own = context.payload["variate"], _own_variate(context.state, context.payload)
        sent, variate = np.concatenate([np.ravel(update[name]) for name in context.global_model]), np.empty_like(mean)
        for part in blocks(len(mean)):
            change = _change(sent[part], mean[part], context.hyperparameters, context.num_samples)
            variate[part] = _bounded(own[part] + change)
        context.state["variate"] = variate
        context.state["generation"] = context.payload["generation"].item()
        return {}

    def server_step(self, context: ServerContext) -> Vector:
        result, state, settings = context.aggregate(), context.state, context.hyperparameters
        mean, weights, clients = state["variate"], state["weights"], len(context.members)
        claims = dict(zip(context.node_ids, zip(context.samples, context.weights.tolist(), strict=True), strict=True))
        total = mean.astype(np.float64) * _total_weight(weights, clients)
        for client, update in context.updates():
            samples, weight = claims[client]
            # A client keeps its first weight, since its earlier changes are in the total with that one.
            weight = weights.setdefault(client, weight)
            for part in blocks(len(mean)):
                total[part] += weight * _change(update[part], mean[part], settings, samples)
        state["variate"] = variate = np.empty_like(mean)
        total /= _total_weight(weights, clients)
        for part in blocks(len(mean)):
            variate[part] = _bounded(total[part])
        return result

    def own_update(
        self, update: Vector, payload: Weights, state: dict[Any, Any], settings: Hyperparameters, samples: int
    ) -> Vector:
        variate = _own_variate(state, payload) + _change(update, payload["variate"], settings, samples)
        state.update(variate=variate.astype(payload["variate"].dtype), generation=payload["generation"].item())
        return np.asarray(-settings.step_count(samples) * settings.learning_rate * variate)


def _own_variate(state: dict[Any, Any], payload: Weights) -> Vector:
    """Return the client's variate, which is zero in a new generation."""
    is_current = state.get("generation") == payload["generation"].item()
    return np.asarray(state["variate"]) if is_current else np.zeros_like(payload["variate"])


def _change(update: Vector, mean: Vector, settings: Hyperparameters, samples: int) -> Vector:
    """Return what a round adds to a client's variate: its mean corrected gradient, minus the server's variate."""
    with np.errstate(all="ignore"):
        return _bounded(-update.astype(np.float64) / (settings.step_count(samples) * settings.learning_rate) - mean)


def _total_weight(weights: dict[str, float], clients: int) -> float:
    """Return the weight of all the clients. One that has not yet taken part counts as an average one."""
    return math.fsum(weights.values()) * clients / len(weights) if weights else 0.0


def _bounded(values: Vector) -> Vector:
    return np.asarray(np.clip(np.nan_to_num(values), -_LARGEST, _LARGEST))
