"""Words a model card from a history.

`verify` words it again and compares, so this text is part of the export's format. Another wording needs a new format.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.notes import counted

from ..evidence_folder.declared_privacy import declared_privacy
from ..runs.models import global_record
from .description import ONNX, WEIGHTS, Description
from .history import WITHDRAWAL, History

_MOST_LISTED = 200
_TARGETS = {
    "classes": "one of these classes",
    "numbers": "these numbers, each in its own units",
    "labels": "any of these labels",
}
_VERDICTS = {
    "valid": "every check was made, and none proved a fault",
    "incomplete": "no check proved a fault, but some could not be made",
    "invalid": "a node provably broke the rules",
}
_LIMITS = """\
- The audit sees nobody's data. It cannot tell what a member trained on, so a backdoor of ordinary size passes.
- Scores and numbers of samples are signed claims. The audit sees only where they contradict each other.
- The audit cannot tell what the first model held.
- A history that was cut short, or signed anew with all the keys, shows only against a checkpoint kept elsewhere.
- The ledger does not say whom the data describes, or what the model is fit for. Test it on data like your own."""


def model_card(history: History, description: Description) -> str:
    """Return the card as Markdown."""
    sections = {
        f"# Model card: {_code(history.task.task_id)}": _summary(history),
        "## Inputs and outputs": _inputs_and_outputs(description),
        "## Members": _members(history),
        "## Rules": _rules(history),
        "## Privacy": _privacy(history),
        "## Scores": _scores(history),
        "## Audit": _audit(description),
        "## Limits": [_LIMITS],
        "## Origin": _origin(description),
    }
    return "\n\n".join(part for title, parts in sections.items() for part in (title, *parts)) + "\n"


def _summary(history: History) -> Iterator[str]:
    task, rounds, model = history.task, history.rounds, history.task.model
    frozen = model.frozen.tensors if model.frozen else []
    trained, fixed = (sum(math.prod(t.shape) for t in part) for part in (model.tensors, frozen))
    size = f"{trained:,} trained values" + f" and {fixed:,} frozen ones" * bool(frozen)
    yield f"The model {_code(model.name)}, with {size}, after {counted(len(rounds), 'round')} of federated learning."
    if skipped := sum(bool(one.closing_record and one.closing_record.record.skipped) for one in rounds):
        yield f"{counted(skipped, 'round')} left the model unchanged."
    if (reason := history.finish.record.reason) == WITHDRAWAL:
        yield "**The task ended because a silo withdrew. If it took part, this model still holds its contribution.**"
    elif reason != "rounds" and history.finish.record.round_id <= task.rounds:
        yield f"The task stopped early, of {task.rounds} rounds, since the model met its stop rule."
    for one in reversed(history.timeline.tasks.values()):
        if parent := one.parent:
            without = f", without {_listed(parent.without)}" if parent.without else ""
            start = f"round {parent.round_id}" if one.repairs else f"the result of round {parent.round_id - 1}"
            source = f"{start} of {_code(parent.task_id)}{without}"
            yield f"{_code(one.task_id)} started from {source}. Its reason: {_code(parent.reason)}."
        elif one.start_from:
            yield f"{_code(one.task_id)} started from {_code(one.start_from.name)}, {_code(one.start_from.sha256)}."
    if history.model != model:
        yield "This early ledger does not hold the preprocessing. That was worked out again from the run's data."
    if task.survey:
        yield f"The columns, classes and scaling come from a survey of {_listed(task.survey.silos)}."
    if task.follows and task.follows.withdrawn:
        yield f"Before this task began, these members had withdrawn: {_listed(task.follows.withdrawn)}."
    own = " --model FILE.py:FUNCTION" * (":" in model.name)
    predict = f"    fedwitness predict THIS_FOLDER FILE --out predictions.csv{own}\n" * (task.targets in _TARGETS)
    yield f"{predict}    fedwitness verify THIS_FOLDER RUN"


def _inputs_and_outputs(description: Description) -> Iterator[str]:
    if columns := description.columns:
        yield "It reads a table with these columns, in the units of the training data."
        kinds = ("a number" if c.categories is None else _listed(c.categories) or "nothing" for c in columns)
        yield _table(("Column", "Holds"), [(_code(c.name), kind) for c, kind in zip(columns, kinds, strict=True)])
    else:
        yield f"One input has the shape {description.model.input_shape}."
    if description.targets in _TARGETS:
        yield f"It predicts {_TARGETS[description.targets]}: {_listed(description.outputs)}."
    else:
        yield "It predicts the next token."
    if (reading := description.model.reading) and reading.relabel:
        changes = ", ".join(f"{_code(old)} as {_code(new)}" for old, new in sorted(reading.relabel.items()))
        yield f"Training read the labels {changes}."


def _members(history: History) -> Iterator[str]:
    joins = (signed.record for signed in history.timeline.entries if isinstance(signed.record, records.Join))
    samples = {join.node_id: join.num_samples for join in joins}
    included = Counter(client for one in history.rounds for client in one.included)
    excluded = Counter(client for one in history.rounds for client in one.excluded)
    clients = records.in_node_order({*included, *excluded, *(m.node_id for m in history.task.members)})
    yield f"{_code(history.task.node_id)} coordinated these members."
    rows = [(_code(c), samples.get(c, "never joined"), included[c], excluded[c]) for c in clients]
    yield _table(("Member", "Training samples", "Rounds included", "Rounds drawn but left out"), rows)


def _rules(history: History) -> Iterator[str]:
    task, first = history.task, history.timeline.rounds[0].global_record.record
    cohort = "all" if (size := task.cohort_rule.size) == records.MAX_MEMBERS else f"up to {size}"
    rules = [
        ("Objective", _rule(task.objective, "classification")),
        ("Algorithm", _rule(task.algorithm, "fedavg")),
        ("Aggregator", f"{_rule(task.aggregator)}, with the weighting {_code(task.weighting)}"),
        ("Server optimizer", f"{_rule(task.server_optimizer, 'sgd')}, at a rate of {task.server_learning_rate:g}"),
        ("Defences", ", ".join(map(_rule, task.defenses)) or "none"),
        ("Members in a round", f"{cohort}, by {_rule(task.cohort_rule)}"),
        ("Training in round 1", _code(json.dumps(first.hyperparameters, sort_keys=True))),
        ("Schedule", _rule(task.schedule, "constant")),
    ]
    yield _table(("Rule", "As the task declares it"), rules)
    if task.parent and not task.repairs:
        yield "These are the rules of the last task. Those of the earlier ones may differ, and are on the ledger."


def _privacy(history: History) -> Iterator[str]:
    tasks = list(history.timeline.tasks.values())
    if secure := history.task.secure:
        yield f"The task uses secure aggregation, with no sum of fewer than {secure.min_clients} updates."
    else:
        yield "There was no secure aggregation, so the server saw each member's model."
    if secure and (plain := [task.task_id for task in tasks if not task.secure]):
        yield f"There was none in {_listed(plain)}, where the server saw each member's model."
    privacy = declared_privacy(tasks, [signed.record for signed in history.timeline.entries])
    if privacy is None:
        yield "The task declares no differential privacy. The model itself may reveal something of the training data."
    elif privacy["epsilon"] is None:
        yield f"The task declares {_code(privacy['defense'])}, but no ε follows from the ledger."
    else:
        spent = f"ε = {_rounded_up(privacy['epsilon']):g} at δ = {privacy['delta']:g}"
        yield f"Under {_code(privacy['defense'])}, the most that a member spent is {spent}, by what the nodes declared."
        unit = "training record" if privacy["defense"] == "dp-sgd" else "member's updates"
        yield f"It covers each {unit}, if the noise was secret. In a simulation, the noise follows from the seed."
    if history.model.encoding and history.model.encoding.feature_mean:
        yield "`model.json` holds each feature's mean and deviation, which no privacy noise covers."


def _scores(history: History) -> Iterator[str]:
    finish, last = history.finish.record, global_record(history.timeline)
    figures = {history.task.metric: finish.score} | {"accuracy": finish.accuracy}
    where = "the server, on its own test data"
    if score := last.silo_score:
        figures, where = score.figures, f"{counted(score.silos, 'silo')}, on {score.rows} rows that they held out"
    if rows := [(_code(name), f"{value:.4g}") for name, value in sorted(figures.items()) if value is not None]:
        yield f"This model was scored by {where}."
        yield _table(("Metric", "Value"), rows)
        if any(name.startswith("mean_") for name in figures):
            yield "A `mean_` is the mean of the silos' own values, weighted by their rows."
    else:
        yield "The ledger holds no score of this model."


def _audit(description: Description) -> Iterator[str]:
    audit = description.audit
    yield f"At the export, the verdict on this model's history was **{audit.verdict}**: {_VERDICTS[audit.verdict]}."
    if audit.findings:
        ordered = sorted(audit.findings, key=lambda found: found.kind)
        rows = [(f.kind, _code(f.code), _code(f.node_id) if f.node_id else "", f.count) for f in ordered]
        yield _table(("Kind", "Code", "Node", "Times"), rows)
        yield "A proof is signed evidence. A suspicion may have an honest cause. `fedwitness audit` explains each."


def _origin(description: Description) -> Iterator[str]:
    origin = description.origin
    digests = {
        "The transaction that created the task": origin.task_tx_id,
        "The transaction that finished it": origin.finish_tx_id,
        "The final global model": origin.sha256,
        _code(WEIGHTS): description.weights_sha256,
    } | ({_code(ONNX): description.onnx.sha256} if description.onnx else {})
    yield _table(("What", "SHA-256"), [(what, _code(digest)) for what, digest in digests.items()])


def _rounded_up(value: float) -> float:
    """Round up to three digits, so that another version of the accountant words the same."""
    if not 0 < value < math.inf:
        return value
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return math.ceil(round(value / unit, 2)) * unit


def _rule(rule: records.Rule | None, default: str = "") -> str:
    if rule is None:
        return _code(default)
    given = ", ".join(f"{key}={json.dumps(value)}" for key, value in sorted(rule.parameters.items()))
    return _code(f"{rule.name}({given})" if given else rule.name)


def _code(text: str) -> str:
    """Quote a ledger's text, so that no viewer takes it for markup, a link or the end of a cell."""
    text = "".join(c if c.isprintable() and c != "|" else f"\\u{ord(c):04x}" for c in text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _listed(texts: Iterable[str]) -> str:
    listed = list(texts)
    more = f" and {len(listed) - _MOST_LISTED} more" * (len(listed) > _MOST_LISTED)
    return ", ".join(map(_code, listed[:_MOST_LISTED])) + more


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = (f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows[:_MOST_LISTED]))
    return "\n".join(lines) + f"\n\nThere are {len(rows) - _MOST_LISTED} more." * (len(rows) > _MOST_LISTED)
