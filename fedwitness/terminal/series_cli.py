"""The commands `fedwitness silo next` and `fedwitness silo withdraw`."""

from typing import Annotated

import typer

from .output import say
from .serve_cli import Config, ServerFile

app = typer.Typer()


@app.command("next")
def next_task(
    config: ServerFile,
    from_last_model: Annotated[bool, typer.Option("--from-last-model", help="Train on from the final model.")] = False,
) -> None:
    """Ask for another task with the same members, as the server's config now describes it."""
    from ..deployment.config import ServerConfig, blaming
    from ..deployment.succession import ask_for_next

    with blaming(config):
        number = ask_for_next(ServerConfig.read(config), from_last_model)
    say(f"Task {number} begins once the server and the clients are running. Start those that have exited.")


@app.command()
def withdraw(
    config: Config,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="With the server's config: the silo that withdraws.")
    ] = None,
) -> None:
    """Take a silo out of the consortium for good, and all that it has added out of the model."""
    from ..deployment.config import ClientConfig, ServerConfig, blaming
    from ..deployment.withdrawal import withdraw_member, withdraw_self

    with blaming(config):
        if name:
            task_id = withdraw_member(ServerConfig.read(config), name)
        else:
            name = (settings := ClientConfig.read(config)).name
            task_id = withdraw_self(settings)
    say(f"The withdrawal of {name} is on the ledger, in {task_id}.")
    say("The others train on without it, once the server and they are running.")
