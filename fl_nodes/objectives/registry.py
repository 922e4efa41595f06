"""The built-in objectives by name."""

from .classification import Classification

OBJECTIVES = {
    "classification": Classification,
}
