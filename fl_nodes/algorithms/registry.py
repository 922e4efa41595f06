"""The built-in algorithms by name."""

from .fedavg import FedAvgAlgorithm

ALGORITHMS = {
    "fedavg": FedAvgAlgorithm,
}
