"""`metadataPublish` with the role `global`: the server closes one round and opens the next."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ..fields import (
    MAX_MEMBERS,
    RULE_REASONS,
    UNREAD,
    Accuracy,
    ClientCount,
    Digest,
    Exclusion,
    Name,
    Nodes,
    digest_of,
    in_node_order,
    optional,
)
from ..refusal import Refusal
from ..state import Parts, TaskState
from .base import RecordType, Transaction
from .round_record import ModelRecord, inputs_digest, require_named_by_digest, store_in_round
from .scoring import SiloScore


class GlobalModel(ModelRecord):
    """The model that opens round `round_id` for the clients in `cohort`. With no cohort, it is the final model.

    `included` and `excluded` account for each client in the cohort of the round before. `membership` is the
    number of admissions and removals so far.
    """

    role: Literal["global"]
    min_clients: ClientCount
    membership: Annotated[int, Field(ge=0, le=2 * MAX_MEMBERS)]
    cohort: Nodes
    included: Nodes
    excluded: Annotated[dict[Name, Exclusion], Field(max_length=MAX_MEMBERS)]
    inputs_sha256: Digest
    skipped: Literal["too-few-clients", "by-rule"] | None
    root_sha256: Digest | None = None
    #: The digest of the file of scores that rules computed on the server's data. An audit reads those, not the data.
    scores_sha256: Digest | None = optional()
    favoured: Nodes = optional([])
    #: The lower median of the usable models' test accuracies, which no single client decides. From rules version 2.
    median_test_accuracy: Accuracy | None = optional()
    #: Under secure aggregation, the digest of the records that ended the last round's groups.
    results_sha256: Digest | None = optional()
    #: This model's score at the silos, if they were asked for one.
    silo_score: SiloScore | None = optional()
    #: The digest of the request for that score and, if it has figures, of the replies.
    score_inputs_sha256: Digest | None = optional()
    #: Whether a withdrawal ends the task here. It is signed, so that no ledger can put the withdrawal later.
    on_withdrawal: bool = optional(False)

    @property
    def usable(self) -> list[str]:
        """The clients whose models reached the server and fitted the task, whatever it then did with them."""
        kept_out = (
            client for client, why in self.excluded.items() if why.startswith((*RULE_REASONS, "too-few-clients"))
        )
        return in_node_order([*self.included, *kept_out])


class GlobalModelType(RecordType[GlobalModel]):
    """Reads the last round's answers and scores, and the cohort's membership. Writes the new round's keys."""

    method = "metadataPublish"
    schema = GlobalModel

    def matches(self, fields: dict[str, Any]) -> bool:
        return fields.get("role") == "global"

    def keys_read(self, record: GlobalModel) -> list[Parts]:
        round_id, server = record.round_id, record.node_id
        answered = [*record.included, *(client for client, why in record.excluded.items() if why not in UNREAD)]
        keys: list[Parts] = [("join", server), ("round", round_id)]
        keys += [("record", round_id - 1, signer) for signer in (server, *answered) if round_id > 1]
        keys += [(kind, client) for client in record.cohort for kind in ("member", "removed")]
        return [*keys, ("change", record.membership + 1)]

    def apply(self, task: TaskState, record: GlobalModel, transaction: Transaction) -> None:
        require_named_by_digest(record)
        task.require_owner(record.node_id)
        task.require_joined(record.node_id)
        if task.get("round", record.round_id) is not None:
            raise Refusal("conflict", f"round {record.round_id} has a global model already")
        if record.min_clients != task.rules["min_clients"]:
            raise Refusal("malformed", "min_clients differs from the task's")
        for nodes in record.cohort, record.included:
            if nodes != in_node_order(set(nodes)):
                raise Refusal("malformed", "cohort and included must list each node once, in node order")
        if record.round_id > task.rules["rounds"] and record.cohort:
            raise Refusal("stop-rule", f"the task has only {task.rules['rounds']} rounds")
        if record.on_withdrawal and (record.cohort or not task.get("withdrawal", 1)):
            raise Refusal("stop-rule", "only a final model can end a task on a withdrawal, and only after one")

        last_task, without = _task_of_last_round(task, record)
        last = _require_last_round(last_task, record)
        _require_cohort_accounted_for(last_task, record, last["cohort"], without, "secure" in task.rules)
        _require_results(task, record)
        _require_scores_read(task, record)
        removed = _removals_taking_effect(task, last["membership"] if last_task is task else 0, record.membership)
        for node_id in record.cohort:
            gone = node_id in removed or task.get("removed", node_id)
            if gone or node_id == record.node_id or task.get("member", node_id) is None:
                raise Refusal("not-a-member", f"{node_id} is in the cohort but is not a client of this task")

        for node_id in sorted(removed):
            task.put("removed", node_id, value=record.round_id)
        for node_id in record.cohort:
            task.put("seat", record.round_id, node_id, value=True)
        opened = {"sha256": record.sha256, "final": not record.cohort}
        if "secure" in task.rules:
            opened["tx_id"] = transaction.tx_id
        task.put("round", record.round_id, value=opened)
        store_in_round(task, record.round_id, transaction)


