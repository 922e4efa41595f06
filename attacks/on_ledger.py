"""Runs the attacks by the ledger's operator: on what its gateway shows, and on what its file keeps."""

import copy
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fedwitness.chaincode.envelope import Envelope
from fedwitness.chaincode.records import Parameters
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.ledger_gateway.embedded.rewriting import rewrite_ledger
from fedwitness.ledger_gateway.identity import Signer

from .base import Context, overridden
from .campaign import AttackFailed, Campaign
from .checks import require


class GatewayAttacks:
    """Runs the gateway's hooks on its threads. An error would reach only one caller, so it goes to `fail`."""

    def __init__(
        self, campaigns: Sequence[Campaign], server: Signer, emit: Emit, fail: Callable[[Exception], None]
    ) -> None:
        self._campaigns: list[tuple[Campaign, dict[Any, Any]]] = [(campaign, {}) for campaign in campaigns]
        self._server = server
        self._emit = emit
        self._fail = fail
        self._lock = threading.Lock()

    def show(self, reader: str, envelope: Envelope) -> Envelope | None:
        """Return what the reader gets in place of this record, if anything."""
        fields, server_id = envelope["fields"], self._server.node_id
        ends = {reader, fields["node_id"]}
        # A worker reads a secure round's requests once for all its clients, so none can be hidden from just one.
        is_request = fields["node_id"] == server_id and "phase" in fields
        if len(ends) != 2 or server_id not in ends or is_request:
            return envelope
        (victim,) = ends - {server_id}
        try:
            with self._lock:
                if not self._is_shown(victim, fields):
                    return None
                return self._with_other_settings(victim, envelope) if victim in fields.get("cohort", ()) else envelope
        except AttackFailed as error:
            self._fail(error)
            return None

    def _with_other_settings(self, victim: str, envelope: Envelope) -> Envelope:
        """Run `attack_shown_settings`. The server colludes with the operator, and signs the second record."""
        fields = envelope["fields"]
        shown = settings = Hyperparameters.read(fields["hyperparameters"])
        for campaign, context in self._contexts("attack_shown_settings", victim, fields["round_id"]):
            before, shown = shown, campaign.call("attack_shown_settings", shown, context, _as_settings)
            if shown != before:
                campaign.report_act(self._emit, context.round_id, victim, "shown-settings")
        if shown == settings:
            return envelope
        second = fields | {"hyperparameters": shown.published()}
        return self._server.seal(envelope["ledger_id"], envelope["method"], second)

    def _is_shown(self, victim: str, fields: dict[str, Any]) -> bool:
        for campaign, context in self._contexts("attack_showing", victim, fields["round_id"]):
            if not campaign.call("attack_showing", copy.deepcopy(fields), context, partial(require, bool)):
                campaign.report_act(self._emit, context.round_id, victim, "showing")
                return False
        return True

    def _contexts(self, hook: str, victim: str, round_id: int) -> Iterator[tuple[Campaign, Context]]:
        for campaign, state in self._campaigns:
            if campaign.reaches(victim) and campaign.is_active(round_id) and overridden(campaign.attack, (hook,)):
                yield campaign, campaign.context(round_id, victim, hook, state, self._emit)


def _as_settings(result: object) -> Hyperparameters:
    settings = require(Hyperparameters, result)
    TypeAdapter(Parameters).validate_python(settings.published())
    return settings


def rewrite_history(campaigns: Sequence[Campaign], ledger: Path, writer: Signer, emit: Emit) -> None:
    """Run `attack_history`. A hook is given the records of its rounds, each as its fields with its `method`."""

    def edit(envelopes: list[Envelope]) -> list[Envelope]:
        for campaign in campaigns:
            places = [n for n, envelope in enumerate(envelopes) if campaign.is_active(_round_of(envelope))]
            if not places:
                continue
            start, end = places[0], places[-1] + 1
            signed = {_key(_shown(envelope)): envelope for envelope in envelopes[start:end]}
            context = campaign.context(campaign.from_round, writer.node_id, "attack_history", {}, emit)
            shown = [_shown(envelope) for envelope in envelopes[start:end]]
            kept = campaign.call("attack_history", shown, context, partial(_as_signed, signed))
            if kept != envelopes[start:end]:
                campaign.report_act(emit, campaign.from_round, writer.node_id, "history")
            envelopes = envelopes[:start] + kept + envelopes[end:]
        return envelopes

    rewrite_ledger(ledger, writer, edit)


def _round_of(envelope: Envelope) -> int:
    """Return a record's round. The final model and the finish open none, so they count with the last."""
    fields = envelope["fields"]
    is_end = envelope["method"] == "taskFinish" or fields.get("cohort") == []
    return int(fields.get("round_id", 0) - is_end)


def _shown(envelope: Envelope) -> dict[str, Any]:
    return {"method": envelope["method"], **copy.deepcopy(envelope["fields"])}


def _key(record: object) -> str:
    return json.dumps(record, sort_keys=True)


def _as_signed(signed: dict[str, Envelope], result: object) -> list[Envelope]:
    keys = [_key(record) for record in require(list, result)]
    if not signed.keys() >= set(keys):
        raise ValueError("an operator has no node's key: it can leave out, repeat or move records, but not change one")
    return [signed[key] for key in keys]
