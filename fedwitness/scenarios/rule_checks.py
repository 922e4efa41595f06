"""Refuses, before training, rules that could not run or whose guarantee would not hold."""

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.defenses.averages import FedAvg
from fedwitness.fl_nodes.defenses.base import Aggregator, CannotRun, Defense, Rule, has_step, require_majority
from fedwitness.fl_nodes.defenses.privacy import ClientDp, ServerDp
from fedwitness.fl_nodes.defenses.reroute import Reroute
from fedwitness.fl_nodes.defenses.upsample import Upsample

from ..errors import BadSetting, at, suggestion
from ..plugins.experiments import METRIC, PARTITION
from ..plugins.files import guarded
from ..plugins.kind import Kind
from ..plugins.rules import AGGREGATOR, DEFENSE, SELECTOR, declaration
from ..settings.groups import PlugIn
from .schema import Scenario

_STEPS = ("on_client", "before", "after")


def check_rules(scenario: Scenario) -> None:
    server = scenario.server
    with at("data.partition"):
        PARTITION.build(scenario.data.partition)
    for n, entry in enumerate(scenario.metrics):
        with at(f"metrics.{n}"):
            METRIC.build(entry)
    with at("server.selector"):
        SELECTOR.build(server.selector)
        _check_declarable(SELECTOR, server.selector)
    with at("server.aggregator"):
        aggregator = AGGREGATOR.build(server.aggregator, Aggregator)
        _check_rule(aggregator, server.aggregator, scenario)
    defenses = []
    for n, entry in enumerate(scenario.defenses):
        with at(f"defenses.{n}"):
            defenses.append(defense := DEFENSE.build(entry, Defense))
            if isinstance(defense, Reroute | Upsample):
                _check_protocol_defense(defense, entry, scenario)
            elif not any(has_step(defense, step) for step in _STEPS):
                raise BadSetting(
                    "name", f"{entry.name} defines no step, so it would do nothing. {suggestion('', _STEPS)}"
                )
            _check_rule(defense, entry, scenario)
    _check_privacy(aggregator, defenses)


def check_new_task(scenario: Scenario) -> None:
    """Refuse what only a task under version 1 of the rules may still do."""
    entry, clients = scenario.server.aggregator, scenario.clients
    try:
        require_majority(AGGREGATOR.build(entry, Aggregator), scenario.cohort_size)
    except CannotRun as error:
        raise BadSetting(
            "server.aggregator", f"{entry.name} cannot run: {error}. Ask more clients in a round."
        ) from None
    for n, rule in enumerate(clients.decline):
        if rule.above_accuracy is not None and scenario.cohort_size == 1 < clients.count:
            problem = "it goes by the median of a round's claims, so it needs clients.per_round of 2 or more"
            raise BadSetting(f"clients.decline.{n}.above_accuracy", problem)


def _check_protocol_defense(defense: Reroute | Upsample, entry: PlugIn, scenario: Scenario) -> None:
    count = scenario.clients.count
    if [other.name for other in scenario.defenses].count(entry.name) > 1:
        raise BadSetting("name", f"list {entry.name} once")
    if isinstance(defense, Reroute):
        if count < 2:
            raise BadSetting("name", "reroute needs a second client to go through")
    elif scenario.server.selector.name != "uniform":
        raise BadSetting("name", "upsample draws the cohort itself. Remove server.selector.")
    elif defense.factor * defense.count >= count:
        raise BadSetting("count", f"count times factor must be less than clients.count, which is {count}")
    elif scenario.cohort_size == count:
        raise BadSetting("name", "upsample changes who is drawn, and every client is. Set clients.per_round.")
    elif scenario.rounds < defense.first_round:
        raise BadSetting("watch", f"upsample would first act in round {defense.first_round}, and the run ends before")


def _check_rule(rule: Rule, entry: PlugIn, scenario: Scenario) -> None:
    _check_declarable(AGGREGATOR if isinstance(rule, Aggregator) else DEFENSE, entry)

    def problem() -> str:
        try:
            rule.check(scenario.cohort_size)
        except ValueError as error:
            return str(error)
        return ""

    if found := guarded(f"checking {entry.name}", problem):
        raise BadSetting("", f"{entry.name} cannot run: {found}. Change its settings or clients.per_round.")


def _check_declarable(kind: Kind, entry: PlugIn) -> None:
    try:
        parse(records.Rule, declaration(kind, entry))
    except Refusal as refusal:
        raise BadSetting(
            "", f"its parameters go on the ledger, so each is a number, a text or a short list: {refusal}"
        ) from None


def _check_privacy(aggregator: Aggregator, defenses: list[Defense]) -> None:
    """An ε is reported, so whatever would make it untrue is refused."""
    if sum(isinstance(defense, ServerDp | ClientDp) for defense in defenses) > 1:
        raise BadSetting("defenses", "use one of server-dp and client-dp, once")
    on_server = [defense for defense in defenses if has_step(defense, "before") or has_step(defense, "after")]
    on_server += [defense for defense in defenses if isinstance(defense, Upsample)]  # Its choice reveals updates.
    if any(isinstance(defense, ServerDp) for defense in defenses) and (
        type(aggregator) is not FedAvg or len(on_server) > 1
    ):
        raise BadSetting("defenses", "the ε of server-dp holds only with fedavg and no other defence on the server")
