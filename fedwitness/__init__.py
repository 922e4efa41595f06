"""Federated learning that a ledger coordinates: run it, attack it, audit it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .anchors import anchor
    from .api import audit, demo, demo_consortium, explore, report, resume, run, trace, worst_case
    from .attacks.base import (
        Attack,
        CollusionContext,
        Context,
        Knowledge,
        MeasureContext,
        NodeContext,
        PhaseContext,
        TrainingContext,
        WitnessContext,
    )
    from .attacks.privacy.base import PrivacyAttack, PrivacyScore
    from .auditing.findings import AuditReport, Finding
    from .chaincode.records import Tensor
    from .debugger.session import Debugger, debug
    from .debugger.stops import Stop
    from .disclosure.disclose import Disclosure, disclose
    from .errors import DamagedLedger, FedwitnessError, InputError, RunFailed
    from .evidence_folder.writing import Evidence, evidence
    from .explorer.server import Explorer
    from .exporting.predicting import predict
    from .exporting.predictions import PredictionResult
    from .exporting.verifying import Verification, verify
    from .exporting.writing import ExportedModel, export
    from .fl_nodes.algorithms.base import Algorithm, BroadcastContext, ClientContext, ServerContext
    from .fl_nodes.algorithms.optimizers import ServerOptimizer
    from .fl_nodes.data.samples import DataSet, Samples
    from .fl_nodes.data.source import DataSource
    from .fl_nodes.defenses.base import Aggregator, CannotRun, Defense, RuleContext
    from .fl_nodes.learning.engine import Correction, Hyperparameters, Score
    from .fl_nodes.objectives.base import Objective, OutputSpec, Predictions
    from .fl_nodes.objectives.classification import Classification
    from .fl_nodes.objectives.multi_label import MultiLabel
    from .fl_nodes.objectives.next_token import NextToken
    from .fl_nodes.objectives.regression import Regression
    from .fl_nodes.weights import UnusableModel
    from .forensics.localize import Localisation, localize
    from .interceptor.actions import Delay, Drop, Forward, Modify, Reset
    from .interceptor.taps import Chunk
    from .listing import catalogue
    from .runs.entries import ledger
    from .runs.models import load_model
    from .runs.trace_report import TraceReport
    from .simulation.run_result import RunResult
    from .sweeps.results import SweepResult
    from .sweeps.worst_case.results import WorstCaseResult

# Each public name's module. It is imported on first use, so that a command loads only what it needs.
_MODULES = {
    ".anchors": ("anchor",),
    ".api": ("audit", "demo", "demo_consortium", "explore", "report", "resume", "run", "trace", "worst_case"),
    ".attacks.base": (
        "Attack",
        "CollusionContext",
        "Context",
        "Knowledge",
        "MeasureContext",
        "NodeContext",
        "PhaseContext",
        "TrainingContext",
        "WitnessContext",
    ),
    ".attacks.privacy.base": ("PrivacyAttack", "PrivacyScore"),
    ".auditing.findings": ("AuditReport", "Finding"),
    ".chaincode.records": ("Tensor",),
    ".debugger.session": ("Debugger", "debug"),
    ".debugger.stops": ("Stop",),
    ".disclosure.disclose": ("Disclosure", "disclose"),
    ".errors": ("DamagedLedger", "FedwitnessError", "InputError", "RunFailed"),
    ".evidence_folder.writing": ("Evidence", "evidence"),
    ".explorer.server": ("Explorer",),
    ".exporting.predicting": ("predict",),
    ".exporting.predictions": ("PredictionResult",),
    ".exporting.verifying": ("Verification", "verify"),
    ".exporting.writing": ("ExportedModel", "export"),
    ".fl_nodes.algorithms.base": ("Algorithm", "BroadcastContext", "ClientContext", "ServerContext"),
    ".fl_nodes.algorithms.optimizers": ("ServerOptimizer",),
    ".fl_nodes.data.samples": ("DataSet", "Samples"),
    ".fl_nodes.data.source": ("DataSource",),
    ".fl_nodes.defenses.base": ("Aggregator", "CannotRun", "Defense", "RuleContext"),
    ".fl_nodes.learning.engine": ("Correction", "Hyperparameters", "Score"),
    ".fl_nodes.objectives.base": ("Objective", "OutputSpec", "Predictions"),
    ".fl_nodes.objectives.classification": ("Classification",),
    ".fl_nodes.objectives.multi_label": ("MultiLabel",),
    ".fl_nodes.objectives.next_token": ("NextToken",),
    ".fl_nodes.objectives.regression": ("Regression",),
    ".fl_nodes.weights": ("UnusableModel",),
    ".forensics.localize": ("Localisation", "localize"),
    ".interceptor.actions": ("Delay", "Drop", "Forward", "Modify", "Reset"),
    ".interceptor.taps": ("Chunk",),
    ".listing": ("catalogue",),
    ".runs.entries": ("ledger",),
    ".runs.models": ("load_model",),
    ".runs.trace_report": ("TraceReport",),
    ".simulation.run_result": ("RunResult",),
    ".sweeps.results": ("SweepResult",),
    ".sweeps.worst_case.results": ("WorstCaseResult",),
}

__all__ = [
    "Aggregator",
    "Algorithm",
    "Attack",
    "AuditReport",
    "BroadcastContext",
    "CannotRun",
    "Chunk",
    "Classification",
    "ClientContext",
    "CollusionContext",
    "Context",
    "Correction",
    "DamagedLedger",
    "DataSet",
    "DataSource",
    "Debugger",
    "Defense",
    "Delay",
    "Disclosure",
    "Drop",
    "Evidence",
    "Explorer",
    "ExportedModel",
    "FedwitnessError",
    "Finding",
    "Forward",
    "Hyperparameters",
    "InputError",
    "Knowledge",
    "Localisation",
    "MeasureContext",
    "Modify",
    "MultiLabel",
    "NextToken",
    "NodeContext",
    "Objective",
    "OutputSpec",
    "PhaseContext",
    "PredictionResult",
    "Predictions",
    "PrivacyAttack",
    "PrivacyScore",
    "Regression",
    "Reset",
    "RuleContext",
    "RunFailed",
    "RunResult",
    "Samples",
    "Score",
    "ServerContext",
    "ServerOptimizer",
    "Stop",
    "SweepResult",
    "Tensor",
    "TraceReport",
    "TrainingContext",
    "UnusableModel",
    "Verification",
    "WitnessContext",
    "WorstCaseResult",
    "anchor",
    "audit",
    "catalogue",
    "debug",
    "demo",
    "demo_consortium",
    "disclose",
    "evidence",
    "explore",
    "export",
    "ledger",
    "load_model",
    "localize",
    "predict",
    "report",
    "resume",
    "run",
    "trace",
    "verify",
    "worst_case",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
