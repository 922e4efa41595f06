"""The built-in algorithms by name."""

from .fedavg import FedAvgAlgorithm
from .fednova import FedNova
from .fedprox import FedProx
from .scaffold import Scaffold

ALGORITHMS = {
    "fedavg": FedAvgAlgorithm,
    "fedprox": FedProx,
    "fednova": FedNova,
    "scaffold": Scaffold,
}
