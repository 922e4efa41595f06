"""Checks what spans several keys, and fills in every default, the plug-ins' own included."""

from operator import attrgetter
from typing import Any

from fedwitness.attacks.base import (
    CLIENT_HOOKS,
    OPERATOR_HOOKS,
    PACKET_HOOKS,
    SERVER_HOOKS,
    TRAFFIC_HOOKS,
    UPDATE_HOOKS,
    Attack,
    overridden,
)
from fedwitness.attacks.ledger.stale_gateway import StaleGateway
from fedwitness.attacks.model.fang import Fang, variant_for
from fedwitness.attacks.privacy.base import PrivacyAttack
from fedwitness.attacks.secure_checks import why_unfit
from fedwitness.attacks.traffic.eclipse import Eclipse
from fedwitness.fl_nodes.algorithms.optimizers import ServerOptimizer
from fedwitness.fl_nodes.objectives.base import Objective

from ..errors import BadSetting, at, suggestion
from ..plugins.experiments import ATTACK, DATA, MODEL, OBJECTIVE, PARTITION
from ..plugins.files import public_name
from ..plugins.kind import Kind
from ..plugins.rules import OPTIMIZER
from ..settings.groups import PlugIn
from .client_names import no_such_client
from .flower import check_flower, without_refused_keys
from .own_code import KINDS
from .privacy_checks import refuse_blank_noise, with_noise_or_target
from .rule_checks import check_rules
from .schema import AttackEntry, Data, Scenario
from .training_checks import check_stop_at, check_training

_HOOKS = (*CLIENT_HOOKS, *SERVER_HOOKS, *TRAFFIC_HOOKS, *OPERATOR_HOOKS)
_FILLED_APART = ("model", "data", "data.partition", "attacks")


def resolve(values: Any) -> Scenario:
    scenario = _with_client_count(Scenario.check(values))
    _check_counts(scenario)
    if scenario.ledger.name != "fabric" and (keys := scenario.ledger.model_dump(exclude_defaults=True)):
        raise BadSetting(f"ledger.{min(keys)}", "this is a setting of Fabric. Add `name: fabric` beside it.")
    check_training(scenario)
    _check_network(scenario)
    for n, rule in enumerate(scenario.clients.decline):
        with at(f"clients.decline.{n}"):
            _check_clients(rule.clients, scenario)

    filled = scenario.model_dump()
    filled["clients"]["per_round"] = scenario.cohort_size
    filled["data"], usual_model = _filled_data(scenario.data)
    with at("objective"):
        usual_model = OBJECTIVE.build(scenario.objective, Objective).default_model or usual_model
    model = scenario.model if "model" in scenario.model_fields_set else PlugIn(name=usual_model)
    filled["model"] = _filled("model", MODEL, model)
    with at("server.optimizer"):
        optimizer = OPTIMIZER.build(scenario.server.optimizer, ServerOptimizer)
    for key in (key for key in KINDS if key not in _FILLED_APART):
        (section, name), entries = _place_of(filled, key), attrgetter(key)(scenario)
        if isinstance(entries, list):
            section[name] = [_filled(f"{key}.{n}", KINDS[key], entry) for n, entry in enumerate(entries)]
        else:
            section[name] = _filled(key, KINDS[key], entries)
    for n, defense in enumerate(filled["defenses"]):
        with at(f"defenses.{n}"):
            refuse_blank_noise(scenario.defenses[n])
            filled["defenses"][n] = with_noise_or_target(defense)
    if "learning_rate" not in scenario.server.model_fields_set:
        filled["server"]["learning_rate"] = optimizer.default_learning_rate
    for n, entry in enumerate(scenario.attacks):
        with at(f"attacks.{n}"):
            filled["attacks"][n] = _filled_attack(entry, scenario)
    scenario = Scenario.check(filled)
    if scenario.flower:
        check_flower(scenario)
    _check_order(scenario)
    _check_needs_of_targets(scenario)
    check_rules(scenario)
    return scenario


def _with_client_count(scenario: Scenario) -> Scenario:
    """Take the number of clients from their names, or from the files of `natural`, unless it is given."""
    data, clients = scenario.data, scenario.clients
    by_file = isinstance(data.path, list) and data.partition.name == "natural" and not data.parameters.get("group")
    files, is_given = len(data.path or ()) if by_file else None, "count" in clients.model_fields_set
    if names := clients.names:
        if is_given and clients.count != len(names):
            problem = f"it is {clients.count}, and clients.names lists {len(names)}"
            raise BadSetting("clients.count", f"{problem}. Remove this key, or make them agree.")
        if data.partition.name == "natural" and data.parameters.get("group"):
            problem = "the names would not be matched to the values of data.group, so a client could get another's rows"
            raise BadSetting("clients.names", f"{problem}. Give each client a file, or remove this key.")
        if files not in (None, len(names)):
            problem = f"under natural each file is one client, so list {files} names, not {len(names)}"
            raise BadSetting("clients.names", problem)
    if is_given or not (count := len(names) if names else files):
        return scenario
    return scenario.model_copy(update={"clients": clients.model_copy(update={"count": count})})


