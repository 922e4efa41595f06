"""Defines `fedwitness explore`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import fedwitness

from ..explorer.priority import lower_priority, move_to_own_session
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
    move_to_own_session()
    with fedwitness.explore(run, port, checkpoint=checkpoint, rules=rules or (), secret=secret) as explorer:
        from threadpoolctl import threadpool_limits

        threadpool_limits(1)
        say(f"Open {explorer.url} in a browser. Ctrl-C stops serving it.")
        sys.stdout.flush()
        explorer.has_met_a_run.wait()
        lower_priority()
        explorer.wait()