def results_digest(tx_ids: Sequence[str]) -> str:
    """Return the digest of a secure round's results, in the order of their groups."""
    return digest_of(list(tx_ids))


def _require_results(task: TaskState, record: GlobalModel) -> None:
    due = None
    if "secure" in task.rules and record.round_id > 1:
        keys = [("result", record.round_id - 1, group) for group in range(task.rules["secure"]["groups"])]
        task.prefetch(*keys)
        if None in (results := [task.get(*key) for key in keys]):
            raise Refusal("unaccounted", f"group {results.index(None)} has no result in round {record.round_id - 1}")
        due = results_digest(results)
    if record.results_sha256 != due:
        raise Refusal("unaccounted", "the server read other results than those on the ledger")


def _require_scores_read(task: TaskState, record: GlobalModel) -> None:
    """Require the very records that its score rests on. Without them, the audit would blame the server.

    A score has figures only if every silo has replied, so no late reply can void this record.
    """
    if record.score_inputs_sha256 is None:
        return
    read = {}
    if request := task.get("scoring", record.round_id - 1, "request"):
        silos = request["envelope"]["fields"]["silos"] if record.silo_score and record.silo_score.figures else []
        task.prefetch(*(("score", record.round_id - 1, silo) for silo in silos))
        read = {record.node_id: request, **{silo: task.get("score", record.round_id - 1, silo) for silo in silos}}
    if record.score_inputs_sha256 != inputs_digest({node: one["tx_id"] for node, one in read.items() if one}):
        raise Refusal("unaccounted", "the server read other scores than those on the ledger")


def _task_of_last_round(task: TaskState, record: GlobalModel) -> tuple[TaskState, list[str]]:
    """Return the task that holds the round which `record` closes, and the clients that a repair leaves out."""
    repaired = task.rules.get("repaired_round")
    if repaired is None or record.round_id > repaired + 1:
        return task, []
    if record.round_id <= repaired:
        raise Refusal("closed-round", f"this repair goes on after round {repaired}")
    parent = task.get("task")["fields"]["parent"]
    return task.of(parent["task_id"]), parent["without"]


def _require_last_round(task: TaskState, record: GlobalModel) -> dict[str, Any]:
    """Return the fields of the global model that `record` follows."""
    if record.round_id == 1:
        parent = task.rules["parent"]
        if record.base_sha256 != parent or parent not in (None, record.sha256):
            raise Refusal("wrong-base", "the first global model is its parent's, or else has no base")
        if task.rules.get("fresh") not in (None, record.sha256):
            raise Refusal("wrong-base", "the first global model is not the fresh one that the task declares")
        return {"cohort": [], "membership": 0}
    stored = task.get("record", record.round_id - 1, record.node_id)
    if stored is None:
        raise Refusal("future-round", f"round {record.round_id - 1} has not opened")
    last: dict[str, Any] = stored["envelope"]["fields"]
    if not last["cohort"]:
        raise Refusal("finished", f"the global model of round {record.round_id - 1} was the final one")
    if record.base_sha256 != last["sha256"]:
        raise Refusal("wrong-base", f"the base is not the global model of round {record.round_id - 1}")
    return last


def _require_cohort_accounted_for(
    task: TaskState, record: GlobalModel, last_cohort: list[str], without: list[str], is_secure: bool
) -> None:
    if in_node_order([*record.included, *record.excluded]) != last_cohort:
        raise Refusal("unaccounted", "each member of the last cohort must be either included or excluded")
    if {node_id for node_id, why in record.excluded.items() if why == "removed"} != {*without} & {*last_cohort}:
        raise Refusal("unaccounted", "the clients excluded as removed must be those that the repair names")
    answers, offer = {}, "maskKey" if is_secure else "metadataPublish"
    for node_id in last_cohort:
        reason = record.excluded.get(node_id)
        # An absent client's key is not read, so its late record cannot void the close.
        if reason in UNREAD:
            continue
        stored = task.get("record", record.round_id - 1, node_id)
        method = "roundDecline" if reason == "declined" else offer
        if stored is None or stored["envelope"]["method"] != method:
            raise Refusal("unaccounted", f"{node_id} has no {method} in round {record.round_id - 1}")
        answers[node_id] = stored["tx_id"]
    if record.inputs_sha256 != inputs_digest(answers):
        raise Refusal("unaccounted", "the server read other answers than those on the ledger")


def _removals_taking_effect(task: TaskState, before: int, now: int) -> set[str]:
    changes = [task.get("change", sequence) for sequence in range(before + 1, now + 1)]
    if now < before or None in changes or task.get("change", now + 1) is not None:
        raise Refusal("stale-membership", "membership is not the number of changes on the ledger")
    return {change["fields"]["member_id"] for change in changes if change["method"] == "nodeRemove"}
