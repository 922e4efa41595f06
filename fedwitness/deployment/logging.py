"""Writes a deployed node's events to its log."""

from collections.abc import Mapping

from fedwitness.chaincode import records
from fedwitness.fl_nodes import events, silo_scores
from fedwitness.fl_nodes.data.notes import counted
from fedwitness.fl_nodes.events import Event

from ..runs.results import format_number
from .enrolment import fingerprint
from .status import Status

_MOST_NAMED = 50
_PHASES = {
    "roster": "asks for the masked updates",
    "masked": "publishes its masked update",
    "sum": "publishes the masked sum",
    "confirm": "confirms the sum",
    "unmask": "asks the clients to unmask the sum",
    "open": "unmasks the sum",
    "recover": "asks for shares of the missing seeds",
    "shares": "gives its shares of the missing seeds",
}
_NEEDS_NEW_TASK = "If that goes on, start a new task with"
_REFUSAL_ADVICE = {
    "not-a-peer": ". The roster has a member that its `peers` do not list, and its log says which",
    "out-of-range": f". Its update is too large for a sum. {_NEEDS_NEW_TASK} a higher secure_aggregation.clip",
    "too-coarse": f". Rounding would erase its update. {_NEEDS_NEW_TASK} a lower secure_aggregation.clip",
}


def describe_protection(task: records.Task) -> str:
    """Say what the task's server gets from each client."""
    if not (terms := task.secure):
        return "the task has no secure aggregation: the server gets each client's own model, and the ledger its figures"
    groups = f", in {terms.groups} groups" if terms.groups > 1 else ""
    return f"the task has secure aggregation: only sums of at least {terms.min_clients} clients are opened{groups}"


def describe_members(keys: Mapping[str, str]) -> str:
    named = [f"{client} ({fingerprint(keys[client])})" for client in records.in_node_order(keys)[:_MOST_NAMED]]
    more = f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
    return f"the task's clients are {', '.join(named)}{more}"


def log_event(event: Event, status: Status, metric: str) -> None:
    """Log the event, count it, and keep the health check's round current. `metric` is the objective's own metric."""
    status.metrics.observe(event)
    match event:
        case events.ModelFound() | events.GlobalModelPublished() | events.LocalModelPublished() | events.Resumed():
            status.round_id = event.round_id
        case events.DataRead():
            for note in event.notes:
                status.log(f"data: {note}")
        case events.RoundScored():
            outcome = f"closed with {len(event.included)} models" if event.round else "the model that it starts from"
            outcome += ", too few to change the model" if event.skipped == "too-few-clients" else ""
            status.log(f"round {event.round}: {outcome}{_score_in_words(event, metric)}")
        case events.RowsOffered(rows=0):
            status.log(f"it takes no part in scoring the task's models, as {event.why_none}")
        case events.RowsOffered():
            status.log(f"it helps to score the task's models, on {counted(event.rows, 'held-out row')}")
    if message := _message(event):
        status.log(f"round {vars(event)['round_id']}: {message}")


def _score_in_words(event: events.RoundScored, metric: str) -> str:
    name, where = metric, ""
    if event.rows and event.silos:
        name, where = silo_scores.figure_name(metric), f" {silo_scores.measured_on(event.rows, event.silos)}"
    return "" if (score := event.score(name)) is None else f", {name} {format_number(score)}{where}"


def _message(event: Event) -> str | None:
    """Describe an event of a round in words, if it is worth a line."""
    match event:
        case events.CommittedAnew():
            return "its samples, code, platform or key have changed, so it has committed anew, from this round on"
        case events.Resumed():
            return "it goes on from the ledger"
        case events.LocalModelPublished():
            return f"publishes its model {event.sha256[:12]}"
        case events.GlobalModelPublished() if event.cohort:
            return f"opens it for {event.cohort} clients, with the model {event.sha256[:12]}"
        case events.FetchStarted(is_retry=False):
            return f"fetches {event.size} bytes from {event.holder}"
        case events.FetchRetrying():
            return f"{event.node_id}: {event.detail}. It keeps trying while the round lasts."
        case events.ClientExcluded():
            return f"leaves out {event.node_id} as {event.reason}: {event.detail}"
        case events.ClientDeclined():
            return f"declines, as {event.detail}"
        case events.AdmissionNoticed():
            return f"the server has admitted {event.node_id} ({fingerprint(event.public_key)})"
        case events.KeyPublished():
            return "has trained, and publishes its key"
        case events.PhasePublished() if event.phase in _PHASES:
            return _PHASES[event.phase] + (f" (group {event.group})" if event.group else "")
        case events.UpdateClipped():
            return f"secure_aggregation.clip has cut {event.values} values of its update"
        case events.ClientWithdrew():
            return f"withdraws from the sum as {event.reason}: {event.detail}"
        case events.RefusalNoticed():
            return f"{event.node_id} refuses as {event.reason}{_REFUSAL_ADVICE.get(event.reason, '')}"
        case events.ScoreGiven():
            return f"refuses to score its model: {event.why_refused}" if event.why_refused else "scores its model"
        case events.ScoreMissing():
            return f"its model has no score, since {event.why}"
        case events.FetchRerouted():
            return f"got the model of {event.node_id} through {event.mirror}"
        case events.WitnessesCalled():
            return f"calls {', '.join(event.witnesses)} as witnesses for the file of {event.node_id}"
        case events.WitnessReported():
            advice = f". To try, it needs {event.holder} in its `witness_for`" if event.outcome == "abstained" else ""
            return f"as a witness for the file of {event.holder}, it reports {event.outcome}{advice}"
        case events.StateNotSaved():
            return f"it could not go on after a restart, as it cannot store what a plug-in remembers: {event.why}"
        case events.AwaitingClients():
            return f"still waits for {', '.join(event.clients)}"
        case events.ExclusionNoticed(reason="unreachable" | "fetch-timeout"):
            return f"the server left it out as {event.reason}. Can it reach this client's address?"
        case events.ExclusionNoticed():
            return f"the server left it out as {event.reason}"
        case events.RoundSkipped():
            return f"the model stays as it was: {event.why}"
    return None
