"""Federated averaging."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..weights import Weights


@dataclass(frozen=True)
class FedAvg:
    """The mean of the local models, weighted by their sample counts.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
    It holds one model at a time, sums in float64 in the order given, and uses no BLAS.
    """

    def __call__(self, models: Iterable[tuple[Weights, int]]) -> Weights:
        sums: Weights = {}
        total = 0
        for weights, num_samples in models:
            total += num_samples
            for name, values in weights.items():
                weighted = np.multiply(values, num_samples, dtype=np.float64)
                sums[name] = sums[name] + weighted if name in sums else weighted
        if total <= 0:
            raise ValueError("fedavg needs at least one model with samples")
        return {name: summed / total for name, summed in sums.items()}


AGGREGATORS = {"fedavg": FedAvg}


def next_global_model(base: Weights, aggregate: Weights, rate: float, tensors: Sequence[Tensor]) -> Weights:
    """Step from `base` towards `aggregate` at the server's learning rate. Buffers are never scaled."""
    model = {}
    with np.errstate(over="ignore"):
        for tensor in tensors:
            values = aggregate[tensor.name]
            if rate != 1 and not tensor.buffer:
                values = base[tensor.name] + rate * (values - base[tensor.name])
            if not tensor.dtype.startswith("float"):
                values = np.rint(values)
            model[tensor.name] = np.asarray(values).astype(tensor.dtype)
    return model
