"""Checks a client's config against its task. A client never runs code that only the ledger names."""

import json
from collections.abc import Callable

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.defenses.base import Defense, has_step

from ..errors import BadSetting, at
from ..experiment.learner import Learner
from ..experiment.structure import structure_doubt, structure_mismatch
from ..plugins.experiments import OBJECTIVE
from ..plugins.kind import Kind
from ..plugins.rules import ALGORITHM, DEFENSE, declaration
from ..scenarios.schema import Scenario
from ..settings.groups import PlugIn


def agree_with_task(
    scenario: Scenario, task: records.Task, own_defenses: list[Defense]
) -> tuple[Scenario, Algorithm, list[Defense]]:
    """Return the scenario with the task's algorithm and objective, that algorithm, and the client's defences."""
    with at("algorithm"):
        algorithm = _agreed(ALGORITHM, scenario.algorithm, task.algorithm, "fedavg", may_adopt=True)
        built = ALGORITHM.build(algorithm, Algorithm)
    if type(built).client_payload is not Algorithm.client_payload and any(
        has_step(d, "on_client") for d in own_defenses
    ):
        raise BadSetting(
            "defenses", "the task's algorithm sends a payload beside the model, which they would not cover"
        )
    with at("objective"):
        # The data was read for the config's objective, so only that one's settings can be taken over.
        objective = _agreed(OBJECTIVE, scenario.objective, task.objective, "classification", may_adopt=False)
    agreed = scenario.model_copy(update={"algorithm": algorithm, "objective": objective})
    return agreed, built, own_defenses + _serving_defenses(scenario, task)


def require_task_model(learner: Learner, model: records.ModelSpec, log: Callable[[str], None]) -> None:
    """Raise `BadSetting` unless the client's model has the tensors and the structure of the task's."""
    if not learner.fits(model):
        raise BadSetting("model", f"{learner.spec.name} does not have the tensors of the task's model, {model.name!r}")
    if problem := structure_mismatch(learner.spec, model):
        raise BadSetting("model", problem)
    if doubt := structure_doubt(learner.spec, model):
        log(f"warning: only the model's tensors could be compared with the task's: {doubt}")


def _agreed(kind: Kind, own: PlugIn, declared: records.Rule | None, default: str, *, may_adopt: bool) -> PlugIn:
    """Take a built-in plug-in from the task. A user's own must be in the config, just as the task declares it."""
    name = declared.name if declared else default
    if name in kind.built_in and (own.name == name or (may_adopt and own.name == default)):
        return PlugIn.check((declared.parameters if declared else {}) | {"name": name})
    if declared and records.Rule(**declaration(kind, own)) == _plain(declared):
        return own
    files = "" if name in kind.built_in else ", from the same files as the server's"
    settings = f" with {declared.parameters}" if declared and declared.parameters and files else ""
    raise BadSetting("", f"the task's {kind.noun} is {name}{settings}. Name just that here{files}.")


def _plain(rule: records.Rule) -> records.Rule:
    return records.Rule(**rule.model_dump(include=set(records.Rule.model_fields)))


def _serving_defenses(scenario: Scenario, task: records.Task) -> list[Defense]:
    """Return the task's built-in defences that clients serve. One that changes their updates must be in the config."""
    own, serving = [records.Rule(**declaration(DEFENSE, entry)) for entry in scenario.defenses], []
    for rule in (rule for rule in task.defenses if rule.name in DEFENSE.built_in and rule not in own):
        with at("defenses"):
            defense = DEFENSE.build(PlugIn.check(rule.parameters | {"name": rule.name}), Defense)
        if has_step(defense, "on_client"):  # Or the server would report a privacy that this client does not give.
            raise BadSetting("defenses", _difference(rule, own))
        if has_step(defense, "on_peer_request"):
            serving.append(defense)
    return serving


def _difference(declared: records.Rule, own: list[records.Rule]) -> str:
    """Tell a client's operator how its defences differ from one that the task declares."""
    theirs, mine = declared.parameters, next((rule.parameters for rule in own if rule.name == declared.name), None)
    if mine is None:
        return f"the task declares {declared.name}. Add {json.dumps({'name': declared.name} | theirs)} here."
    keys = [key for key in theirs | mine if theirs.get(key) != mine.get(key)]
    there, here = (", ".join(f"{key}: {json.dumps(given.get(key))}" for key in keys) for given in (theirs, mine))
    return f"the task declares {declared.name} with {there}, and this config has {here}. They must be the same."
