"""Federated learning that a ledger coordinates: run it, attack it, audit it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .anchors import anchor
    from .attacks.base import Attack, Context, NodeContext
    from .auditing.audit import audit
    from .auditing.findings import AuditReport, Finding
    from .auditing.history import ledger
    from .errors import DamagedLedger, FedwitnessError, InputError, RunFailed
    from .fl_nodes.data.samples import Samples
    from .interceptor.actions import Delay, Drop, Forward, Modify, Reset
    from .interceptor.taps import Chunk
    from .listing import catalogue
    from .running.runner import RunResult, demo, run

# Loaded on first use, so that a command pays only for what it needs.
_HOMES = {
    ".anchors": ("anchor",),
    ".attacks.base": ("Attack", "Context", "NodeContext"),
    ".auditing.audit": ("audit",),
    ".auditing.findings": ("AuditReport", "Finding"),
    ".auditing.history": ("ledger",),
    ".errors": ("DamagedLedger", "FedwitnessError", "InputError", "RunFailed"),
    ".fl_nodes.data.samples": ("Samples",),
    ".interceptor.actions": ("Delay", "Drop", "Forward", "Modify", "Reset"),
    ".interceptor.taps": ("Chunk",),
    ".listing": ("catalogue",),
    ".running.runner": ("RunResult", "demo", "run"),
}

__all__ = [
    "Attack",
    "AuditReport",
    "Chunk",
    "Context",
    "DamagedLedger",
    "Delay",
    "Drop",
    "FedwitnessError",
    "Finding",
    "Forward",
    "InputError",
    "Modify",
    "NodeContext",
    "Reset",
    "RunFailed",
    "RunResult",
    "Samples",
    "anchor",
    "audit",
    "catalogue",
    "demo",
    "ledger",
    "run",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
