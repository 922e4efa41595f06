"""Builds a scenario's rules, and refuses before training those that could not run or whose guarantee would not hold."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.algorithms.base import Algorithm, Setup
from fedwitness.fl_nodes.algorithms.optimizers import ServerOptimizer
from fedwitness.fl_nodes.defenses.base import (
    STEPS,
    Aggregator,
    CannotRun,
    Defense,
    Rule,
    has_step,
    is_plain_mean,
    require_majority,
)
from fedwitness.fl_nodes.defenses.contexts import TaskSize
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.strategy import Rules

from ..errors import BadSetting, at, suggestion
from ..plugins.experiments import METRIC, PARTITION
from ..plugins.files import guarded
from ..plugins.kind import Kind
from ..plugins.rules import AGGREGATOR, ALGORITHM, DEFENSE, OPTIMIZER, SCHEDULE, SELECTOR, declaration
from ..settings.groups import PlugIn
from .privacy_checks import check_privacy
from .schema import Scenario
from .secure_checks import check_secure_aggregation


def build_rules(scenario: Scenario) -> Rules:
    """Build the plug-ins that a task of this scenario declares."""

    def build(key: str, kind: Kind, entry: PlugIn, base: type = object) -> Any:
        with at(key):
            built = kind.build(entry, base)
            _check_declarable(kind, entry)
            return built

    server = scenario.server
    return Rules(
        aggregator=build("server.aggregator", AGGREGATOR, server.aggregator, Aggregator),
        defenses=[build(f"defenses.{n}", DEFENSE, entry, Defense) for n, entry in enumerate(scenario.defenses)],
        selector=build("server.selector", SELECTOR, server.selector),
        algorithm=build("algorithm", ALGORITHM, scenario.algorithm, Algorithm),
        optimizer=build("server.optimizer", OPTIMIZER, server.optimizer, ServerOptimizer),
        schedule=build("clients.schedule", SCHEDULE, scenario.clients.schedule),
    )


def weighting_of(scenario: Scenario, rules: Rules) -> Literal["samples", "equal"]:
    """Resolve `server.weighting`. Nobody can check a sample count, so under a robust rule it carries no weight."""
    if (asked := scenario.server.weighting) != "auto":
        return asked
    is_robust = any(rule.robust for rule in (rules.aggregator, *rules.defenses))
    return "equal" if is_robust or rules.algorithm.weighs_equally else "samples"


def check_rules(scenario: Scenario) -> None:
    with at("data.partition"):
        PARTITION.build(scenario.data.partition)
    for n, entry in enumerate(scenario.metrics):
        with at(f"metrics.{n}"):
            METRIC.build(entry)
    rules = build_rules(scenario)
    check_secure_aggregation(scenario, rules)
    with at("server.aggregator"):
        _check_rule(rules.aggregator, scenario.server.aggregator, scenario)
    for n, (entry, defense) in enumerate(zip(scenario.defenses, rules.defenses, strict=True)):
        with at(f"defenses.{n}"):
            _check_steps(defense, entry, scenario, rules)
            _check_rule(defense, entry, scenario)
    _check_merged_rows(scenario, rules)
    with at("algorithm"):
        _check_algorithm(scenario, rules)
    check_privacy(scenario, rules)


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


def _check_steps(defense: Defense, entry: PlugIn, scenario: Scenario, rules: Rules) -> None:
    if not any(has_step(defense, step) for step in STEPS):
        raise BadSetting("name", f"{entry.name} defines no step, so it would do nothing. {suggestion('', STEPS)}")
    acts_on_protocol = has_step(defense, "draw_cohort") or has_step(defense, "on_fetch_failed")
    if acts_on_protocol and [other.name for other in scenario.defenses].count(entry.name) > 1:
        raise BadSetting("name", f"list {entry.name} once")
    if has_step(defense, "draw_cohort"):
        if scenario.server.selector.name != "uniform":
            raise BadSetting("name", f"{entry.name} draws the cohort itself. Remove server.selector.")
        if sum(has_step(other, "draw_cohort") for other in rules.defenses) > 1:
            raise BadSetting("name", f"{entry.name} draws the cohort itself, and so does another defence. Keep one.")


def _check_rule(rule: Rule, entry: PlugIn, scenario: Scenario) -> None:
    size = TaskSize(scenario.clients.count, scenario.cohort_size, scenario.rounds)
    key = "per_round" if scenario.cohort_size < scenario.clients.count else "count"
    _require(entry, partial(rule.check, scenario.cohort_size), f" Change its settings or clients.{key}.")
    _require(entry, partial(rule.check_task, size))


def _check_merged_rows(scenario: Scenario, rules: Rules) -> None:
    """Check the rules that follow a defence such as `bucketing` on the number of rows that it leaves."""
    secure, merger = scenario.secure_aggregation, ""
    rows = secure.groups if secure else scenario.cohort_size
    keys = [*(f"defenses.{n}" for n in range(len(rules.defenses))), "server.aggregator"]
    on_server: list[Rule] = [*rules.defenses, rules.aggregator]
    for key, entry, rule in zip(keys, [*scenario.defenses, scenario.server.aggregator], on_server, strict=True):
        is_aggregator = rule is rules.aggregator
        with at(key):
            if merger and (is_aggregator or has_step(rule, "before")):
                if rule.needs_single_updates or rule.tracks_clients:
                    advice = f"Remove {merger}." if is_aggregator else f"List it before {merger}."
                    raise BadSetting("", f"{entry.name} needs each client's own update, which {merger} hides. {advice}")
                advice = f" That is the number of rows that {merger} leaves. Ask more clients in a round."
                _require(entry, partial(rule.check, rows), advice)
                if is_aggregator:
                    _require(entry, partial(require_majority, rules.aggregator, rows), advice)
            if isinstance(rule, Defense) and has_step(rule, "rows_after"):
                rows, merger = guarded(f"checking {entry.name}", partial(rule.rows_after, rows)), entry.name


def _check_algorithm(scenario: Scenario, rules: Rules) -> None:
    clients = scenario.clients
    settings = Hyperparameters(
        clients.epochs,
        clients.batch_size,
        clients.learning_rate,
        clients.optimizer,
        clients.momentum,
        clients.weight_decay,
        clients.steps,
    )
    setup = Setup(
        settings,
        is_plain_mean(rules.aggregator, rules.defenses),
        weighting_of(scenario, rules) == "samples",
        [entry.name for entry in scenario.defenses],
    )
    _require(scenario.algorithm, partial(rules.algorithm.check, setup))


def _require(entry: PlugIn, check: Callable[[], None], advice: str = "") -> None:
    def problem() -> str:
        try:
            check()
        except ValueError as error:
            return str(error)
        return ""

    if found := guarded(f"checking {entry.name}", problem):
        raise BadSetting("", f"{entry.name} cannot run: {found}.{advice}")


def why_unpublishable(parameters: dict[str, Any]) -> str:
    """Say why these parameters cannot go on the ledger, and what can. Returns "" if they can."""

    def fit(some: dict[str, Any]) -> bool:
        try:
            return bool(parse(records.Rule, {"name": "any", "parameters": some}))
        except Refusal:
            return False

    if fit(parameters):
        return ""
    unfit = (f"{name!r} is {value!r:.60}" for name, value in parameters.items() if not fit({name: value}))
    return (
        f"{next(unfit, f'it has {len(parameters)} values')}. It may have 32 values with names of up to 63 characters: "
        "numbers up to 1e15, texts of up to 256 characters, or lists of up to 64 of those."
    )


def _check_declarable(kind: Kind, entry: PlugIn) -> None:
    declared = declaration(kind, entry)
    try:
        parse(records.Rule, declared)
    except Refusal as refusal:
        cause = why_unpublishable(declared["parameters"]) or refusal
        raise BadSetting("", f"it does not fit the ledger: {cause}") from None
