"""The commands. Each imports what it needs when it runs, so that the others stay quick."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedwitness

from ..errors import FedwitnessError
from . import network_cli, reports
from .output import err, out, print_json, say, text

if TYPE_CHECKING:
    from ..running.runner import RunResult

INTERRUPTED = 130
_AUDIT_EXIT_CODES = {"valid": 0, "invalid": 1, "incomplete": 3}

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.add_typer(network_cli.app, name="network")

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="A new or empty folder. Default: runs/NAME-TIME.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as clients.count=10."),
]
Rpc = Annotated[
    str | None, typer.Option("--rpc", metavar="URL", help="An EVM node. Default: FEDWITNESS_EVM_RPC.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Federated learning that a ledger coordinates: run it, attack it, audit it."""
    if version:
        say(f"fedwitness {fedwitness.__version__}")
        raise typer.Exit


@app.command()
def demo(
    folder: Out = None,
    ledger: Annotated[str, typer.Option(metavar="NAME", help="embedded or fabric.")] = "embedded",
    settings: Settings = None,
) -> None:
    """Train on MNIST with two clients, and show each step."""
    say(
        text(
            "A server and its clients publish metadata on a ledger, and fetch the models from each other.",
            "bold",
        )
    )
    result = _run("demo", folder, [f"ledger={ledger}", *(settings or [])], narrate=True)
    out.print()
    say(text("The ledger's model records", "bold"))
    reports.print_records(fedwitness.ledger(result.folder))
    reports.print_result(result)
    reports.print_warnings(result)
    reports.print_next_steps(result.folder)


@app.command()
def run(
    scenario: Annotated[
        str, typer.Argument(metavar="SCENARIO", help="A YAML file, or a bundled scenario's name.")
    ],
    folder: Out = None,
    settings: Settings = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it, and print it with its defaults.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a scenario."""
    if dry_run:
        _print_scenario(scenario, settings, as_json)
        return
    result = _run(scenario, folder, settings, narrate=False)
    if as_json:
        print_json(result.summary | {"folder": str(result.folder)})
    else:
        reports.print_result(result)
    reports.print_warnings(result)


@app.command()
def ledger(
    run: Run,
    round_id: Annotated[
        int | None, typer.Option("--round", metavar="N", min=1, help="Only this round.")
    ] = None,
    node: Annotated[str | None, typer.Option(metavar="ID", help="Only this node.")] = None,
    as_json: Json = False,
) -> None:
    """List a run's model records."""
    (print_json if as_json else reports.print_records)(fedwitness.ledger(run, round_id, node))


@app.command()
def audit(
    run: Run,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A checkpoint.json that was kept elsewhere.")
    ] = None,
    anchor: Annotated[
        str | None, typer.Option(metavar="SENDER", help="Check against the anchors that this account sent.")
    ] = None,
    rpc: Rpc = None,
    network: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Read a live channel: a network's folder or a connection file."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a run's history. Exits 0 if valid, 1 if invalid, 3 if incomplete."""
    report = fedwitness.audit(run, checkpoint, anchor=anchor, rpc=rpc, network=network)
    if as_json:
        print_json(report.as_json())
    else:
        reports.print_audit(report)
    raise typer.Exit(_AUDIT_EXIT_CODES[report.verdict])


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
    """List the scenarios, attacks, data sets and models."""
    (print_json if as_json else reports.print_catalogue)(fedwitness.catalogue())


def _run(source: str, folder: Path | None, settings: list[str] | None, *, narrate: bool) -> "RunResult":
    from ..running.runner import run_loaded
    from ..scenarios.loading import load_scenario, parse_overrides
    from .live import Narrator, RunDisplay

    scenario, origin = load_scenario(source, parse_overrides(settings or []))
    display = Narrator(scenario) if narrate else RunDisplay(scenario)
    try:
        with display:
            return run_loaded(scenario, origin, folder, display)
    except KeyboardInterrupt:
        say(f"Interrupted. What the run did so far is in {display.folder}", console=err)
        raise typer.Exit(INTERRUPTED) from None


def _print_scenario(source: str, settings: list[str] | None, as_json: bool) -> None:
    from ..scenarios.loading import load_scenario, parse_overrides
    from ..scenarios.resolving import as_written
    from ..settings.yaml_text import write_yaml

    values = as_written(load_scenario(source, parse_overrides(settings or []))[0])
    if as_json:
        print_json({"runs": 1, "scenario": values})
    else:
        print(write_yaml(values), end="")


def main() -> None:
    # A scheduler's stop and a closed terminal end a run as Ctrl-C does, unless nohup says otherwise.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="fedwitness")
    except (FedwitnessError, OSError) as error:
        say(text("Error: ", "bold red"), str(error), console=err)
        sys.exit(error.exit_code if isinstance(error, FedwitnessError) else 1)
