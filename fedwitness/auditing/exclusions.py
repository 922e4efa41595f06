"""Where `diverged` is imported from by forensics."""

from fedwitness.fl_nodes.defenses.faults import diverged

__all__ = ["diverged"]
