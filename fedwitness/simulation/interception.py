"""Runs the attacks on traffic in the interceptor's process, and gives each the knowledge that it has declared."""

import copy
import multiprocessing
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from fedwitness.attacks.base import CLIENT_HOOKS, TRAFFIC_HOOKS, Knowledge, overridden
from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.model_access import TaskModel
from fedwitness.attacks.on_traffic import Ends, TrafficAttack
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.learning.engine import Score
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.weights import Weights

from ..experiment.experiment import Experiment
from .node_network import NodeNetwork

ReadRound = Callable[[int], list[dict[str, Any]]]


class Interception:
    """Runs the attacks on traffic. Made before the processes fork, once `network` knows every listener."""

    def __init__(
        self, experiment: Experiment, network: NodeNetwork, ends: Ends, models: ModelStore, emit: Emit
    ) -> None:
        self._experiment = experiment
        self._models = models
        self._round_id = multiprocessing.RawValue("q", 0)
        self._attacks = attacks = [
            TrafficAttack(campaign, ends, lambda: int(self._round_id.value), emit)
            for campaign in experiment.campaigns_with(TRAFFIC_HOOKS)
        ]
        self._with_round_hook = [attack for attack in attacks if overridden(attack.campaign.attack, ("attack_round",))]
        self._at_server, self._at_interceptor = multiprocessing.Pipe()
        self._intercept = network.interceptor(
            [tap for attack in attacks for tap in attack.taps],
            [tap for attack in attacks for tap in attack.packet_taps],
        )

    def open_round(self, round_id: int, sha256: str) -> None:
        """Tell the attacks of a round, from the server's process, and wait for them, so that a run repeats."""
        if self._attacks and round_id != self._round_id.value:
            self._at_server.send((round_id, sha256))
            self._at_server.recv()
        self._round_id.value = round_id

    def serve(self, read_round: ReadRound, model: Callable[[], TaskModel], state_folder: StateFolder) -> None:
        """Run the interceptor, in its own process. `model` waits for the task."""
        self._model = model
        for attack in self._attacks:
            attack.store_state_in(state_folder)
        failures: SimpleQueue[Exception] = SimpleQueue()

        def guarded(job: Callable[[], None]) -> None:
            try:
                job()
            except Exception as error:
                failures.put(error)

        for job in self._intercept, partial(self._follow_rounds, read_round):
            threading.Thread(target=guarded, args=(job,), daemon=True).start()
        raise failures.get()

    def _follow_rounds(self, read_round: ReadRound) -> None:
        while True:
            round_id, sha256 = self._at_interceptor.recv()
            for attack in self._attacks:
                attack.close_round(round_id - 1)
            for attack in (attack for attack in self._with_round_hook if attack.campaign.is_active(round_id)):
                attack.open_round(round_id, self._knowledge(attack.campaign, sha256, round_id - 1, read_round))
            self._at_interceptor.send(None)

    def _knowledge(self, campaign: Campaign, sha256: str, last_round: int, read_round: ReadRound) -> Knowledge:
        attack = campaign.attack
        return Knowledge(
            global_model=load_weights(self._models.path(sha256), self._model().tensors)
            if attack.sees_global_model
            else {},
            samples=copy.deepcopy(campaign.samples),
            evaluate=self._evaluate,
            records=read_round(last_round) if attack.reads_ledger and last_round else [],
            class_counts=self._class_counts(campaign) if attack.knows_data else {},
        )

    def _evaluate(self, weights: Weights, samples: Samples) -> Score:
        engine = self._model().engine()
        engine.set_parameters(weights)
        return engine.evaluate(samples)

    def _class_counts(self, campaign: Campaign) -> dict[str, list[int]]:
        data, shares = self._experiment.data, self._experiment.shares
        compromised = {client for other in self._experiment.campaigns_with(CLIENT_HOOKS) for client in other.clients}
        return {
            client: np.bincount(data.train.y[shares[client].train], minlength=data.classes).tolist()
            for client in campaign.clients
            if client not in compromised
        }
