"""The commands `fedwitness serve` and `fedwitness silo`."""

import logging
import os
import sys
import traceback
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import FedwitnessError, InputError
from .options import Json
from .output import err, print_json, print_table, say, text

if TYPE_CHECKING:
    from ..deployment.owner import Owner

app = typer.Typer()
silo = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Admit and remove silos, and check their health.")


class RoleName(StrEnum):
    gateway = "gateway"
    server = "server"
    client = "client"
    interceptor = "interceptor"


Role = Annotated[RoleName, typer.Argument(metavar="ROLE", help="gateway, server, client or interceptor.")]
Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The role's YAML file.")]
ServerFile = Annotated[Path, typer.Argument(metavar="SERVER_CONFIG", help="The server's YAML file.")]


class _PlainLines(logging.Formatter):
    """Formats a log record as one line with no control sequences, since other silos wrote some of its text."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return text(super().formatMessage(record).replace("\n", " ")).plain


@app.command()
def serve(
    role: Role,
    config: Config,
    attacks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make a server cheat by these attacks, for a demo or a drill.")
    ] = None,
) -> None:
    """Run one role on this host."""
    from ..deployment import roles

    handler = logging.StreamHandler()
    handler.setFormatter(_PlainLines("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fedwitness.serve").setLevel(logging.INFO)
    code = 0
    try:
        roles.serve(role, config, attacks)
    except KeyboardInterrupt:
        say("Stopped. It goes on when it is started again.", console=err)
    except (FedwitnessError, OSError) as error:
        say(text("Error: ", "bold red"), str(error), console=err)
        code = error.exit_code if isinstance(error, FedwitnessError) else 1
    except Exception:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)  # Without waiting for transfers, which may be trying again for good.


@silo.command()
def request(role: Role, config: Config) -> None:
    """Make a silo's key, and the request to send to the task's owner. `serve` does so too."""
    from ..deployment.admission import Enrolment
    from ..deployment.config import CONFIGS, Applicant, ClientConfig, blaming

    with blaming(config):
        settings = CONFIGS[role].read(config)
        if not isinstance(settings, Applicant):
            raise InputError(f"only a client or a gateway asks to be admitted, and no {role}")
        if isinstance(settings, ClientConfig):
            settings.scenario()
        application = Enrolment(settings)
    say(f"{settings.name} has been admitted already." if application.is_admitted else application.advice)


@silo.command()
def admit(
    config: ServerFile, requests: Annotated[list[Path], typer.Argument(metavar="REQUEST...", help="What silos sent.")]
) -> None:
    """Admit silos to the task, also while it runs."""
    from ..deployment.enrolment import fingerprint

    owner = _owner(config)
    for asked, answer in owner.admit(requests):
        say(f"Admitted the {asked.role} {asked.name}, with the fingerprint {fingerprint(asked.public_key)}.")
        say(f"  Send it {answer}")
    say(f"The owner's fingerprint is {owner.fingerprint}.")


@silo.command()
def remove(config: ServerFile, name: Annotated[str, typer.Argument(metavar="NAME", help="A client.")]) -> None:
    """Remove a client from the task for good."""
    _owner(config).remove(name)
    say(f"The server removes {name} when the open round closes.")


@silo.command()
def members(config: ServerFile, as_json: Json = False) -> None:
    """List those whom the owner has admitted."""
    from ..deployment.owner import describe_member

    found = [describe_member(member) for member in _owner(config).members().values()]
    if as_json:
        print_json(found)
    else:
        rows = ((m["name"], m["role"], m["fingerprint"], "removed" if m["removed"] else "") for m in found)
        print_table(("name", "role", "fingerprint", ""), rows)


@silo.command()
def health(
    role: Role,
    config: Config,
    live: Annotated[bool, typer.Option("--live", help="Exit 0 if it answers, even with trouble.")] = False,
) -> None:
    """Ask a role on this host how it is. Exits 0 if it is well."""
    from ..deployment.config import CONFIGS, blaming
    from ..deployment.health import ask_health

    with blaming(config):
        answer = ask_health(CONFIGS[role].read(config))
    print_json(answer)
    raise typer.Exit(bool(answer["trouble"]) and not live)


def _owner(file: Path) -> "Owner":
    from ..deployment.config import ServerConfig, blaming
    from ..deployment.owner import Owner

    with blaming(file):
        return Owner(ServerConfig.read(file))
