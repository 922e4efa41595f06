"""Plays a secure task step by step on a real ledger, with the real `Coordinator` and `Participant` and no training.

All goes well unless `acts` says otherwise. It maps "NODE PHASE" to what that node does there: once, or each time in a
list. A client's phase is `key` or that of the request; the server's is that of the request that is due, or `close`.
"""

import hashlib
import random
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import signed_bytes
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.algorithms.secure.client import Participant, Refused, reply_fields
from fedwitness.fl_nodes.algorithms.secure.encoding import Layout
from fedwitness.fl_nodes.algorithms.secure.server import Coordinator
from fedwitness.fl_nodes.algorithms.secure.steps import exclusions, group_of, result_of
from fedwitness.fl_nodes.algorithms.secure.sums import mean_figures, open_sums
from fedwitness.fl_nodes.defenses.round_data import RoundInputs
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.history import PhaseStep, Round, Signed
from fedwitness.fl_nodes.nodes.collection import RoundResults
from fedwitness.fl_nodes.nodes.mask_memory import MaskMemory, load_vector, masking_folder
from fedwitness.fl_nodes.round_rules import fault_in_metadata
from fedwitness.fl_nodes.strategy import Rules, Strategy
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger, create_ledger
from tests.support import secure_cheats as cheats
from tests.support.history import TENSORS, History, member, model

#: What can befall an honest node. `late` replies after the server has gone on, `lost` is a vector that does not arrive.
MISHAPS = ("silent", "late", "restart", "retrain", "lost", "decline", "few-samples")


class Vanished(Exception):
    """The server never signs again."""


@dataclass
class Schedule:
    acts: dict = field(default_factory=dict)
    clients: int = 4
    floor: int = 2
    groups: int = 1
    max_attempts: int = 3
    rounds: int = 1
    seed: int = 0
    #: Changes to the task's record.
    task: dict = field(default_factory=dict)


