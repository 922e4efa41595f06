"""A history for the page alone. It is unsigned, so it can be huge, and have names that the contract refuses."""

import hashlib
from types import SimpleNamespace

from fedwitness.auditing.findings import AuditReport, Location
from fedwitness.chaincode import records
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline


def made_up(folder, clients, rounds):
    """In each round, one client's transfer fails: the first in round 1, the second in round 2, and so on."""
    timeline, report = Timeline(RunFolder(folder)), AuditReport(tasks=["task"], current_task="task")

    def enter(record):
        block = len(timeline.entries) + 1
        timeline.see(SimpleNamespace(block=block, transaction=SimpleNamespace(record=record, tx_id=digest(-block))))
        return block

    def model(kind, node, round_id, **more):
        figures = {"training_accuracy": 0.5, "test_accuracy": 1 - 1 / round_id, "training_loss": 1 / round_id}
        stored = {"sha256": digest(len(timeline.entries)), "size": 400_000, "num_samples": 60, "hyperparameters": {}}
        return kind.model_construct(task_id="task", node_id=node, round_id=round_id, **figures, **stored, **more)

    members = [records.Member.model_construct(node_id=client, public_key="") for client in clients]
    terms = {
        "model": records.ModelSpec.model_construct(name=clients[0], encoding=None),
        "cohort_rule": records.CohortRule.model_construct(name="uniform", size=len(clients)),
        "aggregator": records.Rule.model_construct(name=clients[0], parameters={}),
    }
    terms |= {"defenses": [], "parent": None, "rounds": rounds, "server_learning_rate": 1.0, "public_key": ""}
    enter(records.Task.model_construct(task_id="task", node_id="server", members=members, **terms))
    local = model(records.LocalModel, "", 1, role="local")
    for number in range(1, rounds + 2):
        lost = clients[(number - 2) % len(clients)]
        accounts = {"included": [client for client in clients if client != lost], "excluded": {lost: "unreachable"}}
        accounts["membership"] = 0
        cohort = clients if number <= rounds else []
        block = enter(model(records.GlobalModel, "server", number, role="global", cohort=cohort, **accounts))
        if number > 1:
            report.add(
                Location(number - 1, block).suspicion("transfer-failed", lost, f"The model of {lost} did not arrive.")
            )
        for client in cohort:
            enter(
                local.model_copy(
                    update={"node_id": client, "round_id": number, "sha256": digest(len(timeline.entries))}
                )
            )
    report.checked["blocks"] = len(timeline.entries)
    return timeline, report


def digest(number):
    return hashlib.sha256(b"%d" % number).hexdigest()
