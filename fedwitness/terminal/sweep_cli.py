"""Runs a sweep with its display, and defines `fedwitness worst-case`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import FedwitnessError
from . import reports
from .options import Json, Ray, Settings
from .output import INTERRUPTED, counted, err, out, print_json, print_table, say, text

if TYPE_CHECKING:
    from ..scenarios.loading import Plan
    from ..sweeps.worst_case.study import StudyPlan

app = typer.Typer()


@app.command("worst-case")
def worst_case(
    rule: Annotated[
        str,
        typer.Argument(
            metavar="RULE", help="An aggregator or a defence: median, my.py:Rule, nnm+median, '{name: krum, keep: 3}'."
        ),
    ],
    scenario: Annotated[
        str | None,
        typer.Option("--scenario", metavar="FILE", help="The data, model and clients. Default: MNIST, 10 clients."),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="A new folder, or an earlier worst case's to go on.")
    ] = None,
    settings: Settings = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="A rule to compare with, or none. Default: standard.")
    ] = None,
    attacks: Annotated[
        list[str] | None, typer.Option("--attack", metavar="ATTACK", help="Written like a rule. Default: library.")
    ] = None,
    without: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out this attack.")] = None,
    attackers: Annotated[
        int | None, typer.Option(metavar="N", help="How many clients attack. Default: a fifth.")
    ] = None,
    skews: Annotated[
        list[str] | None,
        typer.Option("--skew", metavar="ALPHA", help="Dirichlet's alpha, or a partition. Default: iid, 1 and 0.1."),
    ] = None,
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", metavar="N", help="Default: the scenario's and the next two.")
    ] = None,
    keep_runs: Annotated[
        bool, typer.Option("--keep-runs", help="Keep each run's models, and audit it, as the scenario says.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would run, and count the runs.")] = False,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Find a rule's worst case over the attacks, beside the standard rules'.

    Repeat --against, --attack, --without, --skew or --seed for more values.
    """
    from ..scenarios.loading import parse_overrides
    from ..sweeps.worst_case.planning import Options, plan_worst_case

    options = Options(against or (), attacks or (), without or (), attackers, skews or (), seeds or (), keep_runs)
    plan = plan_worst_case(rule, scenario, parse_overrides(settings or []), options)
    for note in plan.study.notes:
        say(text("Note: ", "bold yellow"), note, console=err)
    if dry_run:
        _print_study(plan, as_json)
    else:
        run_sweep_shown(plan, folder, ray, as_json)


def run_sweep_shown(plan: "Plan", folder: Path | None, ray: str | None, as_json: bool) -> None:
    """Run a sweep, and print its progress and its results. Raises if a run failed."""
    from ..sweeps.sweep import default_folder, run_sweep
    from ..sweeps.worst_case.study import StudyPlan
    from .live import SweepDisplay

    display, folder = SweepDisplay(), folder or default_folder(plan)
    try:
        with display.bar:
            result = run_sweep(plan, folder, ray, display)
    except KeyboardInterrupt:
        say(f"Interrupted. Go on with: fedwitness resume {folder}", console=err)
        raise typer.Exit(INTERRUPTED) from None
    if as_json:
        print_json(result.as_json())
    else:
        reports.print_sweep(result)
        if isinstance(plan, StudyPlan):
            say("So are worst_case.csv, by_attack.csv and worst_case.json. The heat maps are in report.html.")
            say(f"Save them with: fedwitness report {shlex.quote(str(folder))} --export DIR")
    if warned := len(result.warned):
        say(
            text("Warning: ", "bold yellow"),
            f"{warned} of the runs have warnings, which results.csv lists.",
            console=err,
        )
    if result.failed:
        raise FedwitnessError(
            f"{len(result.failed)} of {len(result.rows)} runs failed. Try those again with: fedwitness resume {folder}"
        )


def _print_study(plan: "StudyPlan", as_json: bool) -> None:
    from ..sweeps.worst_case.tables import left_out_tables

    study, axes = plan.study, plan.axes
    if as_json:
        print_json({"runs": len(plan.runs), "skews": axes["skew"], "seeds": axes["seed"]} | study.as_json())
        return
    parts = counted(len(study.rules), "rule"), f"{counted(len(study.attacks), 'attack')} and none"
    sizes = ", ".join([*parts, *(counted(len(axes[key]), key) for key in ("skew", "seed"))])
    say(text(counted(len(plan.runs), "run"), "bold"), f": {sizes}")
    say(f"Each has {counted(study.rounds, 'round')}, and {study.attackers} of its {study.clients} clients attack.")
    say(f"Skews: {', '.join(axes['skew'])}. Seeds: {', '.join(map(str, axes['seed']))}.")
    for noun, entries in ("rule", study.rules), ("attack", study.attacks):
        out.print()
        print_table((noun, "settings"), entries.items())
    for table in left_out_tables(study):
        out.print()
        say(text(table.title, "bold"))
        print_table(table.header, table.rows)
