"""Turns a traffic attack into taps that are shown its victims' links, and no others."""

import threading
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.interceptor.actions import Action, Delay, Forward, Modify
from fedwitness.interceptor.taps import Chunk, Direction, Flow, PacketTap, Selector, Tap

from .base import PACKET_HOOKS, Context, Knowledge, overridden
from .campaign import Campaign

# As in FADO, whose attacks count on not being shown handshakes and acknowledgements.
SMALLEST_PACKET_SHOWN = 501


@dataclass(frozen=True)
class Ends:
    """The names of the nodes, as the two ends of a flow give them."""

    server: str
    clients: Set[str]
    gateways: Set[str]


class TrafficAttack:
    """One attack on traffic. It is told `current_round`, where a real eavesdropper would have to count."""

    def __init__(self, campaign: Campaign, ends: Ends, current_round: Callable[[], int], emit: Emit) -> None:
        self.campaign = campaign
        self._ends = ends
        self._current_round = current_round
        self._emit = emit
        self._state: dict[Any, Any] = {}
        self._one_hook_at_a_time = threading.Lock()
        self._round_id = 0
        self._contexts: dict[tuple[str, str], Context] = {}
        self._reported: set[tuple[str, str]] = set()

    @property
    def taps(self) -> list[Tap]:
        requests, replies = (
            self._selector if overridden(self.campaign.attack, (hook,)) else Selector()
            for hook in ("attack_request", "attack_reply")
        )
        return [Tap(self._decide, requests, replies)]

    @property
    def packet_taps(self) -> list[PacketTap]:
        return (
            [PacketTap(self._decide_packet, self._selector)] if overridden(self.campaign.attack, PACKET_HOOKS) else []
        )

    def store_state_in(self, state_folder: StateFolder) -> None:
        parts = self.campaign.parts(self._state)
        self._state_store = StateStore(state_folder, f"interceptor-{self.campaign.index}", parts)

    def close_round(self, round_id: int) -> None:
        with self._one_hook_at_a_time:
            self._state_store.recall(round_id + 1)
            self._state_store.keep(round_id)

    def open_round(self, round_id: int, known: Knowledge) -> None:
        campaign = self.campaign
        with self._one_hook_at_a_time:
            seed_libraries(campaign.rng(round_id, self._ends.server, "attack_round/libraries"))
            context = campaign.context(round_id, self._ends.server, "attack_round", self._state, self._emit)
            campaign.call("attack_round", known, context, lambda result: None)

    @property
    def _selector(self) -> Selector:
        # The node that wants a model calls: the server for an upload, the client for a download.
        victims, server, clients = self.campaign.targets, {self._ends.server}, self._ends.clients
        upload, download = (server, victims), (victims, server)
        links: dict[str, list[tuple[Set[str], Set[str]]]] = {
            "upload": [upload],
            "download": [download],
            "both": [upload, download],
            "all": [upload, download, (clients, victims), (victims, clients)],
            "ledger": [(victims, self._ends.gateways)],
        }
        return Selector(links[self.campaign.direction])

    def _decide(self, chunk: Chunk, _: object) -> Action:
        with self._one_hook_at_a_time:
            if (context := self._context(chunk.flow)) is None:
                return Forward()
            action = self.campaign.call(f"attack_{chunk.direction}", chunk, context, _action)
            is_idle = isinstance(action, Forward) or action in (Modify(chunk.data), Delay(0))
            self._report_once(context, "read" if is_idle else type(action).__name__.lower())
            return action

    def _decide_packet(self, flow: Flow, direction: Direction, raw: bytes) -> bytes | None:
        from fedwitness.interceptor.packets.segments import through_scapy

        sender = flow.caller if direction == "request" else flow.callee
        hook = PACKET_HOOKS[sender not in self._ends.clients]
        with self._one_hook_at_a_time:
            is_shown = len(raw) >= SMALLEST_PACKET_SHOWN and overridden(self.campaign.attack, (hook,))
            if not is_shown or (context := self._context(flow)) is None:
                return raw
            result = self.campaign.guarded(
                hook, context, lambda: through_scapy(raw, getattr(self.campaign.attack, hook))
            )
            self._report_once(context, "drop" if result is None else "read" if result == raw else "modify")
            return result

    def _context(self, flow: Flow) -> Context | None:
        """Return the context of the flow's link, or None outside the attack's rounds."""
        campaign, round_id = self.campaign, self._current_round()
        if not campaign.is_active(round_id):
            return None
        if round_id != self._round_id:
            self._round_id, self._contexts, self._reported = round_id, {}, set()
        link = (flow.callee, "upload") if flow.callee in campaign.targets else (flow.caller, "download")
        if link not in self._contexts:
            self._contexts[link] = campaign.context(round_id, *link, self._state, self._emit)
        return self._contexts[link]

    def _report_once(self, context: Context, action: str) -> None:
        if (context.node_id, action) not in self._reported:
            self._reported.add((context.node_id, action))
            self.campaign.report_act(self._emit, context.round_id, context.node_id, action)


def _action(result: object) -> Action:
    if not isinstance(result, Action):
        raise TypeError(f"it must return Forward(), Drop(), Reset(), Delay() or Modify(), not {result!r:.60}")
    return result
