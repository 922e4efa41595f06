"""Every code that an audit can report."""

from typing import Any

from .anchoring import CheckpointComparison
from .audit import CODES
from .checks.registry import CHECKS
from .refusals import Refusals
from .task_audit import TaskAudit
from .tasks import Tasks

# The codes of `BrokenChain`, which the ledgers raise as they verify their blocks.
_CHAIN_CODES = (
    "ledger-unreadable",
    "block-unreadable",
    "block-missing",
    "block-order",
    "block-link",
    "block-content",
    "block-signature",
    "transaction-signature",
    "certificate",
    "validation-flag",
    "channel-change",
)


def all_codes() -> set[str]:
    """Return the codes of the registered checks, and of the checks on the ledger as a whole."""
    parts: tuple[Any, ...] = (*CHECKS, CheckpointComparison, Refusals, Tasks, TaskAudit)
    return {*_CHAIN_CODES, *CODES, *(code for part in parts for code in part.codes)}
