"""Defines the commands. Each imports what it needs when it runs, so that the others stay quick."""

import gc
import io
import os
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedwitness

from .. import api
from ..errors import FedwitnessError, InputError
from . import (
    debug_cli,
    disclose_cli,
    explore_cli,
    export_cli,
    network_cli,
    reports,
    series_cli,
    serve_cli,
    sweep_cli,
    trace_cli,
)
from .audit_process import INCOMPLETE, ProofFound
from .options import (
    Checkpoint,
    Disclosures,
    Json,
    Model,
    Out,
    Ray,
    ReplayedRounds,
    Round,
    Rpc,
    Rules,
    Run,
    Secret,
    Settings,
)
from .output import INTERRUPTED, counted, err, out, print_json, say, text
from .story import tell_story

if TYPE_CHECKING:
    from fedwitness.fl_nodes.events import Emit

    from ..scenarios.loading import Plan
    from ..simulation.run_result import RunResult
    from .live import Narrator, RunDisplay

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(network_cli.app, name="network")
app.add_typer(sweep_cli.app)
app.add_typer(debug_cli.app)
app.add_typer(explore_cli.app)
app.add_typer(disclose_cli.app)
app.add_typer(trace_cli.app)
app.add_typer(export_cli.app)
app.add_typer(serve_cli.app)
serve_cli.silo.add_typer(series_cli.app)
app.add_typer(serve_cli.silo, name="silo")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Federated learning that a ledger coordinates: run it, attack it, audit it."""
    if version:
        say(f"fedwitness {fedwitness.__version__}")
        raise typer.Exit


@app.command()
def demo(
    story: Annotated[str | None, typer.Argument(metavar="[consortium]", help="The demo with hospitals.")] = None,
    folder: Out = None,
    ledger: Annotated[str, typer.Option(metavar="NAME", help="embedded or fabric.")] = "embedded",
    settings: Settings = None,
    pause: Annotated[bool, typer.Option("--pause", help="With consortium: wait for Enter between acts.")] = False,
) -> None:
    """Train on MNIST with two clients, and show each step. Or watch hospitals catch a server that cheats."""
    if story is not None or pause:
        tell_story(story, folder, pause, has_settings=bool(settings) or ledger != "embedded")
        return
    say(
        text(
            "A server and its clients publish metadata on a ledger, and fetch the models from each other.",
            "bold",
        )
    )
    result = _run(_load("demo", [f"ledger={ledger}", *(settings or [])]), folder, narrate=True)
    out.print()
    say(text("The ledger's model records", "bold"))
    reports.print_records(fedwitness.ledger(result.folder), result.folder)
    reports.print_result(result)
    reports.print_warnings(result)
    reports.print_next_steps(result.folder)


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(metavar="SCENARIO", help="A YAML file, or a bundled scenario's name.")],
    folder: Out = None,
    settings: Settings = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check it, and print it with its defaults.")] = False,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Run a scenario, a sweep or a FADO config."""
    plan = _load(scenario, settings)
    if dry_run:
        _print_plan(plan, as_json)
        return
    if api.runnable(plan, ray).axes:
        sweep_cli.run_sweep_shown(plan, folder, ray, as_json)
    else:
        _print_run(_run(plan, folder, narrate=False), as_json)


