"""Defines `fedwitness explore`."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import fedwitness

from .options import Checkpoint, Rules, Secret
from .output import say

app = typer.Typer()


@app.command()
def explore(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run, a sweep, a role or evidence.")],
    port: Annotated[
        int, typer.Option(metavar="N", help="The port on 127.0.0.1. Default: a free one.", show_default=False)
    ] = 0,
    checkpoint: Checkpoint = None,
    rules: Rules = None,
    secret: Secret = None,
) -> None:
    """Serve the report as a live page, on this machine only."""
    from threadpoolctl import threadpool_limits

    os.nice(19)  # The run comes first.
    with fedwitness.explore(run, port, checkpoint=checkpoint, rules=rules or (), secret=secret) as explorer:
        say(f"Open {explorer.url} in a browser. Ctrl-C stops serving it.")
        sys.stdout.flush()
        with threadpool_limits(1), suppress(KeyboardInterrupt):
            explorer.wait()
