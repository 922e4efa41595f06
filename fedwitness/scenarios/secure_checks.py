"""Refuses before training what cannot run under secure aggregation, and gives a task its terms."""

import math
from collections.abc import Sequence

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.defenses.base import Rule, has_step, require_majority
from fedwitness.fl_nodes.defenses.privacy import ClientDp
from fedwitness.fl_nodes.parts import is_built_in
from fedwitness.fl_nodes.strategy import Rules

from ..errors import BadSetting
from .schema import Scenario

# At 8 bytes each, they fit in the largest file.
_MOST_WORDS = 500_000_000
_DEFAULT_CLIP = 8.0
# Gaussian noise passes this many deviations once in 10¹⁵ values.
_DEVIATIONS = 8
_TURN_OFF = "set `secure_aggregation: false` (under `serve`, on the server and on each client)"


def secure_terms(scenario: Scenario, rules: Rules) -> records.SecureAggregation | None:
    """Return what a task of this scenario declares. Unless `clip` is given, it leaves room for `client-dp`'s noise."""
    if not (settings := scenario.secure_aggregation):
        return None
    rounds = scenario.rounds
    noisy = [d.max_norm * (1 + _DEVIATIONS * d.noise(rounds)) for d in rules.defenses if isinstance(d, ClientDp)]
    least = max(settings.min_clients, scenario.server.min_clients) if settings.groups == 1 else settings.min_clients
    return records.SecureAggregation(
        min_clients=least,
        groups=settings.groups,
        clip=settings.clip or min(max([_DEFAULT_CLIP, *noisy]), 2.0**20),
        max_norm=settings.max_norm,
        max_attempts=settings.max_attempts,
    )


def check_model_size(scenario: Scenario, tensors: Sequence[records.Tensor]) -> None:
    """Refuse a model whose sum would be too large a file. A buffer's value takes two words."""
    words = sum(math.prod(tensor.shape) * (1 + tensor.buffer) for tensor in tensors)
    if scenario.secure_aggregation and words > _MOST_WORDS:
        problem = f"a sum holds at most {_MOST_WORDS:,} values, and this model needs {words:,}"
        raise BadSetting("secure_aggregation", f"{problem}. Freeze some of its tensors, or {_TURN_OFF}.")


def check_secure_aggregation(scenario: Scenario, rules: Rules) -> None:
    if not (settings := scenario.secure_aggregation):
        return
    _check_sizes(scenario)
    algorithm, server = rules.algorithm, scenario.server
    if type(algorithm).client_payload is not Algorithm.client_payload:
        raise _needs_single_updates("algorithm", scenario.algorithm.name, "takes a payload from each client")
    if type(algorithm).server_step is not Algorithm.server_step and not _works_on_sums(algorithm):
        raise _needs_single_updates(
            "algorithm", scenario.algorithm.name, "treats each client's update apart", algorithm
        )
    if server.selector.name != "uniform" and not _works_on_sums(rules.selector):
        raise _needs_single_updates(
            "server.selector", server.selector.name, "may read clients' figures", rules.selector
        )
    named: list[tuple[str, str, Rule]] = [
        *((f"defenses.{n}", entry.name, rules.defenses[n]) for n, entry in enumerate(scenario.defenses)),
        ("server.aggregator", server.aggregator.name, rules.aggregator),
    ]
    for key, name, rule in named:
        if rule.needs_single_updates:
            raise _needs_single_updates(key, name, "needs each client's own update")
        if (has_step(rule, "on_round_closed") or has_step(rule, "draw_cohort")) and not _works_on_sums(rule):
            raise _needs_single_updates(key, name, "may read each client's model or figures", rule)
        if has_step(rule, "before") or (rule is rules.aggregator and not rules.aggregator.is_mean):
            _check_groups(key, name, rule, rules, settings.groups)


def _check_sizes(scenario: Scenario) -> None:
    settings = scenario.secure_aggregation
    assert settings
    groups, least, cohort = settings.groups, settings.min_clients, scenario.cohort_size
    if cohort < groups * least:
        need = f"{groups} groups of {least} need {groups * least}" if groups > 1 else f"a sum needs at least {least}"
        raise BadSetting("secure_aggregation", f"{need} clients in a round, not {cohort}. Ask more, or {_TURN_OFF}.")
    if min(cohort, -(-scenario.clients.count // groups)) > records.MAX_SUMMED:
        problem = f"a sum holds at most {records.MAX_SUMMED} clients. Set more groups, or lower clients.per_round."
        raise BadSetting("secure_aggregation", problem)


def _check_groups(key: str, name: str, rule: Rule, rules: Rules, groups: int) -> None:
    if groups == 1:
        advice = f"Set `secure_aggregation: {{groups: N}}` to apply it to the means of N groups, or {_TURN_OFF}."
        raise BadSetting(key, f"{name} needs single updates, and secure aggregation hides them. {advice}")
    try:
        rule.check(groups)
        if rule is rules.aggregator:
            require_majority(rules.aggregator, groups)
    except ValueError as error:
        raise BadSetting(key, f"{name} cannot run on the groups' means: {error}. Set more groups.") from None


def _works_on_sums(plug_in: object) -> bool:
    return bool(getattr(plug_in, "works_on_sums", False))


def _needs_single_updates(key: str, name: str, why: str, plug_in: object = None) -> BadSetting:
    own = "" if plug_in is None or is_built_in(plug_in) else " If it does not, give it `works_on_sums = True`."
    return BadSetting(key, f"{name} {why}, which secure aggregation hides.{own} Choose another, or {_TURN_OFF}.")
