"""The checks that every audit makes, in the order in which they run."""

from fedwitness.chaincode import records

from .aggregation import AggregationCheck
from .attendance import AttendanceCheck
from .base import Check
from .claims import ClaimsCheck
from .client_settings import ClientSettingsCheck
from .cohort import CohortCheck
from .commitments import CommitmentsCheck
from .declines import DeclinesCheck
from .exclusions import ExclusionsCheck
from .figures import FiguresCheck
from .finish import FinishCheck
from .first_model import FirstModelCheck
from .frozen_file import FrozenFileCheck
from .hyperparameters import HyperparametersCheck
from .membership import MembershipCheck
from .model_files import ModelFilesCheck
from .payload import PayloadCheck
from .pruning import PruningCheck
from .quorum import QuorumCheck
from .repair import RepairCheck
from .secure_closing import SecureClosingCheck
from .secure_replies import SecureRepliesCheck
from .secure_steps import SecureStepsCheck
from .secure_sums import SecureSumsCheck
from .server_data import ServerDataCheck
from .silo_scores import SiloScoresCheck
from .succession import SuccessionCheck
from .updates import UpdatesCheck
from .witnesses import WitnessesCheck

CHECKS: tuple[type[Check], ...] = (
    ModelFilesCheck,
    FrozenFileCheck,
    ServerDataCheck,
    MembershipCheck,
    CommitmentsCheck,
    DeclinesCheck,
    FiguresCheck,
    SiloScoresCheck,
    FirstModelCheck,
    ExclusionsCheck,
    WitnessesCheck,
    SecureStepsCheck,
    SecureSumsCheck,
    SecureRepliesCheck,
    SecureClosingCheck,
    QuorumCheck,
    RepairCheck,
    AggregationCheck,
    AttendanceCheck,
    ClaimsCheck,
    ClientSettingsCheck,
    UpdatesCheck,
    HyperparametersCheck,
    CohortCheck,
    PayloadCheck,
    PruningCheck,  # After all that read files, since it sums up what they could not check.
    SuccessionCheck,  # After those, since it vouches only for models that they have confirmed.
    FinishCheck,
)

#: The contract verifies all that can be verified of these, and the audit replays the contract.
COVERED_BY_CONTRACT = (records.Join,)
