"""The commands that look into a run: debug, localize and report."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import fedwitness

from ..errors import InputError
from . import reports
from .options import (
    Checkpoint,
    Disclosures,
    Json,
    Model,
    Reference,
    ReplayedRounds,
    Round,
    Rules,
    Run,
    Scenario,
    Secret,
)
from .output import INTERRUPTED, print_json, say

app = typer.Typer()


@app.command()
def debug(
    run: Run,
    script: Annotated[Path | None, typer.Option(metavar="FILE", help="Run these commands, and quit.")] = None,
    commands: Annotated[
        list[str] | None, typer.Option("--command", "-c", metavar="TEXT", help="Likewise, after those of --script.")
    ] = None,
    scenario: Scenario = None,
) -> None:
    """Step through a run, live or finished, and restart a round."""
    from .debug_shell import Shell, lines_of_stdin, read_script

    lines = [*(read_script(script) if script else ()), *((f"-c {line!r:.40}", line) for line in commands or ())]
    shell = Shell(fedwitness.debug(run, scenario), scenario)
    try:
        if script or commands:
            shell.play(lines)
        elif sys.stdin.isatty():
            shell.interact()
        else:
            shell.play(lines_of_stdin())
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    finally:
        shell.debugger.close()


@app.command()
def localize(
    run: Run,
    round_id: Round = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="default or feddebug.")] = "default",
    faults: Annotated[int | None, typer.Option(metavar="N", help="For feddebug: how many to accuse.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="FILE.py:FUNCTION", help="For feddebug: a model of your own.")
    ] = None,
    input_shape: Annotated[
        str | None, typer.Option(metavar="C,H,W", help="For feddebug, if the ledger does not declare it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the faulty clients of each round, from the public files."""
    sizes = input_shape.split(",") if input_shape else []
    if not all(size.strip().isdecimal() and len(size) < 9 and int(size) for size in sizes):
        raise InputError("--input-shape takes whole numbers with commas between, such as 1,28,28")
    shape = list(map(int, sizes))
    found = fedwitness.localize(run, round_id, method=method, faults=faults, model=model, input_shape=shape)
    if as_json:
        print_json({"rounds": list(map(asdict, found))})
    else:
        reports.print_localisation(found, in_full=round_id is not None)


@app.command()
def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run or of a sweep.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: report.html in that folder.")] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write the plots as SVG, PNG and PDF, and tables as CSV.")
    ] = None,
    checkpoint: Checkpoint = None,
    rules: Rules = None,
    secret: Secret = None,
    disclosures: Disclosures = None,
    rounds: ReplayedRounds = None,
    inputs: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Also trace the mistakes on these inputs.")
    ] = None,
    reference: Reference = None,
    model: Model = None,
    scenario: Scenario = None,
) -> None:
    """Audit a run, and write its page."""
    page = fedwitness.report(
        run,
        out,
        export,
        checkpoint=checkpoint,
        rules=rules or (),
        secret=secret,
        disclosures=disclosures or (),
        rounds=rounds or (),
        inputs=inputs,
        reference=reference,
        model=model,
        scenario=scenario,
    )
    say(f"Report: {page}")
