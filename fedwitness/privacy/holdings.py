"""Decides which of a run's files each observer holds, and whether it can read the ledger."""

from dataclasses import dataclass

from fedwitness.attacks.privacy.base import PrivacyAttack
from fedwitness.fl_nodes.exchange.store import ModelStore

from ..evidence_folder.selection import Selection
from ..runs.timeline import Timeline

_SENT_BY_CLIENTS = ("local-model", "client-payload", "masked-vector", "disputed-vector")


@dataclass(frozen=True)
class Holdings:
    """What one observer has of a run. `files` are digests."""

    files: frozenset[str]
    reads_ledger: bool = False
    #: Whether it sees who sends a file to the server.
    sees_senders: bool = False


def holdings_of(attack: PrivacyAttack, timeline: Timeline, *, tls: bool) -> Holdings:
    """Return what the attack's observer holds once the run is over."""
    named, task = Selection(timeline.entries).files, timeline.task
    store = ModelStore(timeline.folder.nodes, task.node_id)
    stored = frozenset(sha256 for sha256 in named if store.path(sha256).is_file())
    opening = [one.global_record.record for one in timeline.rounds]
    closing = [one.closing_record.record for one in timeline.rounds if one.closing_record]
    frozen = {task.model.frozen.sha256} if task.model.frozen else set()
    global_models = frozenset(frozen | {record.sha256 for record in (*opening, *closing)})
    payloads = {record.payload.sha256 for record in opening if record.payload}
    match attack.observer:
        case "server":
            return Holdings(stored, reads_ledger=True)
        case "auditor":
            held = (sha256 for sha256, file in named.items() if attack.with_local_models or file.is_held_by_default)
            return Holdings(frozenset(held), reads_ledger=True)
        case "member":  # The server hands these to any member that asks.
            return Holdings(global_models | payloads, reads_ledger=True)
        case "global-models":
            return Holdings(global_models)
        case "eavesdropper" if not tls:  # The gateway always uses TLS. Under `serve`, clients fetch the final model.
            local = {signed.record.sha256 for one in timeline.rounds for signed in one.models.values()}
            uploaded = stored & (local | {sha256 for sha256, file in named.items() if file.kind in _SENT_BY_CLIENTS})
            return Holdings(uploaded | global_models | payloads, sees_senders=True)
        case _:
            return Holdings(frozenset())
