"""A real strategy and real trainers on a linear model, with no socket or ledger, and plain NumPy to compare with."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from fedwitness.chaincode.records import GlobalModel, Task
from fedwitness.fl_nodes.algorithms.payloads import declared_payloads
from fedwitness.fl_nodes.defenses.round_data import Candidate, RoundInputs
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.nodes.trainer import Assignment, Trainer
from fedwitness.fl_nodes.randomness import generator
from fedwitness.fl_nodes.strategy import Rules, Strategy
from fedwitness.fl_nodes.weights import flatten
from tests.support.models import blobs

DATA, SETTINGS = blobs(3), Hyperparameters(2, 8, 0.1)
# Sorted by class, so that the clients differ in their labels as well as in their sizes.
_SHARES = np.split(np.argsort(DATA.train.y, kind="stable"), [7, 27, 57])
SAMPLES = {f"client-{n}": DATA.train[rows] for n, rows in enumerate(_SHARES)}
CLIENTS = list(SAMPLES)
COHORTS = [[CLIENTS[n] for n in cohort] for cohort in ([0, 2], [1, 2, 3], [0, 3], [0, 1, 2, 3], [1, 2])]


class _Linear(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.to(self.weight.dtype)).float()


class Federation:
    def __init__(self, settings=SETTINGS, *, weighting="samples", rate=1.0, dtype=torch.float32, **rules):
        engine, self.tensors = start_engine(lambda: _Linear(4, 3, dtype=dtype), DATA, "cpu", 0)
        rules = Rules(**rules)

        def declared(rule):
            return SimpleNamespace(name=type(rule).__name__)

        task = Task.model_construct(
            model=SimpleNamespace(tensors=self.tensors),
            cohort_rule=SimpleNamespace(seed="0", size=len(CLIENTS)),
            aggregator=declared(rules.aggregator),
            defenses=list(map(declared, rules.defenses)),
            algorithm=declared(rules.algorithm),
            server_optimizer=declared(rules.optimizer),
            payloads=declared_payloads(rules.algorithm, self.tensors),
            server_learning_rate=rate,
            weighting=weighting,
            rounds=len(COHORTS),
            rules_version=2,
        )
        self.strategy, self.settings, self.model = Strategy(task, rules), settings, engine.get_parameters()
        self.trainers = {
            client: Trainer(client, task, engine, lambda own=own: (own, DATA.test), 0, rules.algorithm, rules.defenses)
            for client, own in SAMPLES.items()
        }
        self.round_id, self.members, self._last_used = 0, CLIENTS, {}

    @property
    def vector(self):
        return flatten(self.model, self.tensors).astype(np.float64)

    def run_round(self, cohort, *, lost=(), claims=None, sends=None):
        """The updates of `lost` do not arrive. `claims` are false sample counts, and `sends` fill a whole model."""
        self.round_id += 1
        rate = self.settings.learning_rate * self.strategy.learning_rate_factor(self.round_id)
        asked = replace(self.settings, learning_rate=rate).published()
        record = GlobalModel.model_construct(round_id=self.round_id, hyperparameters=asked)
        payload, candidates = self.strategy.broadcast(self.round_id, self.members), []
        for client in cohort:
            if client in (sends or {}):
                model = {name: np.full_like(values, sends[client]) for name, values in self.model.items()}
            else:
                model = self._train(self.trainers[client], record, payload)
            if client not in lost:
                count = (claims or {}).get(client, len(SAMPLES[client]))
                candidates.append(Candidate(client, count, partial(dict, model)))
                self._last_used[client] = self.round_id
        self.model = self.strategy.aggregate(RoundInputs(record, self.members, self.model, candidates)).weights
        return self.vector

    def _train(self, trainer, record, payload):
        assignment = Assignment(record, self.model, payload, self._last_used.get(trainer.node_id))
        trainer.begin_round(assignment)
        draft = trainer.fit(assignment)
        trainer.reply(draft, model := draft.training.model(draft.update))
        return model


def gradient(vector, samples):
    """Of softmax regression's mean cross-entropy."""
    scores = np.exp(samples.x @ vector[:12].reshape(3, 4).T + vector[12:])
    errors = scores / scores.sum(axis=1, keepdims=True) - np.eye(3)[samples.y]
    return np.concatenate([(errors.T @ samples.x).ravel(), errors.sum(axis=0)]) / len(samples)


def batches(client, round_id):
    """The batches that a client trains on in this round, under `SETTINGS`."""
    rng, samples = generator(0, round_id, client, "training"), SAMPLES[client]
    rng.integers(2**32)  # The engine seeds the libraries first.
    return [samples[places] for places in SETTINGS.batches(len(samples), rng)]
