"""Plays a task by hand with real keys and tiny models. It starts valid; a test spoils one thing."""

import json
import sqlite3
from contextlib import closing
from fractions import Fraction

import numpy as np

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster, lowest_tickets
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.ledger_gateway.embedded.blocks import seal_block
from fedwitness.ledger_gateway.embedded.storage import stored_blocks

TENSORS = [
    {"name": "w", "shape": [2, 3], "dtype": "float32", "buffer": False},
    {"name": "steps", "shape": [], "dtype": "int64", "buffer": True},
]
SAMPLES = {"client-0": 10, "client-1": 30, "client-2": 60}
ADDRESS = "203.0.113.7:4711"


def model(value, steps=0):
    return {"w": value + np.arange(6, dtype=np.float32).reshape(2, 3), "steps": np.array(steps)}


def member(signer):
    return {"node_id": signer.node_id, "public_key": signer.identity.public_key}


class History:
    def __init__(self, ledger, consortium, nodes, task_id="task"):
        self.ledger = ledger
        self.signers = {"server": consortium.server, **consortium.clients}
        self.nodes = nodes
        self.task_id = task_id
        self.opening = None
        self.answers = {}
        self.weights = {}

    def seal(self, node, method, fields, signer=None):
        fields = {"task_id": self.task_id, "node_id": node} | fields
        return (signer or self.signers[node]).seal(self.ledger.ledger_id, method, fields)

    def send(self, node, method, fields, private=None, signer=None):
        return self.ledger.submit(self.seal(node, method, fields, signer), private)

    def ask(self, node, method, **params):
        return self.ledger.evaluate(method, {"task_id": self.task_id} | params, self.signers[node].identity)

    def task_fields(self, **changes):
        return {
            "task_id": self.task_id,
            **member(self.signers["server"]),
            "members": [member(self.signers[node]) for node in SAMPLES],
            "model": {"name": "tiny", "input_mean": [0.5], "input_std": [1.5], "tensors": TENSORS},
            "cohort_rule": {"name": "uniform", "size": 3, "seed": "ab" * 32},
            "aggregator": {"name": "fedavg", "parameters": {}},
            "server_learning_rate": 1.0,
            "defenses": [],
            "min_clients": 1,
            "min_samples": 1,
            "max_samples": 1000,
            "max_model_size": 10_000,
            "rounds": 2,
            "stop_at_accuracy": None,
            "keep_models": "all",
            "parent": None,
        } | changes

    def create(self, **changes):
        self.task = records.Task.model_validate(self.task_fields(**changes))
        self.roster = Roster(self.task)
        self.task_tx_id = self.send("server", "taskCreate", self.task.model_dump()).tx_id
        return self

    def join(self, node, address=ADDRESS, **changes):
        private = {"address": address, "salt": "cd" * 32}
        fields = {
            "task_tx_id": self.task_tx_id,
            "num_samples": SAMPLES.get(node, 50),
            "address_sha256": records.digest_of(private),
        }
        return self.send(node, "nodeJoin", fields | changes, private)

    def start(self, first=None, **changes):
        """A task whose first round is open."""
        self.create(**changes)
        for node in self.roster.pinned_keys:
            self.join(node)
        self.publish_global(first or model(0))
        return self

    def change_members(self, method, **fields):
        fields = {"task_id": self.task_id, "node_id": "server", "sequence": self.roster.changes + 1} | fields
        self.send("server", method, fields)
        self.roster.change((records.Admission if method == "nodeAdmit" else records.Removal)(**fields))

    def store(self, node, weights):
        stored = ModelStore(self.nodes, node).save(weights)
        self.weights[stored.sha256] = weights
        return stored.fields

    def local_fields(self, node, weights=None, **changes):
        number = int(node.split("-")[1])
        return {
            "round_id": self.opening["round_id"],
            "role": "local",
            "num_samples": SAMPLES.get(node, 50),
            "training_accuracy": 1 / (number + 2),
            "test_accuracy": 0.75,
            "training_loss": number + 0.5,
            "hyperparameters": {"epochs": 1},
            **self.store(node, weights or model(10 * self.opening["round_id"] + number, steps=number)),
            "base_sha256": self.opening["sha256"],
            "base_accuracy": 0.125,
        } | changes

    def publish_local(self, node, weights=None, **changes):
        fields = self.local_fields(node, weights, **changes)
        receipt = self.send(node, "metadataPublish", fields)
        self.answers[node] = fields | {"tx_id": receipt.tx_id}
        return receipt

    def decline(self, node, reason="by-choice"):
        receipt = self.send(node, "roundDecline", {"round_id": self.opening["round_id"], "reason": reason})
        self.answers[node] = {"tx_id": receipt.tx_id}

    def all_publish(self):
        for node in self.opening["cohort"]:
            if node not in self.answers:
                self.publish_local(node)

    def average(self, included):
        """In exact fractions, apart from the code under test."""
        answers = [self.answers[node] for node in included]
        total = sum(answer["num_samples"] for answer in answers)
        result = {}
        for name, like in self.weights[answers[0]["sha256"]].items():
            exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])
            mean = sum(exact(self.weights[a["sha256"]][name]) * a["num_samples"] for a in answers) / total
            mean = np.asarray(mean, np.float64)
            result[name] = np.asarray(np.rint(mean) if name == "steps" else mean).astype(like.dtype)
        return result

    def global_fields(self, weights=None, excluded=None, **changes):
        last, excluded, rule = self.opening, excluded or {}, self.task.cohort_rule
        round_id = last["round_id"] + 1 if last else 1
        included = [node for node in (last["cohort"] if last else []) if node not in excluded]
        answers = [self.answers[node] for node in included]
        total = sum(answer["num_samples"] for answer in answers)
        weights = weights or (self.average(included) if included else self.weights[last["sha256"]])
        read = {node: a["tx_id"] for node, a in self.answers.items() if excluded.get(node) not in ("absent", "removed")}
        return {
            "round_id": round_id,
            "role": "global",
            "num_samples": total,
            **{
                name: sum(a[name] * a["num_samples"] for a in answers) / total if total else None
                for name in ("training_accuracy", "test_accuracy", "training_loss")
            },
            "hyperparameters": {"epochs": 1, "batch_size": 4, "learning_rate": 0.1},
            **self.store("server", weights),
            "base_sha256": last["sha256"] if last else self.task.parent and self.task.parent.sha256,
            "min_clients": self.task.min_clients,
            "membership": self.roster.changes,
            "cohort": lowest_tickets(self.roster.clients, rule.size, rule.seed, round_id)
            if round_id <= self.task.rounds
            else [],
            "included": included,
            "excluded": excluded,
            "inputs_sha256": records.inputs_digest(read),
            "skipped": "too-few-clients" if last and not included else None,
        } | changes

    def publish_global(self, weights=None, excluded=None, **changes):
        fields = self.global_fields(weights, excluded, **changes)
        receipt = self.send("server", "metadataPublish", fields)
        self.opening, self.answers = fields, {}
        return receipt

    def finish(self, **changes):
        last = {name: self.opening[name] for name in ("round_id", "sha256")}
        return self.send("server", "taskFinish", last | {"reason": "rounds", "accuracy": 0.5} | changes)

    def play_to_the_end(self):
        while self.opening["cohort"]:
            self.all_publish()
            self.publish_global()
        self.finish()
        return self


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / "ledger" / "ledger.sqlite")) as db, db:
        return db.execute(statement, values).fetchall()


def rewrite(folder, writer, edit):
    """What a dishonest operator can do: sign any list of envelopes into a well-linked chain."""
    head, *rest = stored_blocks(folder / "ledger")
    envelopes = [envelope for block in rest for envelope in json.loads(block.body)["transactions"]]
    sql(folder, "DELETE FROM blocks WHERE number > 0")
    for number, envelope in enumerate(edit(envelopes), start=1):
        head = seal_block(number, head.hash, {"transactions": [envelope]}, writer)
        sql(folder, "INSERT INTO blocks VALUES (?, ?, ?, ?)", *head)
