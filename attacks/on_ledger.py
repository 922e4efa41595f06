"""Puts attacks in the hands of the ledger's operator: what its gateway shows, and what its file keeps."""

import copy
import json
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode.envelope import Envelope
from fedwitness.fl_nodes.events import Emit
from fedwitness.ledger_gateway.embedded.rewriting import rewrite_ledger
from fedwitness.ledger_gateway.identity import Signer

from .campaign import AttackFailed, Campaign
from .checks import require


class GatewayAttacks:
    """Runs `attack_showing` on the gateway's threads. An error would reach only one caller, so it goes to `fail`."""

    def __init__(
        self, campaigns: Sequence[Campaign], server_id: str, emit: Emit, fail: Callable[[Exception], None]
    ) -> None:
        self._campaigns: list[tuple[Campaign, dict[Any, Any]]] = [(campaign, {}) for campaign in campaigns]
        self._server_id = server_id
        self._emit = emit
        self._fail = fail
        self._lock = threading.Lock()

    def shows(self, reader: str, envelope: Envelope) -> bool:
        fields = envelope["fields"]
        ends, round_id = {reader, fields["node_id"]}, fields["round_id"]
        if len(ends) != 2 or self._server_id not in ends:
            return True
        (victim,) = ends - {self._server_id}
        for campaign, state in self._campaigns:
            if victim in campaign.targets and campaign.is_active(round_id):
                context = campaign.context(round_id, victim, "attack_showing", state, self._emit)
                try:
                    with self._lock:
                        is_shown = campaign.call(
                            "attack_showing", copy.deepcopy(fields), context, partial(require, bool)
                        )
                except AttackFailed as error:
                    self._fail(error)
                    return False
                if not is_shown:
                    campaign.report_act(self._emit, round_id, victim, "showing")
                    return False
        return True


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
