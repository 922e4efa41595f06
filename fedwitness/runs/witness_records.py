"""Puts the witnesses' records into words, for the listings of a ledger."""

from collections.abc import Mapping
from typing import Any


def describe_witnessing(fields: Mapping[str, Any]) -> str:
    """Return what a call or a report says."""
    if "outcome" in fields:
        return f"on the file of {fields['holder']}: {fields['outcome']}"
    what = "was refused" if fields["refused"] else "did not arrive"
    return f"the file of {fields['holder']} {what}; calls {', '.join(fields['witnesses'])}"
