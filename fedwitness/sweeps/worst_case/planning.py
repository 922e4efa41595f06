"""Turns a rule and a scenario into the runs of a worst case, and leaves out by name those that cannot be made."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from fedwitness.attacks.base import OPERATOR_HOOKS, SERVER_HOOKS, TRAFFIC_HOOKS, Attack, overridden
from fedwitness.attacks.data.backdoor import BackdoorAttack
from fedwitness.fl_nodes.data.samples import DataSet

from ...errors import BadSetting, InputError, suggestion
from ...experiment.campaigns import campaign_of
from ...experiment.data import blamed_on, load_data, share_data
from ...experiment.learner import Learner
from ...experiment.start_from import read_source
from ...experiment.training import objective_of
from ...plugins.experiments import ATTACK, MODEL
from ...scenarios.loading import MAX_RUNS, Origin, Source, load_plan
from ...scenarios.resolving import as_written, resolve
from ...scenarios.rule_checks import check_new_task
from ...scenarios.schema import AttackEntry, Scenario
from ...settings.yaml_text import plain_copy
from ..labels import full_labels
from ..tables import Labels
from . import library
from .entries import Rule, read_attack, read_rule, read_skew
from .library import Entries
from .study import NO_ATTACK, LeftOut, Study, StudyPlan

Value = TypeVar("Value")

_OFF_CLIENTS = (*SERVER_HOOKS, *TRAFFIC_HOOKS, *OPERATOR_HOOKS)
# With fewer test inputs, one of them moves a backdoor's success by more than 0.01.
_FEW_INPUTS = 100


@dataclass(frozen=True)
class Options:
    """What `fedwitness.worst_case` is asked for. An empty list stands for the default."""

    against: Sequence[Any] = ()
    attacks: Sequence[Any] = ()
    without: Sequence[str] = ()
    attackers: int | None = None
    skews: Sequence[Any] = ()
    seeds: Sequence[int] = ()
    keep_runs: bool = False

    def __post_init__(self) -> None:
        for name in "against", "attacks", "without", "skews", "seeds":
            if not isinstance(given := getattr(self, name), list | tuple | range):
                raise InputError(f"{name}: give a list of values, not {given!r:.60}")


def plan_worst_case(
    rule: Any, source: Source | None, overrides: Mapping[str, Any] | None, options: Options
) -> StudyPlan:
    """Plan the runs. It reads the data, to see which attacks fit. Raises `InputError`, and writes nothing."""
    loaded = load_plan(library.SCENARIO if source is None else source, overrides)
    if loaded.axes:
        advice = "Remove that, and use --seed, --skew, --attack and --against."
        raise InputError(f"{loaded.origin.label}: a worst case makes its own sweep, and this has one. {advice}")
    try:
        planner = _Planner(loaded.runs[0][1], options)
    except BadSetting as error:
        raise loaded.origin.blame(error) from None
    return planner.plan(rule)


class _Planner:
    def __init__(self, given: Scenario, options: Options) -> None:
        if given.flower:
            problem = "a worst case shares out and poisons the data, which a Flower app keeps to itself"
            raise BadSetting("flower", f"{problem}. Use a sweep over server.aggregator and attacks.")
        self._options, self._left_out, self._named = options, list[LeftOut](), list[Entries]()
        self._values, self._notes = _shared_values(given, options.keep_runs)
        self._base = base = resolve(plain_copy(self._values))
        self._objective, self._clients = objective_of(base), base.clients.count
        self._attackers = max(1, self._clients // 5) if options.attackers is None else options.attackers
        if type(self._attackers) is not int or not 0 < self._attackers < self._clients:
            problem = f"give a whole number from 1 that leaves an honest client among the {self._clients}"
            raise InputError(f"--attackers {self._attackers!r:.60}: {problem}")
        self._data: DataSet = load_data(base.data, lambda event: None, self._objective.targets)
        self._is_torch = base.model.name in MODEL.built_in or _own_learner(base, self._data).is_torch

    def plan(self, own: Any) -> StudyPlan:
        rules, asked, skews, seeds = self._rules(own), self._attacks(), self._skews(), self._seeds()
        if (count := len(rules) * (len(asked) + 1) * len(skews) * len(seeds)) > MAX_RUNS:
            raise InputError(f"that makes {count} runs, and at most {MAX_RUNS} are allowed")
        fitting = {label: self._against_each(label, entries, rules) for label, entries in asked.items()}
        if not (scenarios := {label: by_rule for label, by_rule in fitting.items() if by_rule}):
            reasons = "; ".join(f"{one.attack}: {one.reason}" for one in self._left_out if one.attack)
            raise InputError(f"none of the attacks fits this scenario. {reasons}")
        attacks = {label: asked[label] for label in scenarios}
        measuring = [
            (label, one) for label, entries in attacks.items() for one in entries if _has_floor(one, self._base)
        ]
        with _option("--attack", "with no attacker"):
            idle = [entry | {"clients": 0} for _, entry in measuring]
            scenarios[NO_ATTACK] = {label: self._scenario(rule, idle) for label, rule in rules.items()}

        axes: Labels = {"rule": [*rules], "attack": [NO_ATTACK, *attacks], "skew": [*skews], "seed": seeds}
        runs: list[tuple[dict[str, Any], Scenario]] = []
        for rule, attack, skew, seed in itertools.product(*axes.values()):
            if scenario := scenarios[attack].get(rule):
                runs.append(({}, scenario.model_copy(update={"data": skews[skew].data, "seed": seed})))
        clean = {label: as_written(one) for label, one in scenarios[NO_ATTACK].items()}
        study = Study(
            metric=self._objective.metric,
            higher_is_better=self._objective.higher_is_better,
            clients=self._clients,
            attackers=self._attackers,
            rounds=self._base.rounds,
            rules={label: _words([*one["defenses"], one["server"]["aggregator"]]) for label, one in clean.items()},
            attacks={label: _attack_in_words(scenarios[label]) for label in attacks},
            measuring=[label for label, _ in measuring],
            left_out=self._left_out,
            notes=[*self._notes, *self._coarse_successes(attacks)],
            keeps_runs=self._options.keep_runs,
        )
        return StudyPlan(Origin("worst-case", ()), axes, runs, study=study)

    def _scenario(self, rule: Rule, attacks: Entries) -> Scenario:
        server = self._values["server"] | {"aggregator": rule.aggregator}
        scenario = resolve(plain_copy(self._values | {"server": server, "defenses": rule.defenses, "attacks": attacks}))
        check_new_task(scenario)
        return scenario

    def _rules(self, own: Any) -> dict[str, Rule]:
        """Return the rules by label, the user's first. Only a standard one is left out if it cannot run."""
        # Where clients are sampled, the number in a round varies, so a rule is told its mean.
        faulty = math.ceil(self._attackers * self._base.cohort_size / self._clients)
        asked = [("RULE", own)]
        for one in self._options.against or ["standard"]:
            if one == "standard":
                asked += [("", name) for name in library.STANDARD_RULES]
            elif one != "none":
                asked.append(("--against", one))
        rules: dict[str, Rule] = {}
        for option, given in asked:
            with _option(option, given):
                rule = read_rule(given, faulty)
                try:
                    written = as_written(self._scenario(rule, []))
                except BadSetting as error:
                    if option:
                        raise
                    self._left_out.append(LeftOut(rule=given, reason=error.problem))
                else:
                    rules.setdefault(repr((written["defenses"], written["server"])), rule)
        return _labelled(list(rules.values()), lambda rule: rule.given)

    def _attacks(self) -> dict[str, Entries]:
        asked: list[Entries] = []
        for given in self._options.attacks or ["library"]:
            with _option("--attack", given):
                new = self._library() if given == "library" else [read_attack(given)]
            asked += [entries for entries in new if entries not in asked]
            self._named += [] if given == "library" else new
        attacks = _labelled(asked, lambda entries: entries)
        if NO_ATTACK in attacks:
            raise InputError(f"--attack: {NO_ATTACK} stands for the runs with no attack. Rename your attack.")
        names = {label: {label, *(entry["name"] for entry in entries)} for label, entries in attacks.items()}
        for name in self._options.without:
            if not (matching := [label for label in names if name in names[label]]):
                raise InputError(f"--without {name}: no attack here has this name. {suggestion(name, names)}")
            for label in matching:
                if attacks.pop(label, None):
                    self._left_out.append(LeftOut(attack=label, reason="--without names it"))
        return attacks

    def _library(self) -> list[Entries]:
        """Return the default attacks. Masks hide the honest updates, so colluders then estimate from their own."""
        attacks = library.default_attacks(self._clients, self._attackers, self._base.cohort_size)
        for entry in itertools.chain(*attacks) if self._base.secure_aggregation else ():
            if "knowledge" in ATTACK.parameters(ATTACK.find(entry["name"])):
                entry["knowledge"] = "partial"
        return attacks

    def _against_each(self, label: str, entries: Entries, rules: dict[str, Rule]) -> dict[str, Scenario]:
        """Return the attack's scenario for each rule that it can be run against, and note the others."""
        scenarios, refusals = {}, []
        for name, rule in rules.items():
            try:
                scenarios[name] = self._scenario(rule, [entry | {"clients": self._attackers} for entry in entries])
            except BadSetting as error:
                refusals.append(LeftOut(rule=name, attack=label, reason=error.problem))
        try:
            if not scenarios:
                raise BadSetting("", refusals[0].reason)
            for index in range(len(entries)):
                campaign = campaign_of(next(iter(scenarios.values())), index, self._data)
                if campaign.attack.needs_torch and not self._is_torch:
                    raise BadSetting("", "it needs a PyTorch module as the model")
        except BadSetting as error:
            if entries in self._named:
                raise InputError(f"--attack {label}: {error.problem}") from None
            self._left_out.append(LeftOut(attack=label, reason=error.problem))
            return {}
        self._left_out += refusals
        return scenarios

    def _coarse_successes(self, attacks: dict[str, Entries]) -> list[str]:
        """Return a note on the backdoors with few test inputs. All seeds have the same, so no deviation shows that."""
        few = []
        for label, entries in attacks.items() if self._data.targets == "classes" else ():
            for attack in (ATTACK.build(AttackEntry.check(entry), Attack) for entry in entries):
                if isinstance(attack, BackdoorAttack) and (count := len(attack.test_samples(self._data))) < _FEW_INPUTS:
                    few.append(f"{label} has {count}")
        return [f"Backdoor success is coarse where it rests on few test inputs: {', '.join(few)}."] * bool(few)

    def _skews(self) -> dict[str, Scenario]:
        """Return a scenario with each partition. By default, one that the user's scenario chose is the only one."""
        own, found = self._values["data"]["partition"], []
        usual = library.SKEWS if own == "iid" and self._data.targets == "classes" else [own]
        for given in self._options.skews or usual:
            with _option("--skew" if self._options.skews else "data.partition", given):
                scenario = resolve(
                    plain_copy(self._values | {"data": self._values["data"] | {"partition": read_skew(given)}})
                )
                share_data(scenario, self._data)
            found += [scenario] * (scenario not in found)
        return _labelled(found, lambda scenario: [as_written(scenario)["data"]["partition"]])

    def _seeds(self) -> list[int]:
        seeds = self._options.seeds or [(self._base.seed + n) % 2**64 for n in range(library.SEEDS)]
        for seed in seeds:
            with _option("--seed", seed):
                Scenario.check({"seed": seed})
        return list(dict.fromkeys(map(int, seeds)))


