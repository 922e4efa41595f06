"""The built-in objectives by name."""

from .base import Objective
from .classification import Classification
from .multi_label import MultiLabel
from .next_token import NextToken
from .regression import Regression

OBJECTIVES: dict[str, type[Objective]] = {
    "classification": Classification,
    "regression": Regression,
    "multi-label": MultiLabel,
    "next-token": NextToken,
}
