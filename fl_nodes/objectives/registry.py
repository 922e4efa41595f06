"""The built-in objectives by name."""

from .classification import Classification
from .multi_label import MultiLabel
from .next_token import NextToken

OBJECTIVES = {
    "classification": Classification,
    "multi-label": MultiLabel,
    "next-token": NextToken,
}
