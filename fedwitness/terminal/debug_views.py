"""Prints the debugger's current round or client."""

from collections.abc import Sequence
from typing import Any

from fedwitness.chaincode.records import Task

from ..debugger.session import Debugger
from ..debugger.stops import Stop
from ..reporting.metric_names import is_classifier_metric, listed_settings, own_metric_first
from ..runs.results import COSTS, METRICS, first_few
from ..runs.secure_rounds import GroupRound, describe_terms, group_members
from ..runs.timeline import Timeline
from .output import counted, figure, print_table, say, text
from .reports import print_finding, score_columns

_NAMED = 8


def print_where(debugger: Debugger) -> None:
    timeline = debugger.timeline
    state = "paused" if debugger.is_paused and debugger.is_live else "live" if debugger.is_live else "stopped"
    if not timeline.tasks:
        say(f"{debugger.folder.path}: {state}, with no task yet")
        return
    task = timeline.task
    state = "finished" if task.task_id in timeline.finished else state
    clients = counted(len(task.members), "client")
    say(f"{debugger.folder.path}: {task.task_id}, {state}, {debugger.rounds} of {task.rounds} rounds, {clients}")
    if task.secure:
        say(f"Secure aggregation: {describe_terms(task.secure.model_dump())}")
    if parent := task.repairs:
        say(f"It repairs round {parent.round_id} of {parent.task_id}: {parent.reason}")
    if timeline.barred:
        say(f"Barred, and so left out of evaluate and restart: {some(timeline.barred)}")
    if debugger.removed:
        say(f"Removed: {some(debugger.removed)}")


def headline(stop: Stop, debugger: Debugger) -> str:
    """Return a round's main figures, each with its change."""
    task = debugger.timeline.task
    usual = (task.metric, *METRICS, *COSTS, "reported_training_loss")
    own = [name for name in stop.metrics if name not in usual and not is_classifier_metric(name, stop.metrics)]
    line = f"round {stop.round_id}/{task.rounds}"
    for name in dict.fromkeys([task.metric, "accuracy", "loss", *own[:3]]):
        if (value := stop.metrics[name]) is not None:
            line += f"  {name} {figure(value)}"
            if name in stop.before:
                line += f" ({'+' if value >= stop.before[name] else ''}{figure(value - stop.before[name])})"
    return line


def print_stop(debugger: Debugger) -> None:
    stop = debugger.here
    if stop.breakpoint:
        say(text(f"Stopped at {stop.breakpoint}", "yellow"))
    if stop.client:
        _print_client(stop, stop.client, debugger.timeline.task)
    else:
        say(text(headline(stop, debugger), "bold"))
        ends = (f"{record['sha256'][:8]} (block {record['block']})" for record in (stop.opening, stop.closing))
        say(f"  model     {' -> '.join(ends)}")
        say(f"  training  {listed_settings(stop.hyperparameters)}")
        say(f"  reported  {_reported(stop.closing)}")
        say(f"  included  {len(stop.included)} of {len(stop.cohort)}: {some(stop.included)}")
        offline = [client for client in stop.excluded if _is_unavailable(stop, client)]
        excluded = [
            f"{client} ({stop.reasons[client]})" for client in stop.excluded if not _is_unavailable(stop, client)
        ]
        say(f"  excluded  {some(excluded)}")
        if offline:
            say(f"  offline   {some(offline)}")
        for group in stop.groups[:_NAMED]:
            _print_group(group)
        if len(stop.groups) > _NAMED:
            say(f"  ... and {len(stop.groups) - _NAMED} more groups. Step in to a client for its own.")
    for holder in [holder for holder in stop.witnesses if stop.client in (None, holder)][:_NAMED]:
        found = ", ".join(f"{witness} {outcome}" for witness, outcome in stop.witnesses[holder].items())
        say(f"  witnesses of {holder}'s file: {found}")
    for finding in stop.findings[:_NAMED]:
        print_finding(finding)
    if len(stop.findings) > _NAMED:
        say(f"... and {len(stop.findings) - _NAMED} more findings. Step in to a client for its own.")
    elif not stop.findings:
        say("  audit     no finding")


