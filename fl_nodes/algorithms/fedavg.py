"""Federated averaging."""

from dataclasses import dataclass

from .base import Algorithm


@dataclass(frozen=True)
class FedAvgAlgorithm(Algorithm):
    """Each client trains from the global model, and the server aggregates their updates.

    Source: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
    """
