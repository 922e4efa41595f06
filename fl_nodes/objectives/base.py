"""What an objective is. Built-in objectives and users' own are written against this alone."""

from typing import ClassVar

from fedwitness.chaincode.records import Targets


class Objective:
    """A loss to train with, and the metrics to score by."""

    #: What each sample's `y` must hold.
    targets: ClassVar[Targets] = "classes"
    #: The metric that stop rules, tables and the report go by.
    metric: str = "accuracy"
    higher_is_better: bool = True
