"""The built-in attacks by name."""

from .data.label_noise import LabelNoise
from .server.replace_global import ReplaceGlobal
from .traffic.delay import DelayModels
from .traffic.drop import DropModels
from .traffic.tamper import Tamper

ATTACKS = {
    "drop": DropModels,
    "delay": DelayModels,
    "tamper": Tamper,
    "label-noise": LabelNoise,
    "replace-global": ReplaceGlobal,
}
