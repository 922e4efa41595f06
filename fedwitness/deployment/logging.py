"""A node's events as lines of its log."""

from ..runs.journal import Event
from .status import Status


def tell(event: Event, status: Status) -> None:
    if not isinstance(typed := event["kind"], str):
        event = {"kind": typed.kind, **vars(typed)}
    if event["kind"] in ("metadataGet", "metadataPublish", "resumed"):
        status.round_id = event["round_id"]
    if event["kind"] == "data":
        for note in event["notes"]:
            status.log(f"data: {note}")
    if line := _line(event):
        status.log(f"round {event.get('round_id') or event['round']}: {line}")


def _line(event: Event) -> str | None:
    match event["kind"]:
        case "resumed":
            return "it goes on from the ledger"
        case "metadataPublish" if event["role"] == "local":
            return f"publishes its model {event['sha256'][:12]}"
        case "metadataPublish" if event["cohort"]:
            return f"opens it for {event['cohort']} clients, with the model {event['sha256'][:12]}"
        case "dataGet" if not event["is_retry"]:
            return f"fetches {event['size']} bytes from {event['holder']}"
        case "retry":
            return f"{event['node_id']}: {event['detail']}. It keeps trying while the round lasts."
        case "excluded":
            return f"leaves out {event['node_id']} as {event['reason']}: {event['detail']}"
        case "roundDecline":
            return f"declines, as {event['detail']}"
        case "rerouted":
            return f"got the model of {event['node_id']} through {event['mirror']}"
        case "forgotten":
            return f"it could not go on after a restart, as it cannot store what a plug-in remembers: {event['why']}"
        case "awaiting":
            return f"still waits for {', '.join(event['clients'])}"
        case "left-out":
            advice = (
                ". Can it reach this client's address?" if event["reason"] in ("unreachable", "fetch-timeout") else ""
            )
            return f"the server left it out as {event['reason']}{advice}"
        case "skip":
            return f"the model stays as it was: {event['why']}"
        case "round":
            score = "" if event["accuracy"] is None else f", accuracy {event['accuracy']:.4f}"
            return f"closed with {len(event['included'])} models{score}"
    return None
