"""The built-in rules by name."""

from .averages import CenteredClipping, FedAvg, GeometricMedian, Median, TrimmedMean
from .clipping import AdaptiveClip, NearestNeighbourMixing, NormClip
from .krum import Bulyan, Krum
from .privacy import ClientDp, DpSgd, ServerDp
from .quarantine import Quarantine
from .reroute import Reroute
from .similarity import Flame, FlTrust, FoolsGold
from .signs import Lasa, RobustLearningRate, SignGuard
from .spectral import DivideAndConquer
from .upsample import Upsample

AGGREGATORS = {
    "fedavg": FedAvg,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "geometric-median": GeometricMedian,
    "krum": Krum,
    "bulyan": Bulyan,
    "centered-clipping": CenteredClipping,
    "fltrust": FlTrust,
    "foolsgold": FoolsGold,
    "flame": Flame,
    "dnc": DivideAndConquer,
    "signguard": SignGuard,
    "robust-lr": RobustLearningRate,
    "lasa": Lasa,
}
DEFENSES = {
    "norm-clip": NormClip,
    "adaptive-clip": AdaptiveClip,
    "nnm": NearestNeighbourMixing,
    "quarantine": Quarantine,
    "server-dp": ServerDp,
    "client-dp": ClientDp,
    "dp-sgd": DpSgd,
    "upsample": Upsample,
    "reroute": Reroute,
}
