"""Runs the two halves of a round on models in memory."""

from types import SimpleNamespace

import numpy as np

from fedwitness import Algorithm, ClientContext
from fedwitness.fl_nodes.defenses.round_data import RoundInputs
from fedwitness.fl_nodes.nodes.trainer import Training


def aggregate(strategy, round_id, base, candidates, root=None):
    """`root` is the model that the server trains, for a rule that asks for one."""
    evaluator = SimpleNamespace(train=lambda *_: root)
    members = [candidate.node_id for candidate in candidates]
    return strategy.aggregate(RoundInputs(SimpleNamespace(round_id=round_id), members, base, candidates, evaluator))


def training_of(engine, base, tensors, settings):
    """A client's training under FedAvg."""
    context = ClientContext("client-0", 1, base, {}, {}, settings, 0, np.random.default_rng(0))
    return Training(engine, tensors, Algorithm(), base, context)