def print_clients(stop: Stop, timeline: Timeline) -> None:
    if (task := timeline.task).secure:
        _print_secure_clients(stop, timeline)
        return
    before = {"test before": "base_accuracy"} if task.metric == "accuracy" else {}
    scores = before | score_columns(task) | {"loss": "training_loss"}

    def row(client: str) -> tuple[object, ...]:
        record = stop.records.get(client, {})
        figures = map(record.get, scores.values())
        samples, model = record.get("num_samples", "-"), record.get("sha256", "-")[:8]
        return client, record.get("block", "-"), samples, *map(figure, figures), model, _outcome(stop, client)

    headers = "client", "block", "samples", *scores, "model", "outcome"
    print_table(headers, map(row, stop.cohort), numeric=range(1, 3 + len(scores)))


def print_evaluation(result: dict[str, Any], task: Task) -> None:
    figures = own_metric_first(
        task.metric, {"accuracy": result["accuracy"], "loss": result["loss"], **result["metrics"]}
    )
    inputs = counted(len(result["included"]), "update" if task.secure else "model")
    sums = f" in {some(result['groups'])}" if task.secure else ""
    say(
        f"{result['rule']} of {inputs}{sums}: ",
        text("  ".join(f"{name} {figure(value)}" for name, value in figures.items()), "bold"),
        f"  model {result['sha256'][:8]}",
    )
    if result["excluded"]:
        say(f"  The rules left out {some(list(result['excluded']))}.")


def some(names: Sequence[str]) -> str:
    return first_few(names, _NAMED) or "nobody"


def _print_secure_clients(stop: Stop, timeline: Timeline) -> None:
    groups = {client: name for name, members in group_members(timeline).items() for client in members}

    def row(client: str) -> tuple[object, ...]:
        record = stop.records.get(client, {})
        return client, record.get("block", "-"), record.get("num_samples", "-"), groups[client], _outcome(stop, client)

    print_table(("client", "block", "samples", "group", "outcome"), map(row, stop.cohort), numeric=(1, 2))


def _print_group(group: GroupRound) -> None:
    say(f"  {group.group:<9} {group.outcome}", f" ({', '.join(group.phases)})" if group.phases else "")


def _print_client(stop: Stop, client: str, task: Task) -> None:
    place = f"{stop.cohort.index(client) + 1} of {len(stop.cohort)}"
    say(text(f"round {stop.round_id}, {client} ({place}): {_outcome(stop, client)}", "bold"))
    if "key" in (record := stop.records.get(client, {})):
        say(f"  key       {record['key'][:8]} (block {record['block']}), for {record['num_samples']} samples")
        say(f"  training  {listed_settings(record['hyperparameters'])}")
        for group in stop.groups:
            if client in group.clients:
                _print_group(group)
    elif "sha256" in record:
        say(f"  model     {record['sha256'][:8]} (block {record['block']}), from {record['num_samples']} samples")
        say(f"  training  {listed_settings(record['hyperparameters'])}")
        if task.metric == "accuracy":
            say(f"  reported  {_reported(record)}, and before training test {figure(record['base_accuracy'])}")
        else:
            before, after = (figure(record.get(name)) for name in ("base_score", "test_score"))
            say(f"  reported  {task.metric} {before} -> {after}, {_reported(record)}")


def _outcome(stop: Stop, client: str) -> str:
    if (why := stop.closing["excluded"].get(client)) != "declined":
        return f"excluded ({stop.reasons[client]})" if why else "included"
    return "unavailable" if _is_unavailable(stop, client) else f"declined ({stop.records[client]['reason']})"


def _is_unavailable(stop: Stop, client: str) -> bool:
    return bool(stop.records.get(client, {}).get("reason") == "unavailable")


def _reported(record: dict[str, Any]) -> str:
    names = {"train": "training_accuracy", "test": "test_accuracy", "loss": "training_loss"}
    shown = (label for label, name in names.items() if record[name] is not None or label == "loss")
    return ", ".join(f"{label} {figure(record[names[label]])}" for label in shown)
