"""Turns a traffic attack into a tap that is shown its victims' links, and no others."""

from collections.abc import Callable
from typing import Any

from fedwitness.fl_nodes.hooks import Report
from fedwitness.interceptor.actions import Action, Delay, Forward, Modify
from fedwitness.interceptor.taps import Chunk, Selector, Tap

from .base import TRAFFIC_HOOKS, Context, overridden
from .campaign import Campaign


def tap_for(campaign: Campaign, server_id: str, current_round: Callable[[], int], report: Report) -> Tap:
    """`current_round` is the experiment's clock. A real eavesdropper would have to count rounds itself."""
    # The node that wants a model calls: the server for an upload, the client for a download.
    links = set()
    if campaign.direction != "download":
        links |= {(server_id, client) for client in campaign.clients}
    if campaign.direction != "upload":
        links |= {(client, server_id) for client in campaign.clients}
    hooks = overridden(campaign.attack, TRAFFIC_HOOKS)
    return Tap(
        _Decider(campaign, server_id, current_round, report),
        requests=Selector(links if "attack_request" in hooks else ()),
        replies=Selector(links if "attack_reply" in hooks else ()),
    )


class _Decider:
    def __init__(self, campaign: Campaign, server_id: str, current_round: Callable[[], int], report: Report) -> None:
        self._campaign = campaign
        self._server_id = server_id
        self._current_round = current_round
        self._report = report
        self._round_id = 0
        self._contexts: dict[tuple[str, str], Context] = {}
        self._reported: set[tuple[str, str]] = set()

    def __call__(self, chunk: Chunk, state: dict[Any, Any]) -> Action:
        campaign, round_id = self._campaign, self._current_round()
        if not campaign.is_active(round_id):
            return Forward()
        if round_id != self._round_id:
            self._round_id, self._contexts, self._reported = round_id, {}, set()
        flow = chunk.flow
        client, transfer = (flow.callee, "upload") if flow.caller == self._server_id else (flow.caller, "download")
        if (client, transfer) not in self._contexts:
            rng = campaign.rng(round_id, client, transfer)
            self._contexts[client, transfer] = Context(round_id, client, campaign.clients, rng, state, campaign.extra)
        action = campaign.call(f"attack_{chunk.direction}", chunk, self._contexts[client, transfer], _action)
        name = "read" if action in (Forward(), Modify(chunk.data), Delay(0)) else type(action).__name__.lower()
        if (client, name) not in self._reported:
            self._reported.add((client, name))
            self._report("act", attack=campaign.index, round_id=round_id, node_id=client, action=name)
        return action


def _action(result: object) -> Action:
    if not isinstance(result, Action):
        raise TypeError(f"it must return Forward(), Drop(), Reset(), Delay() or Modify(), not {result!r:.60}")
    return result