def _own_learner(scenario: Scenario, data: DataSet) -> Learner:
    """Build the user's model, in this process and off any GPU. The runs are not forked from here."""
    if source := read_source(scenario, None):
        data = source.aligned(data)
    sizes = [len(share.train) for share in share_data(scenario, data)]
    on_cpu = scenario.model_copy(update={"device": "cpu"})
    return Learner(on_cpu, data, will_fork=False, client_sizes=sizes, source=source)


def _shared_values(given: Scenario, keep_runs: bool) -> tuple[dict[str, Any], list[str]]:
    """Return what all runs take from the user's scenario, and a note on what they do not."""
    values: dict[str, Any] = as_written(given) | {"workers": 1}
    values |= {} if keep_runs else {"keep_models": 1, "report": False}
    unused = [key for key in ("attacks", "defenses", "stop_at", "stop_at_accuracy") if values[key] not in (None, [])]
    unused += ["server.aggregator"] * (given.server.aggregator.name != "fedavg")
    values = {key: value for key, value in values.items() if key not in unused}
    values["server"]["aggregator"] = "fedavg"
    return values, [f"No run uses these keys of the scenario: {', '.join(unused)}."] * bool(unused)


@contextmanager
def _option(name: str, given: Any) -> Iterator[None]:
    """Blame a bad setting on an option. Its place in the scenario that was made from it would mean nothing."""
    try:
        yield
    except BadSetting as error:
        key = error.key.rpartition(".")[2]
        is_place = key in ("", "name", "aggregator", "partition", "seed") or key.isdecimal()
        raise InputError(f"{name} {given!s:.200}: {'' if is_place else f'{key}: '}{error.problem}") from None