class SecureTask(History):
    """`round` is what the ledger holds of the open round, and `known` what the server has read of it."""

    def __init__(self, ledger, consortium, folder, schedule):
        super().__init__(ledger, consortium, folder / "nodes")
        self.folder, self.schedule, self.rng = folder, schedule, random.Random(schedule.seed)
        self.clients = [f"client-{n}" for n in range(schedule.clients)]
        self.samples = {client: self.rng.randint(10, 90) for client in self.clients}
        self.stores = {node: ModelStore(self.nodes, node) for node in ("server", *self.clients)}
        self._acts = {key: [acts] if isinstance(acts, str) else list(acts) for key, acts in schedule.acts.items()}
        self.cheaters = {key.split()[0] for key, acts in self._acts.items() if set(acts) - {None, *MISHAPS}}
        #: (round, node, act) for each cheat that has reached the ledger.
        self.cheats = []
        #: All that was signed in the rounds, on the ledger or not, and its envelopes by transaction id.
        self.signed, self.envelopes = [], {}
        self.forks, self.rounds, self.masked_updates = [], [], {}

    def act(self, node, phase):
        acts = self._acts.get(f"{node} {phase}")
        return acts.pop(0) if acts else None

    def sign(self, record):
        method = {records.MaskKey: "maskKey", records.Decline: "roundDecline"}.get(type(record), "roundPhase")
        envelope = self.seal(record.node_id, method, record.model_dump())
        tx_id = hashlib.sha256(signed_bytes(self.ledger.ledger_id, method, envelope["fields"])).hexdigest()
        self.envelopes[tx_id] = envelope
        self.signed.append(signed := Signed(record, 0, tx_id))
        return signed

    def publish(self, signed, is_read=True):
        self.ledger.submit(self.envelopes[signed.tx_id])
        for round in (self.round, self.known)[: 1 + is_read]:
            round.add(signed)

    def begin(self):
        plan = self.schedule
        terms = {"min_clients": plan.floor, "groups": plan.groups, "clip": 8.0, "max_norm": None}
        fields = {
            "members": [member(self.signers[client]) for client in self.clients],
            "cohort_rule": {"name": "uniform", "size": plan.clients, "seed": "ab" * 32},
            "secure": terms | {"max_attempts": plan.max_attempts},
            "rounds": plan.rounds,
            "min_samples": 5,
            "rules_version": 2,
        }
        self.create(**fields | plan.task)
        self.layout, self.strategy = Layout(self.task), Strategy(self.task, Rules())
        for node in self.roster.pinned_keys:
            self.join(node, num_samples=100)
        tensors = self.task.model.tensors
        first = {t.name: np.zeros(t.shape, t.dtype) for t in tensors} if "model" in plan.task else model(0)
        self._open(self.publish_global(first))
        return self

    def play(self):
        with suppress(Vanished):
            while self.opening["cohort"]:
                self.play_round()
            self.finish()
        return self

    def play_round(self):
        self.participants, self.late, self.lost = {}, [], set()
        results, server = self._gather_keys(), self.stores["server"]
        self.coordinator = Coordinator(
            self.layout,
            self.round.number,
            self.known.keys,
            lambda masked: load_vector(server, masked.sha256, self.layout),
            lambda arrays: server.save(arrays).ref,
        )
        members = defaultdict(list)
        for client in results.samples:
            members[group_of(client, self.roster.places, self.layout.terms)].append(client)
        for group in range(self.schedule.groups):
            self._request(self.coordinator.first_request(group, members[group]))
            while not result_of(self.known.steps[group]):
                faults = self._gather_replies(self.round.steps[group])
                self._request(self._due(self.known.steps[group], faults))
        self._close(results)

    def start_client(self, client, contribution=None):
        """Build a client from what is on its disk. Without a `contribution` it trains anew."""
        if contribution is None:
            base, draw = self.weights[self.opening["sha256"]], np.random.default_rng(self.rng.getrandbits(32))
            trained = {name: (old + draw.uniform(0, 3, old.shape)).astype(old.dtype) for name, old in base.items()}
            figures = {"training_accuracy": draw.integers(self.samples[client]) / self.samples[client]}
            contribution = self.layout.contribution(trained, base, figures | {"training_loss": draw.random()})
        folder = masking_folder(self.folder / "private", self.task_tx_id, client)
        storage = MaskMemory(folder, self.round.number, self.stores[client], self.layout)
        memory, cohort = storage.recall(self.round.global_record.tx_id), self.opening["cohort"]
        self.participants[client] = Participant(
            client, self.layout, cohort, self.roster.places, contribution, memory, storage
        )

    def reply(self, client, steps):
        """Return what an honest client signs if it is shown these steps."""
        participant = self.participants[client]
        try:
            reply = participant.reply(steps, self.round.keys)
        except Refused as refused:
            return records.Withdraw(**reply_fields(client, steps[-1]), reason=refused.reason)
        if isinstance(reply, records.Masked):
            self.masked_updates.setdefault((reply.round_id, client), participant.contribution)
        return reply

    def fetch(self, masked):
        """Copy a vector to the server, and return what is wrong with it."""
        store, file = self.stores["server"], self.stores[masked.node_id].path(masked.sha256)
        if masked.node_id in self.lost or not file.exists():
            return "unreachable"
        if not store.path(masked.sha256).exists():
            store.path(masked.sha256).hardlink_to(file)
        try:
            load_vector(store, masked.sha256, self.layout)
        except UnusableModel as fault:
            return fault.reason
        return None

    def _open(self, receipt):
        record = records.GlobalModel.model_validate(self.opening | {"task_id": self.task_id, "node_id": "server"})
        signed = Signed(record, receipt.block, receipt.tx_id)
        if self.rounds:
            self.round.closing_record = signed
        self.round, self.known = (Round(signed, tuple(self.clients), places=self.roster.places) for _ in range(2))
        self.rounds.append(self.round)

    def _gather_keys(self):
        excluded = {}
        for client in self.opening["cohort"]:
            act, place = self.act(client, "key"), {"task_id": "task", "node_id": client, "round_id": self.round.number}
            self.start_client(client)
            key = records.MaskKey(
                **place,
                key=self.participants[client].public_key,
                share_key=self.participants[client].share_key,
                task_tx_id=self.task_tx_id,
                global_tx_id=self.round.global_record.tx_id,
                num_samples=1 if act == "few-samples" else self.samples[client],
                hyperparameters={"epochs": 9 if act == "other-epochs" else 1},
                figures=list(self.participants[client].contribution.figures),
            )
            if act == "twin":
                self.sign(key.model_copy(update={"num_samples": 100}))
            if act != "silent":
                answer = records.Decline(**place, reason="by-choice") if act == "decline" else key
                self.publish(self.sign(answer), is_read=act != "late")
            why = {"silent": "absent", "late": "absent", "decline": "declined"}.get(act)
            if why := why or fault_in_metadata(key, self.task):
                excluded[client] = why
        keys, answers = [key.record for key in self.known.keys.values()], self.known.answers
        return RoundResults(keys, {}, {client: answer.tx_id for client, answer in answers.items()}).without(excluded)

    def _gather_replies(self, steps):
        request, faults = steps[-1].request.record, {}
        # Those who may cheat go last, and have seen the others' replies.
        for client in sorted(request.clients, key=self.cheaters.__contains__):
            act, participant = self.act(client, request.phase), self.participants[client]
            if act == "silent" or participant.group != request.group:
                continue
            if act in ("restart", "retrain"):
                self.start_client(client, participant.contribution if act == "restart" else None)
            if act == "lost" and request.phase == "roster":
                self.lost.add(client)
            reply = self.reply(client, steps)
            if act in cheats.OF_CLIENTS and (false := cheats.by_client(self, act, reply, steps)):
                self.cheats.append((request.round_id, client, act))
                reply = false
            if act == "late":
                self.late.append(self.sign(reply))
                continue
            self.publish(self.sign(reply))
            if isinstance(reply, records.Masked) and (fault := self.fetch(reply)):
                faults[client] = fault
        return faults

    def _due(self, steps, faults):
        try:
            return self.coordinator.next_request(steps, faults)
        except (KeyError, FileNotFoundError, UnusableModel):  # Its own nonsense can leave it with no way on.
            if "server" not in self.cheaters:
                raise
            is_settled = steps[-1].request.record.phase in ("unmask", "recover")
            gone = {} if is_settled else dict.fromkeys(steps[-1].request.record.clients, "unreachable")
            return records.Result(**self.coordinator.following(steps[-1], gone), seeds={})

    def _request(self, due):
        act, steps = self.act("server", due.phase), self.known.steps.get(due.group, [])
        if act == "vanish":
            raise Vanished
        is_done = False
        if act in cheats.OF_THE_SERVER and (false := cheats.by_server(self, act, due, steps)):
            with suppress(Refusal):
                self.publish(self.sign(false))
                self.cheats.append((due.round_id, "server", act))
                is_done = True
        if not is_done:
            self.publish(self.sign(due))
        while self.late:
            self.publish(self.late.pop(), is_read=False)
        if act == "restart":  # It reads the ledger again, and so also the replies that came late.
            for group, steps in self.round.steps.items():
                self.known.steps[group] = [PhaseStep(step.request, dict(step.replies)) for step in steps]

    def _close(self, results):
        if (act := self.act("server", "close")) == "vanish":
            raise Vanished
        known, groups = self.known, range(self.schedule.groups)
        excluded = {c: why for steps in known.steps.values() for c, why in exclusions(steps, self.layout.terms).items()}
        sums = open_sums(self.task, known, self.stores["server"].load)
        summed = {client for one in sums for client in one.clients}
        excluded |= {client: excluded.get(client, "dropped-out") for client in results.samples if client not in summed}
        results, base = replace(results.without(excluded), sums=sums), self.weights[self.opening["sha256"]]
        weights, skipped = base, "too-few-clients"
        if len(results.included) < self.task.min_clients:
            results = results.without(dict.fromkeys(results.samples, "too-few-clients"))
        else:
            candidates = self.strategy.group_candidates(results.sums, base)
            outcome = self.strategy.aggregate(RoundInputs(known.global_record.record, self.clients, base, candidates))
            results, weights = results.without(outcome.excluded), outcome.weights or base
            skipped = None if outcome.weights else "by-rule"
        fields = self.global_fields(weights, dict.fromkeys(self.opening["cohort"], "absent")) | {
            **mean_figures(results.sums),
            "included": list(results.samples),
            "excluded": results.excluded,
            "inputs_sha256": records.inputs_digest(results.tx_ids),
            "results_sha256": records.results_digest([known.steps[group][-1].request.tx_id for group in groups]),
            "skipped": skipped,
        }
        if act in cheats.AT_THE_CLOSE and (changes := cheats.at_the_close(self, act, fields)):
            self.cheats.append((known.number, "server", act))
            fields |= changes
        receipt, self.opening = self.send("server", "metadataPublish", fields), fields
        self._open(receipt)


def play_schedule(folder, consortium, schedule):
    create_ledger(folder / "ledger", consortium.gateway, consortium.roots)
    with closing(EmbeddedLedger(folder / "ledger", folder / "addresses", consortium.gateway)) as ledger:
        return SecureTask(ledger, consortium, folder, schedule).begin().play()


def with_values(count):
    """The change to a task that gives its model so many trained values."""
    tensors = [TENSORS[0] | {"shape": [count]}, TENSORS[1]]
    return {
        "model": {"name": "flat", "input_mean": [0.5], "input_std": [1.5], "tensors": tensors},
        "max_model_size": 4 * count + 10_000,
    }
