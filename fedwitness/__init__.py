"""Federated learning that a ledger coordinates: run it, attack it, audit it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from fedwitness.attacks.base import Attack, CollusionContext, Context, Knowledge, NodeContext, TrainingContext
    from fedwitness.fl_nodes.data.samples import DataSet, Samples
    from fedwitness.fl_nodes.data.source import DataSource
    from fedwitness.fl_nodes.defenses.base import Aggregator, CannotRun, Defense, RuleContext
    from fedwitness.interceptor.actions import Delay, Drop, Forward, Modify, Reset
    from fedwitness.interceptor.taps import Chunk

    from .anchors import anchor
    from .api import demo, report, resume, run
    from .auditing.audit import audit
    from .auditing.findings import AuditReport, Finding
    from .debugger.session import Debugger, debug
    from .debugger.stops import Stop
    from .errors import DamagedLedger, FedwitnessError, InputError, RunFailed
    from .forensics.localize import Localisation, localize
    from .listing import catalogue
    from .runs.entries import ledger
    from .simulation.runner import RunResult
    from .sweeps.sweep import SweepResult

# Loaded on first use, so that a command pays only for what it needs.
_HOMES = {
    ".anchors": ("anchor",),
    ".api": ("demo", "report", "resume", "run"),
    ".debugger.session": ("Debugger", "debug"),
    ".debugger.stops": ("Stop",),
    ".forensics.localize": ("Localisation", "localize"),
    ".attacks.base": ("Attack", "CollusionContext", "Context", "Knowledge", "NodeContext", "TrainingContext"),
    ".auditing.audit": ("audit",),
    ".auditing.findings": ("AuditReport", "Finding"),
    ".runs.entries": ("ledger",),
    ".errors": ("DamagedLedger", "FedwitnessError", "InputError", "RunFailed"),
    ".fl_nodes.data.samples": ("DataSet", "Samples"),
    ".fl_nodes.data.source": ("DataSource",),
    ".fl_nodes.defenses.base": ("Aggregator", "CannotRun", "Defense", "RuleContext"),
    ".interceptor.actions": ("Delay", "Drop", "Forward", "Modify", "Reset"),
    ".interceptor.taps": ("Chunk",),
    ".listing": ("catalogue",),
    ".simulation.runner": ("RunResult",),
    ".sweeps.sweep": ("SweepResult",),
}

__all__ = [
    "Aggregator",
    "Attack",
    "AuditReport",
    "CannotRun",
    "Chunk",
    "CollusionContext",
    "Context",
    "DamagedLedger",
    "DataSet",
    "DataSource",
    "Debugger",
    "Defense",
    "Delay",
    "Drop",
    "FedwitnessError",
    "Finding",
    "Forward",
    "InputError",
    "Knowledge",
    "Localisation",
    "Modify",
    "NodeContext",
    "Reset",
    "RuleContext",
    "RunFailed",
    "RunResult",
    "Samples",
    "Stop",
    "SweepResult",
    "TrainingContext",
    "anchor",
    "audit",
    "catalogue",
    "debug",
    "demo",
    "ledger",
    "localize",
    "report",
    "resume",
    "run",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
