"""A history for the page alone. It is unsigned, so it can be huge, and have names that the contract refuses."""

import hashlib
import random
from contextlib import contextmanager
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

from fedwitness.auditing.findings import AuditReport, Location
from fedwitness.chaincode import records
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline


def made_up(folder, clients, rounds):
    """In each round, one client's transfer fails: the first in round 1, the second in round 2, and so on."""
    timeline = Timeline(RunFolder(folder))
    (audit := MadeUpAudit(clients, rounds, timeline.see)).read_on()
    return timeline, audit.report


@contextmanager
def as_the_ledger_of(folder, clients, rounds):
    """Make `explore` find such a history in this folder."""
    (folder / "ledger").mkdir()
    (folder / "ledger/ledger.sqlite").touch()
    with patch("fedwitness.explorer.run_source.RunningAudit", lambda *_, see, **__: MadeUpAudit(clients, rounds, see)):
        yield


class MadeUpAudit:
    """Stands in for a `RunningAudit`, and checks nothing."""

    def __init__(self, clients, rounds, see):
        self.report = AuditReport(tasks=["task"], current_task="task")
        self._records, self._see = _records(clients, rounds), see

    def read_on(self, most=None):
        checked = self.report.checked
        before = checked["blocks"]
        for record in islice(self._records, most):
            checked["blocks"] = block = checked["blocks"] + 1
            self._see(SimpleNamespace(block=block, transaction=SimpleNamespace(record=record, tx_id=digest(-block))))
            for lost in getattr(record, "excluded", ()):
                at = Location(record.round_id - 1, block)
                self.report.add(at.suspicion("transfer-failed", lost, f"The model of {lost} did not arrive."))
        return checked["blocks"] - before

    def end(self):
        pass

    close = end


def _records(clients, rounds):
    """Yield records with as many digests and digits as real ones have. The file of block n has `digest(n - 1)`."""
    chance = random.Random(0)

    def stored(index, number):
        figures = {name: chance.random() / 9 for name in ("training_accuracy", "training_loss")}
        file = {"sha256": digest(index), "weights_file": records.weights_file(digest(index)), "size": 400_000}
        return figures | file | {"test_accuracy": 1 - (1 - chance.random() / 9) / number, "round_id": number}

    members = [records.Member.model_construct(node_id=client, public_key="") for client in clients]
    terms = {
        "model": records.ModelSpec.model_construct(name=clients[0], encoding=None),
        "cohort_rule": records.CohortRule.model_construct(name="uniform", size=len(clients)),
        "aggregator": records.Rule.model_construct(name=clients[0], parameters={}),
    }
    terms |= {"defenses": [], "parent": None, "rounds": rounds, "server_learning_rate": 1.0, "public_key": ""}
    yield records.Task.model_construct(task_id="task", node_id="server", members=members, **terms)
    shared = {"task_id": "task", "num_samples": 60, "hyperparameters": {"epochs": 1}}
    local = records.LocalModel.model_construct(**shared, role="local", base_accuracy=0.5)
    for number in range(1, rounds + 2):
        first, lost = 1 + (number - 1) * (len(clients) + 1), clients[(number - 2) % len(clients)]
        accounts = {"included": [client for client in clients if client != lost], "excluded": {lost: "unreachable"}}
        accounts = accounts if number > 1 else {"included": [], "excluded": {}}
        cohort = clients if number <= rounds else []
        yield records.GlobalModel.model_construct(
            **shared, **stored(first, number), **accounts, node_id="server", role="global", cohort=cohort, membership=0
        )
        for n, client in enumerate(cohort, 1):
            start = records.Provenance(commitment_sha256=digest(10**9 + n), global_tx_id=digest(-first - 1))
            own = {"node_id": client, "base_sha256": digest(first), "provenance": start}
            yield local.model_copy(update=own | stored(first + n, number))


def digest(number):
    return hashlib.sha256(b"%d" % number).hexdigest()
