"""The commands `export`, `predict` and `verify`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import fedwitness

from .options import Checkpoint, Json, Model, Rules, Secret
from .output import counted, err, figure, print_json, print_table, say, text

app = typer.Typer()

Exported = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `export` wrote.")]
History = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, an evidence folder or a role's folder.")]
Objective = Annotated[
    str | None, typer.Option("--objective", metavar="FILE.py:OBJECT", help="An objective of your own that it may run.")
]


@app.command()
def export(
    run: History,
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty folder.")],
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write the model as ONNX.")] = False,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Default: the last task that finished.")] = None,
    model: Model = None,
    objective: Objective = None,
    checkpoint: Checkpoint = None,
    rules: Rules = None,
    secret: Secret = None,
    as_json: Json = False,
) -> None:
    """Write the final model with its preprocessing, its classes and a model card."""
    written = fedwitness.export(
        run,
        folder,
        task=task,
        onnx=onnx,
        model=model,
        objective=objective,
        checkpoint=checkpoint,
        rules=rules or (),
        secret=secret,
    )
    if as_json:
        print_json(written.as_json())
        return
    say(f"Wrote the final model of {written.task_id} to {folder}: {', '.join(written.files)}.")
    _print_verdict(written.verdict, run)
    _print_notes(written.notes)
    say(f"Use it with: fedwitness predict {shlex.quote(str(folder))} FILE --out predictions.csv")


@app.command()
def predict(
    folder: Exported,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Tables, .npz files, pictures or folders of pictures.")
    ],
    out: Annotated[Path, typer.Option("--out", metavar="CSV", help="The file for the predictions.")],
    onnx: Annotated[bool, typer.Option("--onnx", help="Run model.onnx, with ONNX Runtime.")] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How these files differ, such as data.encoding=cp1252."),
    ] = None,
    model: Model = None,
    objective: Objective = None,
    as_json: Json = False,
) -> None:
    """Run an exported model on new inputs. If they have labels, print its metrics."""
    from ..scenarios.loading import parse_overrides

    overrides = parse_overrides(settings or [])
    result = fedwitness.predict(folder, files, out, onnx=onnx, model=model, objective=objective, overrides=overrides)
    if as_json:
        print_json(result.as_json())
        return
    _print_notes(result.notes)
    say(f"Wrote {counted(len(result), 'prediction')} to {out}.")
    if result.metrics:
        positive = f", where the positive class is {result.positive}" if result.positive is not None else ""
        say(f"On the {counted(result.labelled, 'input')} with a label{positive}:")
        print_table(("", ""), ((name, figure(value)) for name, value in result.metrics.items()), numeric=(1,))


@app.command()
def verify(
    folder: Exported,
    run: History,
    model: Model = None,
    objective: Objective = None,
    checkpoint: Checkpoint = None,
    rules: Rules = None,
    secret: Secret = None,
    as_json: Json = False,
) -> None:
    """Say whether an exported model is the one that a history made. Exits 0 if it is, and 1 if not."""
    found = fedwitness.verify(
        folder, run, model=model, objective=objective, checkpoint=checkpoint, rules=rules or (), secret=secret
    )
    if as_json:
        print_json(found.as_json())
    elif found.is_verified:
        say(text("Verified", "bold green"), f": {folder} is the model that the task {found.task_id} in {run} made.")
        _print_verdict(found.verdict, run)
    else:
        say(text("Not verified", "bold red"), f": {folder} against {run}.")
        for part, problem in found.problems.items():
            say(text(f"  {part}: ", "bold"), problem)
    _print_notes(found.notes * (not as_json))
    raise typer.Exit(0 if found.is_verified else 1)


def _print_verdict(verdict: str | None, run: Path) -> None:
    why = f" To see why: fedwitness audit {shlex.quote(str(run))}" * (verdict != "valid")
    say("The audit finds its history ", text(verdict, "bold red" if verdict == "invalid" else "bold"), f".{why}")


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        say(text("Note: ", "bold yellow"), note, console=err)