def _filled_data(data: Data) -> tuple[dict[str, Any], str]:
    """Return the section with its defaults, and the name of the model that suits it."""
    with at("data"):
        if data.path and "name" not in data.model_fields_set and not data.shaper:
            raise BadSetting("name", "name the data set that data.path holds, such as mnist or fashion-mnist")
        if data.test_samples is not None and "test_fraction" in data.parameters:
            raise BadSetting("test_samples", "give this or data.test_fraction, not both")
        if data.path and data.downloader:
            raise BadSetting("downloader", "with data.path there is nothing to download. Remove one of them.")
        for key in "downloader", "shaper":
            if name := getattr(data, key):
                with at(key):
                    DATA.find(name)
        filled = _filled("", DATA, data) | {"partition": _filled("partition", PARTITION, data.partition)}
        if data.test_samples is not None:
            filled.pop("test_fraction", None)
        return filled, getattr(DATA.find(data.name), "default_model", "mlp")


def as_written(scenario: Scenario) -> dict[str, Any]:
    """Return the scenario as `scenario.yaml` holds it: a plug-in with no parameters is its bare name."""
    values = scenario.model_dump()
    for section, key in (_place_of(values, key) for key in KINDS if key != "data"):
        if isinstance(section[key], dict) and section[key].keys() == {"name"}:
            section[key] = section[key]["name"]
    values["ledger"] = scenario.ledger.model_dump(exclude_none=True)
    if values["ledger"].keys() == {"name"}:
        values["ledger"] = scenario.ledger.name
    if scenario.anchor:
        values["anchor"]["rpc"] = None  # A node's URL often holds an access key, and run folders get shared.
    for attack in values["attacks"]:
        if attack["direction"] is None:
            del attack["direction"]
    return without_refused_keys(values) if scenario.flower else values


