"""The command `trace`, and how a trace is printed."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedwitness

from .options import Json, Model, Reference, Rules, Scenario, Secret
from .output import out, print_json, print_table, say, text

if TYPE_CHECKING:
    from ..runs.trace_report import TraceReport

app = typer.Typer()

_MOST_ROWS = 20


@app.command()
def trace(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, evidence with local models, or a server's folder.")
    ],
    inputs: Annotated[
        Path, typer.Option("--input", metavar="FILE", help="An .npz with x and the right labels y, or a table.")
    ],
    reference: Reference = None,
    model: Model = None,
    scenario: Scenario = None,
    rules: Rules = None,
    secret: Secret = None,
    ledger: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take the ledger from this folder, such as the gateway's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find who taught the model its mistakes on some inputs."""
    found = fedwitness.trace(
        run,
        inputs,
        reference=reference,
        model=model,
        scenario=scenario,
        rules=rules or (),
        secret=secret,
        ledger=ledger,
    )
    if as_json:
        print_json(found.as_json())
        return
    print_trace(found)
    if found.accused and not found.groups and (run / "scenario.yaml").is_file():
        options = f" --scenario {shlex.quote(str(scenario))}" * bool(scenario)
        say(
            f"To train again without them, start `fedwitness debug {shlex.quote(str(run))}{options}`, and give it ",
            "`trace FILE`, `remove accused` and `restart`.",
        )


def print_trace(found: "TraceReport") -> None:
    """Print the mistakes, the contributions of the clients and the rounds, and who is accused."""
    say(found.mistakes_in_words)
    say("A contribution above 0 raised the margin: the wrong answer's lead. A share is a part of all such push.")
    out.print()
    nodes = found.node_rows[: max(_MOST_ROWS, len(found.accused))]
    print_table(
        (found.noun, "contribution", "share", "score", ""),
        (
            (
                row.node,
                f"{row.contribution:+z.2f}",
                f"{row.share:.0%}",
                "-" if row.score is None else f"{row.score:z.1f}",
                "accused" * row.is_accused,
            )
            for row in nodes
        ),
        numeric=(1, 2, 3),
    )
    _print_rest(len(found.contributions) - len(nodes), found.noun)
    rounds, columns = found.largest_rounds(_MOST_ROWS), 4 if found.accused else 3
    print_table(
        ("round", "contribution", "share", "by the accused")[:columns],
        ((r.round, f"{r.contribution:+z.2f}", f"{r.share:.0%}", f"{r.by_accused:+z.2f}")[:columns] for r in rounds),
        numeric=range(columns),
    )
    _print_rest(len(found.rounds) - len(rounds), "round")
    say(found.accounted_in_words)
    say(text(found.verdict, "bold red" if found.accused else "bold"), f". {found.reason}")
    for note in found.notes:
        say(text("Note: ", "bold yellow"), note)
    say(f"A score above {found.bound:.3g} accuses. {found.caution}")


def _print_rest(count: int, noun: str) -> None:
    if count:
        say(f"... and {count} more {noun}{'s' * (count > 1)} that contributed less, which --json lists.")
    out.print()
