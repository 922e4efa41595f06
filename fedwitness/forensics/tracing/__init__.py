"""Finds whose updates taught a model its mistakes."""

from .margins import Network
from .result import Contributor, Trace
from .trace import require_traceable, trace_mistakes

__all__ = ["Contributor", "Network", "Trace", "require_traceable", "trace_mistakes"]