@app.command()
def resume(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run or a sweep.")],
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Resume a run or a sweep, however it was stopped."""
    from ..simulation.runner import resume_run
    from ..sweeps.sweep import stored_plan
    from .live import RunDisplay

    if api.is_sweep(folder, ray):
        sweep_cli.run_sweep_shown(stored_plan(folder), folder, ray, as_json)
    else:
        _print_run(_watched(RunDisplay(), partial(resume_run, folder)), as_json)


@app.command()
def ledger(
    run: Run,
    round_id: Round = None,
    node: Annotated[str | None, typer.Option(metavar="ID", help="Only this node.")] = None,
    phases: Annotated[
        bool, typer.Option("--phases", help="Add declines, witnesses' records, and the steps of secure aggregation.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List a run's model records."""
    records = fedwitness.ledger(run, round_id, node, phases=phases)
    if as_json:
        print_json(records)
    else:
        reports.print_records(records, run, phases=phases)


@app.command()
def evidence(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a deployed server's folder.")],
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty folder, outside RUN.")],
    with_local_models: Annotated[
        bool, typer.Option("--with-local-models", help="Add the clients' own models, which can reveal their data.")
    ] = False,
    ledger: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take the ledger from this folder, such as the gateway's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write what an auditor needs into a folder, and list what it holds."""
    from .evidence_listing import print_evidence

    written = fedwitness.evidence(run, folder, with_local_models=with_local_models, ledger=ledger)
    if as_json:
        print_json(written.as_json())
    else:
        print_evidence(written)


@app.command()
def audit(
    run: Annotated[
        Path | None,
        typer.Argument(metavar="RUN", help="A run or evidence folder. With --network, it needs only nodes/."),
    ] = None,
    checkpoint: Checkpoint = None,
    anchor: Annotated[
        str | None, typer.Option(metavar="SENDER", help="Check against the anchors that this account sent.")
    ] = None,
    rpc: Rpc = None,
    network: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Read a live channel: a network's folder or a connection file."),
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="With --network: only this task.")] = None,
    rules: Rules = None,
    secret: Secret = None,
    disclosures: Disclosures = None,
    rounds: ReplayedRounds = None,
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Check a run's history. Exits 0 if valid, 1 if invalid, 3 if incomplete."""
    report = api.audit(
        run,
        checkpoint,
        anchor=anchor,
        rpc=rpc,
        network=network,
        task=task,
        rules=rules or (),
        secret=secret,
        disclosures=disclosures or (),
        rounds=rounds or (),
        model=model,
    )
    try:
        if as_json:
            print_json(report.as_json())
        else:
            reports.print_audit(report)
        print(end="", flush=True)
    finally:
        if report.verdict == "invalid":  # Also if nobody reads the output.
            raise ProofFound
    raise typer.Exit(0 if report.verdict == "valid" else INCOMPLETE)


@app.command()
def anchor(
    run: Run,
    rpc: Rpc = None,
    keystore: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The account. Default: the key in FEDWITNESS_EVM_KEY.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a run's checkpoint to an EVM chain."""
    must_ask = keystore and "FEDWITNESS_EVM_PASSWORD" not in os.environ and sys.stdin.isatty()
    password = typer.prompt("Keystore password", hide_input=True, err=True) if must_ask else None
    (print_json if as_json else reports.print_anchor)(fedwitness.anchor(run, rpc, keystore, password))


@app.command("list")
def list_names(as_json: Json = False) -> None:
    """List all that a scenario can name."""
    (print_json if as_json else reports.print_catalogue)(fedwitness.catalogue())


def _load(source: str, settings: list[str] | None) -> "Plan":
    from ..scenarios.loading import load_new_plan, parse_overrides

    plan = load_new_plan(source, parse_overrides(settings or []))
    for note in plan.notes:
        say(note, console=err)
    return plan


def _run(plan: "Plan", folder: Path | None, *, narrate: bool) -> "RunResult":
    from ..simulation.runner import run_scenario
    from .live import Narrator, RunDisplay

    if plan.axes:
        raise InputError("the demo is one run. For a sweep, use `fedwitness run demo`.")
    scenario = plan.runs[0][1]
    return _watched(
        Narrator(scenario) if narrate else RunDisplay(), partial(run_scenario, scenario, plan.origin, folder)
    )


def _watched(display: "RunDisplay | Narrator", job: Callable[["Emit"], "RunResult"]) -> "RunResult":
    """Run the job with a live display. On Ctrl-C, say how to resume it, and exit."""
    try:
        with display:
            return job(display)
    except KeyboardInterrupt:
        advice = f" Go on with: fedwitness resume {shlex.quote(display.folder)}" if display.folder else ""
        say(f"Interrupted.{advice}", console=err)
        raise typer.Exit(INTERRUPTED) from None


def _print_run(result: "RunResult", as_json: bool) -> None:
    if as_json:
        print_json(result.summary | {"folder": str(result.folder)})
    else:
        reports.print_result(result)
    reports.print_warnings(result)


def _print_plan(plan: "Plan", as_json: bool) -> None:
    """Print the first run's scenario, with the sweep that gives the others."""
    from ..scenarios.resolving import as_written
    from ..settings.yaml_text import write_yaml

    values = as_written(plan.runs[0][1]) | ({"sweep": plan.axes} if plan.axes else {})
    if as_json:
        print_json({"runs": len(plan.runs), "scenario": values} | ({"notes": plan.notes} if plan.notes else {}))
        return
    if plan.notes and values.pop("sweep", None):  # A FADO config's keys are not a scenario's.
        print(f"# The first run of a sweep over {plan.axes}")
    print(f"# {counted(len(plan.runs), 'run')}\n{write_yaml(values)}", end="")


def run_command() -> None:
    """Run the command in `sys.argv`, and turn an error into its message and exit code."""
    # A scheduler's stop and a closed terminal end a run as Ctrl-C does, unless nohup says otherwise.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that cannot show a user's text.
    try:
        app(prog_name="fedwitness")
    except (FedwitnessError, OSError) as error:
        say(text("Error: ", "bold red"), str(error), console=err)
        sys.exit(error.exit_code if isinstance(error, FedwitnessError) else 1)
    finally:
        gc.freeze()  # Otherwise Python spends a tenth of a second on garbage as it exits.