def _labelled(options: list[Value], entries_of: Callable[[Value], Any]) -> dict[str, Value]:
    return dict(zip(full_labels(list(map(entries_of, options))), options, strict=True))


def _has_floor(entry: dict[str, Any], scenario: Scenario) -> bool:
    """Whether the attack may measure `backdoor_success`, and can do nothing when it has no client."""
    attack = ATTACK.build(AttackEntry.check(entry), Attack)
    try:
        with blamed_on("attacks"):
            attack.check_clients(tuple(scenario.client_ids), ())
    except BadSetting:
        return False
    return bool(overridden(attack, ("measure",))) and not overridden(attack, _OFF_CLIENTS)


def _attack_in_words(scenarios: dict[str, Scenario]) -> str:
    """Return an attack's settings, from its scenario for each rule. Those of `fang` depend on the rule."""
    usual, rules = AttackEntry(name="").model_dump(exclude={"name"}), dict[str, list[str]]()
    for rule, scenario in scenarios.items():
        entries = (entry.model_dump(exclude={"clients"}) for entry in scenario.attacks)
        words = _words([{key: value for key, value in one.items() if value != usual.get(key)} for one in entries])
        rules.setdefault(words, []).append(rule)
    return "; ".join(f"{words} for {', '.join(them)}" if len(rules) > 1 else words for words, them in rules.items())


def _words(entries: list[Any]) -> str:
    return full_labels([entries])[0]
