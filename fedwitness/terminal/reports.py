"""Prints an audit, a ledger, a finished run and the catalogue."""

import json
import shlex
import shutil
import sys
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.padding import Padding

from fedwitness.chaincode.records import Task

from ..auditing.findings import AuditReport, Finding
from ..reporting.metric_names import own_metric_first
from .output import counted, err, figure, out, print_table, say, text

if TYPE_CHECKING:
    from ..forensics.localize import Localisation
    from ..simulation.run_result import RunResult
    from ..sweeps.results import SweepResult

_COLOURS = {"valid": "green", "invalid": "red", "incomplete": "yellow", "proof": "red"}
_ALIKE_SHOWN = 3


def print_audit(report: AuditReport) -> None:
    groups: dict[tuple[str, str, str | None], list[Finding]] = defaultdict(list)
    for finding in sorted([*report.findings, *report.unchecked, *report.notes], key=lambda f: f.kind != "proof"):
        groups[finding.kind, finding.code, finding.node_id].append(finding)
    for alike in groups.values():
        for finding in alike[:_ALIKE_SHOWN]:
            print_finding(finding, len(report.tasks) > 1)
        if len(alike) > _ALIKE_SHOWN:
            say(f"  ... and {len(alike) - _ALIKE_SHOWN} more like it, which --json lists.")
    if groups:
        out.print()

    proofs = sum(finding.kind == "proof" for finding in report.findings)
    tally = [counted(proofs, "proof"), counted(len(report.findings) - proofs, "suspicion")]
    tally += [f"{len(report.unchecked)} unchecked"] if report.unchecked else []
    say(text(f"Verdict: {report.verdict}", f"bold {_COLOURS[report.verdict]}"), f" ({', '.join(tally)})")
    if report.cleared:
        say(text("Cleared: ", "bold green"), ", ".join(report.cleared))
    checked = (counted(report.checked[f"{noun}s"], noun) for noun in ("block", "transaction", "model file", "round"))
    say(f"Checked{' ' if report.tasks else ''}{', '.join(report.tasks[:5])}: {', '.join(checked)}.")
    if report.anchored_through is not None:
        say(f"Assurance: anchored through block {report.anchored_through}.")
    elif report.verdict != "invalid":
        say("Assurance: self-consistent. Only --checkpoint or --anchor shows a history cut or signed anew.")


def print_finding(finding: Finding, names_task: bool = False) -> None:
    if finding.kind == "proof":
        heading = f"PROOF against {finding.node_id or 'the folder'}"
    else:
        heading = finding.kind.upper() + (f" about {finding.node_id}" if finding.node_id else "")
    places = [f", {n} {v}" for n, v in (("round", finding.round_id), ("block", finding.block)) if v is not None]
    places[:0] = [f", {finding.task_id}"] if names_task and finding.task_id else []
    say(text(heading, f"bold {_COLOURS.get(finding.kind, 'yellow')}"), *places, f" [{finding.code}]")
    if out.is_terminal:
        out.print(Padding.indent(text(finding.message), 2))
    else:
        say(f"  {finding.message}")


def print_records(records: list[dict[str, Any]], run: Path, *, phases: bool = False) -> None:
    """Print some of a run's records, as `fedwitness.ledger` returns them."""
    from ..runs.entries import read_task

    task = None if records else read_task(run)
    if not records:
        say(f"No {'' if phases else 'model '}record matches.")
    for task_id, group in groupby(records, lambda record: record["task_id"]):
        if records[0]["task_id"] != records[-1]["task_id"]:
            say(text(task_id, "bold"))
        task = read_task(run, task_id)
        _print_task_records(list(group), task, phases)
    if task and task.secure and not phases:
        say("Under secure aggregation no client publishes a model. --phases lists their keys and each step.")


def score_columns(task: Task | None) -> dict[str, str]:
    """Return the headers and the records' fields of the scores that a task's clients report."""
    if task is None or task.metric == "accuracy":
        return {"train": "training_accuracy", "test": "test_accuracy"}
    return {f"{task.metric} before": "base_score", f"{task.metric} after": "test_score"}


def _print_task_records(records: list[dict[str, Any]], task: Task | None, phases: bool) -> None:
    # A global record has the clients' mean accuracies and loss, and no other score.
    scores = score_columns(task if any(record["role"] == "local" for record in records) else None)
    if task and task.secure:
        scores = (scores if task.targets != "numbers" else {}) | {"loss": "training_loss"}
    print_table(
        ("block", "round", "node", "role", "samples", *scores, "model", "detail" if phases else "excluded"),
        (
            (
                *(record[name] for name in ("block", "round_id", "node_id")),
                record.get("phase", record["role"]),
                record.get("num_samples", "-"),
                *(figure(record.get(name)) for name in scores.values()),
                record.get("sha256", "-")[:8],
                _detail(record),
            )
            for record in records
        ),
        numeric=(0, 1, *range(4, 5 + len(scores))),
    )


