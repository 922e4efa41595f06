"""Writes a deployed node's events to its log."""

from fedwitness.fl_nodes import events
from fedwitness.fl_nodes.events import Event

from ..runs.results import format_number
from .status import Status


def log_event(event: Event, status: Status, metric: str) -> None:
    """Log the event, and keep the round of the health check current. `metric` names the objective's own metric."""
    match event:
        case events.ModelFound() | events.GlobalModelPublished() | events.LocalModelPublished() | events.Resumed():
            status.round_id = event.round_id
        case events.DataRead():
            for note in event.notes:
                status.log(f"data: {note}")
        case events.RoundScored():
            outcome = f"closed with {len(event.included)} models" if event.round else "the model that it starts from"
            score = event.score(metric)
            status.log(f"round {event.round}: {outcome}{'' if score is None else f', {metric} {format_number(score)}'}")
    if message := _message(event):
        status.log(f"round {vars(event)['round_id']}: {message}")


def _message(event: Event) -> str | None:
    """Describe an event of a round in words, if it is worth a line."""
    match event:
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
        case events.FetchRerouted():
            return f"got the model of {event.node_id} through {event.mirror}"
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
