"""The built-in attacks by name."""

from .data.backdoor import Backdoor
from .data.dba import DistributedBackdoor
from .data.label_flip import LabelFlip
from .data.label_noise import LabelNoise
from .model.alie import ALittleIsEnough
from .model.fang import Fang
from .model.ipm import InnerProductManipulation
from .model.min_max import MinMax
from .model.neurotoxin import Neurotoxin
from .model.noise import Noise
from .model.scale import Scale
from .model.sign_flip import SignFlip
from .server.replace_global import ReplaceGlobal
from .traffic.delay import DelayModels
from .traffic.drop import DropModels
from .traffic.tamper import Tamper

ATTACKS = {
    "drop": DropModels,
    "delay": DelayModels,
    "tamper": Tamper,
    "label-flip": LabelFlip,
    "label-noise": LabelNoise,
    "backdoor": Backdoor,
    "dba": DistributedBackdoor,
    "sign-flip": SignFlip,
    "noise": Noise,
    "scale": Scale,
    "alie": ALittleIsEnough,
    "ipm": InnerProductManipulation,
    "min-max": MinMax,
    "fang": Fang,
    "neurotoxin": Neurotoxin,
    "replace-global": ReplaceGlobal,
}