def _detail(record: dict[str, Any]) -> str:
    if "phase" in record:
        from ..runs.secure_rounds import describe_phase

        return describe_phase(record)
    if "holder" in record:
        from ..runs.witness_records import describe_witnessing

        return describe_witnessing(record)
    if record["role"] == "scoring":
        return f"asks {', '.join(record['silos'])} to score {record['model']['sha256'][:8]}"
    if record["role"] == "score":
        figures = ", ".join(f"{name} {figure(value)}" for name, value in record.get("figures", {}).items())
        return str(record.get("refusal") or figures or "masked")
    excluded = ", ".join(f"{node} ({why})" for node, why in record.get("excluded", {}).items())
    return str(record.get("reason", excluded))


def print_localisation(rounds: "list[Localisation]", *, in_full: bool) -> None:
    for found in rounds:
        answer = ", ".join(found.accused) or ("nobody" if found.scores else "cannot tell")
        say(text(f"round {found.round_id}: {answer}", "bold" if found.accused or in_full else ""))
        if shown := sorted(found.scores if in_full else found.accused, key=lambda client: -found.scores[client]):
            rows = ((f"  {client}", f"{found.scores[client]:.2f}", found.reasons[client]) for client in shown)
            print_table(("  client", "score", "reason") if in_full else ("", "", ""), rows, numeric=(1,))
        by_reason = defaultdict(list)
        for client, why in found.unchecked.items():
            by_reason[why].append(client)
        for why, clients in by_reason.items():
            say(f"  Not checked, {', '.join(clients)}: {why}")
    if not rounds:
        say("No round has closed.")
    elif rounds[0].note:
        say(rounds[0].note)


def print_warnings(result: "RunResult") -> None:
    for warning in result.summary["warnings"]:
        say(text("Warning: ", "bold yellow"), warning, console=err)


def print_result(result: "RunResult") -> None:
    summary = result.summary
    rounds = counted(summary["rounds"], "round")
    out.print()
    if result.audit:
        print_audit(result.audit)
        out.print()
    name = "Accuracy" if result.metric == "accuracy" else result.metric
    say(f"{name} {figure(result.score)} after {rounds}, in {summary['seconds']:.1f} s.")
    measured = own_metric_first(result.metric, {"accuracy": result.accuracy, **summary["metrics"]})
    del measured[result.metric]
    if measured:
        say(", ".join(f"{name} {figure(value)}" for name, value in measured.items()))
    if (positive := summary.get("positive_class")) is not None:
        say(f"Positive class: {positive}")
    if secure := summary.get("secure_aggregation"):
        from ..runs.secure_rounds import describe_rounding, describe_terms

        error = secure["rounding_error"]
        rounding = "No sum was opened." if error is None else f"Rounding error: {describe_rounding(error)}."
        say(f"Secure aggregation: {describe_terms(secure)}. {rounding}")
    if privacy := summary["privacy"]:
        epsilon = "unknown" if privacy["epsilon"] is None else f"{privacy['epsilon']:.3g}"
        say(f"Privacy: ε = {epsilon} at δ = {privacy['delta']:g}. It covers: {privacy['covers']}")
    say(f"Final model: {result.final_model}")
    if summary["anchor"]:
        print_anchor(summary["anchor"])
    say(f"Run folder: {result.folder}")
    if result.audit:
        say(f"Report: {result.folder / 'report.html'}")


def print_sweep(result: "SweepResult") -> None:
    for table in result.tables:
        out.print()
        say(text(table.title, "bold"))
        print_table(table.header, table.rows)
    out.print()
    page = "report.html, " if (result.folder / "report.html").exists() else ""
    say(f"{page}results.csv, table.md, table.tex and the runs are in {result.folder}")


def print_anchor(receipt: dict[str, Any]) -> None:
    block = receipt["checkpoint"]["height"] - 1
    say(f"Anchored through block {block} on chain {receipt['chain_id']}, in {receipt['transaction']}")
    say(f"An auditor checks it with --anchor {receipt['sender']}")


def print_next_steps(folder: Path) -> None:
    run, checkpoint = shlex.quote(str(folder)), shlex.quote(str(folder / "checkpoint.json"))
    out.print()
    say(text("Try next", "bold"))
    for command in (
        f"ledger {run} --round 2",
        f"audit {run} --checkpoint {checkpoint}",
        f"evidence {run} --out {shlex.quote(f'{folder}-evidence')}",
        f"debug {run}",
        "run drop",
        "run cheating-server",
        "list",
    ):
        say(f"  {_program()} {command}")


def _program() -> str:
    """Return a command that works in the user's shell, where the environment may not be active."""
    script = Path(sys.executable).with_name("fedwitness")
    if shutil.which("fedwitness"):
        return "fedwitness"
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m fedwitness"
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))


def print_catalogue(catalogue: dict[str, list[dict[str, Any]]]) -> None:
    width = max(len(entry["name"]) for entries in catalogue.values() for entry in entries)
    for kind, entries in catalogue.items():
        say(text(kind, "bold"))
        print_table(("", ""), ((f"  {entry['name']:<{width}}", _about(entry)) for entry in entries))
        out.print()
    say("Every attack also takes clients, from_round and to_round, and one on traffic takes direction.")


def _about(entry: dict[str, Any]) -> str:
    parameters = ", ".join(f"{name}: {json.dumps(value)}" for name, value in entry["parameters"].items())
    return (
        str(entry["about"])
        + (f" ({parameters})" if parameters else "")
        + (f"\n{entry['paper']}" if entry["paper"] else "")
    )
