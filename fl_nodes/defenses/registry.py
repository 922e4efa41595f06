"""The built-in rules by name."""

from .averages import CenteredClipping, FedAvg, GeometricMedian, Median, TrimmedMean
from .bucketing import Bucketing
from .clipping import AdaptiveClip, AdaptiveRobustClipping, NearestNeighbourMixing, NormClip
from .deepsight import DeepSight
from .fldetector import FlDetector
from .krum import Bulyan, Krum
from .privacy import ClientDp, DpSgd, ServerDp
from .quarantine import Quarantine
from .reroute import Reroute
from .signs import Lasa, RobustLearningRate, SignGuard
from .similarity import Flame, FlTrust, FoolsGold
from .spectral import DivideAndConquer
from .upsample import Upsample
from .validation import ValidationFilter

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
    "deepsight": DeepSight,
}
DEFENSES = {
    "norm-clip": NormClip,
    "adaptive-clip": AdaptiveClip,
    "arc": AdaptiveRobustClipping,
    "nnm": NearestNeighbourMixing,
    "bucketing": Bucketing,
    "fldetector": FlDetector,
    "validation-filter": ValidationFilter,
    "quarantine": Quarantine,
    "server-dp": ServerDp,
    "client-dp": ClientDp,
    "dp-sgd": DpSgd,
    "upsample": Upsample,
    "reroute": Reroute,
}