def _place_of(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The mapping that holds a dotted key, and the key's last part."""
    section, _, name = key.rpartition(".")
    return values[section] if section else values, name


def _check_needs_of_targets(scenario: Scenario) -> None:
    """Refuse a stop rule, a built-in model, an attack or a rule for declining that does not suit the objective."""
    if scenario.stop_at is not None and scenario.stop_at_accuracy is not None:
        raise BadSetting("stop_at", "a task has one stop rule. Remove this key or stop_at_accuracy.")
    with at("objective"):
        objective = OBJECTIVE.build(scenario.objective, Objective)
    name, model = public_name(scenario.objective.name), scenario.model.name
    if scenario.stop_at is not None:
        check_stop_at(scenario.stop_at, objective)
    if objective.targets == "tokens" and model in MODEL.built_in and model != "lstm-lm":
        raise BadSetting("model", f"{model} does not predict each next token, as {name} needs. Use lstm-lm.")
    for n, entry in enumerate(scenario.attacks if objective.targets != "classes" else ()):
        if (attack := ATTACK.build(entry, Attack)).needs_classes or attack.knows_data:
            raise BadSetting(f"attacks.{n}", f"{entry.name} needs classes, and the objective {name} has none")
    if objective.targets == "numbers":
        if scenario.stop_at_accuracy is not None:
            raise BadSetting(
                "stop_at_accuracy", f"{name} has no accuracy. Use stop_at, which goes by {objective.metric}."
            )
        for n, rule in enumerate(scenario.clients.decline):
            if rule.above_accuracy is not None:
                raise BadSetting(f"clients.decline.{n}.above_accuracy", f"{name} has no accuracy")


def _check_order(scenario: Scenario) -> None:
    attacks = [(entry, ATTACK.build(entry, Attack)) for entry in scenario.attacks]
    for place, (colluding, attack) in enumerate(attacks):
        if not overridden(attack, ("attack_together",)):
            continue
        for n, (entry, other) in enumerate(attacks):
            last = min(entry.to_round or scenario.rounds, colluding.to_round or scenario.rounds)
            if max(entry.from_round, colluding.from_round) > last:
                continue
            victims = set(scenario.named_clients(entry.clients))
            shared = victims.intersection(scenario.named_clients(colluding.clients))
            # Colluders act last, so what is listed after them would not act on their update.
            is_late = n > place and not entry.before_commitment
            if is_late and shared and set(overridden(other, UPDATE_HOOKS)) - {"attack_together"}:
                problem = f"{entry.name} cannot act on the update that {colluding.name} crafts for {min(shared)}"
                raise BadSetting(f"attacks.{n}", f"{problem}. List it first, or give it other clients or rounds.")
            cuts_off = isinstance(other, Eclipse) or (isinstance(other, StaleGateway) and other.hides == "rounds")
            if cuts_off and (awaited := victims if attack.sees_honest else shared):
                problem = f"{colluding.name} would wait in vain for {min(awaited)}, whom {entry.name} cuts off"
                raise BadSetting(f"attacks.{n}", f"{problem}. Give them other rounds.")


def _check_network(scenario: Scenario) -> None:
    network = scenario.network
    for key in "pcap", "links":
        if getattr(network, key) and network.interceptor != "packets":
            raise BadSetting(f"network.{key}", "this needs real packets. Add `interceptor: packets` beside it.")
    for n, link in enumerate(network.links):
        with at(f"network.links.{n}"):
            _check_clients(link.clients, scenario)


def _check_counts(scenario: Scenario) -> None:
    count, cohort = scenario.clients.count, scenario.cohort_size
    if cohort > count:
        raise BadSetting("clients.per_round", f"{cohort} is more than clients.count, which is {count}")
    if (needed := scenario.server.min_clients) > cohort:
        raise BadSetting("server.min_clients", f"{needed} is more than the {cohort} clients of a round")


def _check_clients(names: list[str] | int | float, scenario: Scenario) -> None:
    if not isinstance(names, list):
        count = scenario.clients.count
        if names > count:
            raise BadSetting("clients", f"{names} is more than clients.count, which is {count}")
        if names and not scenario.named_clients(names):
            raise BadSetting("clients", f"a share of {names} of {count} clients is nobody")
    elif names != ["all"] and (strangers := set(names).difference(scenario.client_ids)):
        raise BadSetting("clients", no_such_client(min(strangers), scenario.clients.names, scenario.clients.count))


def _filled(key: str, kind: Kind, entry: PlugIn) -> dict[str, Any]:
    with at(key):
        kind.bind(entry)
        values = entry.model_dump()
        return values | kind.defaults(kind.find(entry.name)) | entry.parameters


def _filled_attack(entry: AttackEntry, scenario: Scenario) -> dict[str, Any]:
    _check_clients(entry.clients, scenario)
    if entry.to_round is not None and entry.to_round < entry.from_round:
        raise BadSetting("to_round", f"{entry.to_round} comes before from_round, which is {entry.from_round}")
    attack = ATTACK.build(entry, Attack)
    for name in dir(type(attack)):
        if name.startswith(("attack_", "process_packet")) and name not in _HOOKS and callable(getattr(attack, name)):
            raise BadSetting("name", f"{entry.name} defines {name}, which is no hook. {suggestion(name, _HOOKS)}")
    if why := why_unfit(attack, is_secure=bool(scenario.secure_aggregation)):
        raise BadSetting("name", f"{entry.name} {why}")
    if entry.before_commitment:
        _check_before_commitment(entry, attack)
    on_traffic = bool(overridden(attack, TRAFFIC_HOOKS))
    if entry.direction and not on_traffic:
        raise BadSetting("direction", f"{entry.name} does not act on traffic. Remove this key.")
    on_packets = bool(overridden(attack, PACKET_HOOKS))
    if on_packets and scenario.network.interceptor != "packets":
        raise BadSetting("name", f"{entry.name} acts on IP packets. Set network.interceptor to packets.")
    if attack.needs_plaintext and scenario.network.tls:
        raise BadSetting("", f"as it is set, {entry.name} must read the models on the wire. Set network.tls to false.")
    if overridden(attack, ("attack_history",)) and scenario.ledger.name != "embedded":
        raise BadSetting("name", f"{entry.name} needs the embedded ledger, whose blocks one party signs alone")
    usual = attack.usual_links or ("both" if on_packets else "upload")
    filled = _filled("", ATTACK, entry)
    if isinstance(attack, Fang) and "against" not in entry.parameters:
        filled["against"] = variant_for(scenario.server.aggregator.name)
    is_by_member = isinstance(attack, PrivacyAttack) and attack.observer == "member"
    if is_by_member and scenario.clients.names and filled.get("member") is None:
        filled["member"] = scenario.clients.names[0]
    return filled | {"direction": (entry.direction or usual) if on_traffic else None}


def _check_before_commitment(entry: AttackEntry, attack: Attack) -> None:
    """Refuse an entry that asks for more than samples that are poisoned once."""
    hooks = overridden(attack, _HOOKS)
    if "attack_data" not in hooks:
        problem = f"{entry.name} does not change the samples that a client holds, as it has no attack_data"
        raise BadSetting("before_commitment", f"{problem}. Remove this key.")
    if others := [hook for hook in hooks if hook != "attack_data"]:
        problem = f"{entry.name} also has {others[0]}, so its client would not just train on what it committed to"
        raise BadSetting("before_commitment", f"{problem}. Remove this key, or make attack_data an attack of its own.")
    if entry.from_round != 1 or entry.to_round is not None:
        key = "to_round" if entry.from_round == 1 else "from_round"
        raise BadSetting(
            key, "samples that are poisoned before the commitment stay so in every round. Remove this key."
        )
