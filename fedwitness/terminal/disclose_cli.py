"""Defines `fedwitness disclose`."""

from pathlib import Path
from typing import Annotated

import typer

import fedwitness

from .options import Json
from .output import err, out, print_json, say, text

app = typer.Typer()


@app.command()
def disclose(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a deployed client's own folder.")],
    node: Annotated[str, typer.Option(metavar="ID", help="The client.")],
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The file to write. It holds the client's data.")],
    data: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="In place of data.path: the data as it was committed.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Open a client's committed data, for one auditor."""
    written = fedwitness.disclose(run, node, file, data=data or ())
    if as_json:
        print_json(written.as_json())
    else:
        say(f"Wrote {written.path}. The auditor checks it with: fedwitness audit RUN --disclosure FILE")
    for note in written.notes:
        say(text(note, "bold yellow"), console=err if as_json else out)
