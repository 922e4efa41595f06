"""The contract's read-only methods. Only a task's members may call them."""

import json
from collections.abc import Callable
from itertools import takewhile
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import Field

from . import records
from .envelope import Envelope, Identity
from .refusal import Refusal, parse
from .state import Parts, State, TaskState, membership_keys
from .transactions.survey import SurveyStep
from .transactions.withdrawal import withdrawals_in

PAGE_SIZE = 1000
# A confirmation grows with the floor, so that a thousand of them may not fit in one reply.
PAGE_BYTES = 8 * 2**20
_ROLE_OF_METHOD = {"witnessCall": "call", "witnessReport": "report", "scoreRequest": "scoring", "scoreReply": "score"}
_KEY_OF_ROLE: dict[str | None, str] = {"request": "phase", "reply": "phase"}
_KEY_OF_ROLE.update({role: role for role in _ROLE_OF_METHOD.values()})
# These span several kinds of key, so they can only follow the blocks.
_Followed = Literal["global-or-call", "global-or-call-or-scoring"]


class TaskQuery(records.Strict):
    """The parameters of `taskGet`, and the base of every query's."""

    task_id: records.Name


class NodeQuery(TaskQuery):
    """The parameters of `nodeGet`."""

    node_id: records.Name


class DataQuery(NodeQuery):
    """The parameters of `dataGet`, which returns a node's address.

    Without a round, a client may ask only for its own address or the owner's.
    """

    round_id: records.RoundId | None = None


class MetadataQuery(TaskQuery):
    """The parameters of `metadataGet`: filters, and the bookmark that the last page returned."""

    round_id: records.RoundId | None = None
    node_id: records.Name | None = None
    #: Without one, it asks for `global` and `local`. `request` and `reply` are secure aggregation's, and `call` and
    #: `report` the witnesses'. `scoring` is the request for the silos' scores, and `score` a reply to it.
    role: Literal["global", "local", "request", "reply", "call", "report", "scoring", "score", _Followed] | None = None
    group: Annotated[int, Field(ge=0, lt=records.MAX_GROUPS)] | None = None
    step: Annotated[int, Field(ge=1, le=1000)] | None = None
    bookmark: records.Text | None = None

    def matches(self, envelope: Envelope) -> bool:
        """Whether the query asks for this transaction. A key and a decline count as local answers."""
        fields = envelope["fields"]
        return (
            _role_of(envelope) in (self.role or "global-or-local").split("-or-")
            and fields["task_id"] == self.task_id
            and self.round_id in (None, fields["round_id"])
            and self.node_id in (None, fields["node_id"])
            and self.group in (None, fields.get("group"))
            and self.step in (None, fields.get("step"))
        )


class SurveyQuery(TaskQuery):
    """The parameters of `surveyGet`, which returns a survey's opening, or else the answers of `silos` to a `step`."""

    step: SurveyStep | None = None
    silos: Annotated[list[records.Name], Field(max_length=records.MAX_SUMMED)] = Field(default_factory=list)


def _role_of(envelope: Envelope) -> str | None:
    method, fields = envelope["method"], envelope["fields"]
    if method in _ROLE_OF_METHOD:
        return _ROLE_OF_METHOD[method]
    if method == "roundPhase":
        return "reply" if "request_tx_id" in fields else "request"
    return fields.get("role", "local") if method in ("metadataPublish", "maskKey", "roundDecline") else None


def _task_get(task: TaskState, query: TaskQuery, caller: str) -> dict[str, Any]:
    return {
        "task": task.get("task"),
        "changes": [change for _, change in task.scan("change")],
        "finish": task.get("finish"),
    }


def _end_get(task: TaskState, query: TaskQuery, caller: str) -> dict[str, Any]:
    return {"withdrawals": withdrawals_in(task), "finish": task.get("finish")}


def _node_get(task: TaskState, query: NodeQuery, caller: str) -> dict[str, Any]:
    moves = task.moves_of(query.node_id)
    return {"join": task.get("join", query.node_id)} | ({"moves": moves} if moves else {})


def _metadata_get(task: TaskState, query: MetadataQuery, caller: str) -> dict[str, Any]:
    node_id = query.node_id or (task.rules["owner"] if query.role == "global" else None)
    if query.role in get_args(_Followed):
        raise Refusal("malformed", f"the role {query.role} needs after_block")
    bookmark, kind = None, _KEY_OF_ROLE.get(query.role, "record")
    if query.round_id and node_id and kind == "record":
        found = [task.get("record", query.round_id, node_id)]
    else:
        place = takewhile(lambda part: part is not None, (query.round_id, query.group, query.step))
        prefix = kind, *cast(Parts, place)
        found, size = [], 0
        for key, stored in task.scan(*prefix, after=query.bookmark or ""):
            found.append(stored)
            size += len(json.dumps(stored)) if kind == "phase" else 0
            if len(found) == PAGE_SIZE or size >= PAGE_BYTES:
                bookmark = key
                break
    envelopes = [stored["envelope"] for stored in found if stored]
    return {"records": list(filter(query.matches, envelopes)), "bookmark": bookmark}


def _data_get(task: TaskState, query: DataQuery, caller: str) -> dict[str, Any]:
    owner = task.rules["owner"]
    if query.round_id is None:
        if query.node_id not in (owner, caller):
            task.require_owner(caller)
    elif query.node_id != owner and caller not in (owner, query.node_id):
        raise Refusal("no-right", f"only {owner} may fetch the models of {query.node_id}")
    elif (
        not (stored := task.get("record", query.round_id, query.node_id))
        or stored["envelope"]["method"] == "roundDecline"
    ):
        raise Refusal("no-model", f"{query.node_id} published no model in round {query.round_id}")
    private = task.get_address(query.node_id)
    if private is None:
        raise Refusal("no-address", f"this ledger does not hold the address of {query.node_id}")
    return {"address": private["address"]}


def _survey_get(task: TaskState, query: SurveyQuery, caller: str) -> dict[str, Any]:
    if query.step is None:
        return {"survey": task.get("survey")}
    found, size = [], 0
    for envelope in filter(None, (task.get(query.step, silo) for silo in query.silos)):
        found.append(envelope)
        if (size := size + len(json.dumps(envelope))) >= PAGE_BYTES:
            break
    return {"records": found, "has_more": size >= PAGE_BYTES}


QUERIES: dict[str, tuple[type[TaskQuery], Callable[[TaskState, Any, str], dict[str, Any]]]] = {
    "taskGet": (TaskQuery, _task_get),
    "endGet": (TaskQuery, _end_get),
    "nodeGet": (NodeQuery, _node_get),
    "metadataGet": (MetadataQuery, _metadata_get),
    "dataGet": (DataQuery, _data_get),
    "surveyGet": (SurveyQuery, _survey_get),
}


def evaluate(state: State, method: str, params: Any, caller: Identity) -> dict[str, Any]:
    """Answer a query for `caller`. Raises `Refusal` unless the caller is a member of the task."""
    if method not in QUERIES:
        raise Refusal("malformed", f"{method!r} is not a query")
    shape, answer = QUERIES[method]
    query = parse(shape, params)
    task = TaskState(state, query.task_id)
    task.prefetch(*membership_keys(caller.node_id))
    task.require_member(caller)
    return answer(task, query, caller.node_id)
