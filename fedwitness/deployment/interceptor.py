"""Runs `fedwitness serve interceptor`: a relay with attacks on traffic, for nodes whose config names it."""

import asyncio

from fedwitness.attacks.base import CLIENT_HOOKS, OPERATOR_HOOKS, PACKET_HOOKS, SERVER_HOOKS, Attack, overridden
from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.on_traffic import Ends, TrafficAttack
from fedwitness.attacks.privacy.base import PrivacyAttack
from fedwitness.fl_nodes.events import AttackActed, Event
from fedwitness.interceptor.preamble import Upstream
from fedwitness.interceptor.relay import Relay
from fedwitness.ledger_gateway.transport.addresses import split_address
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting, at, suggestion
from ..plugins.experiments import ATTACK
from ..scenarios.schema import AttackEntry
from .config import InterceptorConfig
from .status import Status, own_listener

_NEED_MORE_THAN_FLOWS = (*CLIENT_HOOKS, *SERVER_HOOKS, *OPERATOR_HOOKS, *PACKET_HOOKS, "attack_round")


def serve_interceptor(config: InterceptorConfig, status: Status) -> None:
    """Relay until the process is stopped. It cannot read the ledger, so to its attacks it is always round 1."""
    if SERVER not in config.nodes:
        raise BadSetting("nodes", f"it must list {SERVER}, and each client")
    ends = Ends(SERVER, frozenset(config.nodes) - {SERVER}, frozenset())

    def log_act(event: Event) -> None:
        if isinstance(event, AttackActed):
            status.log(f"{config.attacks[event.attack].name}: {event.action} on the link of {event.node_id}")

    attacks = []
    for index, entry in enumerate(config.attacks):
        with at(f"attacks.{index}"):
            attacks.append(TrafficAttack(_campaign(index, entry, ends), ends, lambda: 1, log_act))
    upstreams = {name: Upstream(split_address(address), secret="") for name, address in config.nodes.items()}
    relay = Relay(own_listener(config), upstreams, [tap for attack in attacks for tap in attack.taps])
    status.serve_health()
    status.set_state("serving", f"It relays between {len(upstreams)} nodes at {config.address}.")
    asyncio.new_event_loop().run_until_complete(relay.serve())


def _campaign(index: int, entry: AttackEntry, ends: Ends) -> Campaign:
    """Build one attack. Raises `BadSetting` if it needs more than a relay can see."""
    attack: Attack = ATTACK.build(entry, Attack)
    links = entry.direction or attack.usual_links or "upload"
    is_passive = isinstance(attack, PrivacyAttack)
    if overridden(attack, _NEED_MORE_THAN_FLOWS) or attack.needs_plaintext or links == "ledger" or is_passive:
        raise BadSetting(
            "name", f"{entry.name} needs more than the encrypted flows between nodes. Use `fedwitness run`."
        )
    if keys := entry.model_fields_set & {"from_round", "to_round"}:
        raise BadSetting(min(keys), "an interceptor of its own does not know the rounds. Remove this key.")
    if entry.before_commitment:
        raise BadSetting("before_commitment", "an interceptor does not hold a client's samples. Remove this key.")
    if not isinstance(entry.clients, list):
        raise BadSetting("clients", "name them")
    victims = sorted(ends.clients) if entry.clients == ["all"] else entry.clients
    if unknown := set(victims) - ends.clients:
        raise BadSetting(
            "clients", f"{min(unknown)!r:.80} is no client in nodes. {suggestion(min(unknown), ends.clients)}"
        )
    return Campaign(index, entry.name, attack, tuple(victims), 1, 1, links, seed=0, extra={})
