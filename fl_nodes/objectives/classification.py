"""One class for each sample."""

from dataclasses import dataclass

from .base import Objective


@dataclass(frozen=True)
class Classification(Objective):
    """One class for each sample, trained with cross-entropy."""
