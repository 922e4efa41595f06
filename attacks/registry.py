"""The built-in attacks by name."""

from .data.backdoor import Backdoor
from .data.blended import Blended
from .data.dba import DistributedBackdoor
from .data.edge_case import EdgeCase
from .data.label_flip import LabelFlip
from .data.label_noise import LabelNoise
from .data.scale_inputs import ScaleInputs
from .data.text_backdoor import TextBackdoor
from .ledger.change_rate import ChangeRate
from .ledger.claim_samples import ClaimSamples
from .ledger.copy_update import CopyUpdate
from .ledger.forge_figures import ForgeFigures
from .ledger.free_ride import FreeRide
from .ledger.impersonate import Impersonate
from .ledger.inflate_samples import InflateSamples
from .ledger.ledger_nlafl import LedgerNlafl
from .ledger.lie_accuracy import LieAccuracy
from .ledger.lone_attacker import LoneAttacker
from .ledger.lying_witness import LyingWitness
from .ledger.repeat_samples import RepeatSamples
from .ledger.rewrite_history import RewriteHistory
from .ledger.stale_gateway import StaleGateway
from .ledger.stale_update import StaleUpdate
from .ledger.withhold import Withhold
from .model.a3fl import A3fl
from .model.alie import ALittleIsEnough
from .model.constrain_and_scale import ConstrainAndScale
from .model.evasive_backdoor import EvasiveBackdoor
from .model.evasive_poison import EvasivePoison
from .model.fang import Fang
from .model.ipm import InnerProductManipulation
from .model.mimic import Mimic
from .model.min_max import MinMax
from .model.min_sum import MinSum
from .model.negative_variance import NegativeVariance
from .model.neurotoxin import Neurotoxin
from .model.noise import Noise
from .model.poison_buffers import PoisonBuffers
from .model.scale import Scale
from .model.sign_flip import SignFlip
from .model.write_frozen import WriteFrozen
from .privacy.gradient_inversion import GradientInversion
from .privacy.label_inference import LabelInference
from .privacy.linear_recovery import LinearRecovery
from .privacy.membership_inference import MembershipInference
from .privacy.sum_difference import SumDifference
from .secure.bad_shares import BadShares
from .secure.drop_out import DropOut
from .secure.false_sum import FalseSum
from .secure.inconsistent_models import InconsistentModels
from .secure.isolate_client import IsolateClient
from .secure.junk_vector import JunkVector
from .server.censor import Censor
from .server.equivocate import Equivocate
from .server.replace_global import ReplaceGlobal
from .server.rig_cohort import RigCohort
from .server.skew_weights import SkewWeights
from .traffic.delay import DelayModels
from .traffic.drop import DropModels
from .traffic.eavesdrop import Eavesdrop
from .traffic.eclipse import Eclipse
from .traffic.nlafl import Nlafl
from .traffic.replay import Replay
from .traffic.tamper import Tamper

ATTACKS = {
    "drop": DropModels,
    "delay": DelayModels,
    "tamper": Tamper,
    "eavesdrop": Eavesdrop,
    "replay": Replay,
    "eclipse": Eclipse,
    "nlafl": Nlafl,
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
    "min-sum": MinSum,
    "mimic": Mimic,
    "fang": Fang,
    "evasive-poison": EvasivePoison,
    "evasive-backdoor": EvasiveBackdoor,
    "neurotoxin": Neurotoxin,
    "blended": Blended,
    "edge-case": EdgeCase,
    "a3fl": A3fl,
    "constrain-and-scale": ConstrainAndScale,
    "text-backdoor": TextBackdoor,
    "inflate-samples": InflateSamples,
    "lie-accuracy": LieAccuracy,
    "withhold": Withhold,
    "lying-witness": LyingWitness,
    "free-ride": FreeRide,
    "copy-update": CopyUpdate,
    "stale-update": StaleUpdate,
    "forge-figures": ForgeFigures,
    "change-rate": ChangeRate,
    "repeat-samples": RepeatSamples,
    "impersonate": Impersonate,
    "replace-global": ReplaceGlobal,
    "censor": Censor,
    "skew-weights": SkewWeights,
    "equivocate": Equivocate,
    "rig-cohort": RigCohort,
    "stale-gateway": StaleGateway,
    "rewrite-history": RewriteHistory,
    "ledger-nlafl": LedgerNlafl,
    "write-frozen": WriteFrozen,
    "poison-buffers": PoisonBuffers,
    "negative-variance": NegativeVariance,
    "scale-inputs": ScaleInputs,
    "claim-samples": ClaimSamples,
    "lone-attacker": LoneAttacker,
    "linear-recovery": LinearRecovery,
    "gradient-inversion": GradientInversion,
    "label-inference": LabelInference,
    "membership-inference": MembershipInference,
    "sum-difference": SumDifference,
    "false-sum": FalseSum,
    "isolate-client": IsolateClient,
    "inconsistent-models": InconsistentModels,
    "bad-shares": BadShares,
    "junk-vector": JunkVector,
    "drop-out": DropOut,
}
