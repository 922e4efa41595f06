"""The commands `fedwitness serve` and `fedwitness silo`."""

import logging
import os
import signal
import sys
import traceback
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import FedwitnessError, InputError
from .options import Json
from .output import err, print_json, print_table, say, text

if TYPE_CHECKING:
    from ..deployment.owner import Owner

app = typer.Typer()
silo = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Admit and remove silos, replace their keys, and check their health.",
)


class RoleName(StrEnum):
    gateway = "gateway"
    server = "server"
    client = "client"
    interceptor = "interceptor"


Role = Annotated[RoleName, typer.Argument(metavar="ROLE", help="gateway, server, client or interceptor.")]
Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The role's YAML file.")]
ServerFile = Annotated[Path, typer.Argument(metavar="SERVER_CONFIG", help="The server's YAML file.")]
SiloName = Annotated[str, typer.Argument(metavar="NAME", help="A client or a gateway.")]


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
    from ..deployment.admission import RESTART

    file = config.absolute()
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainLines("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fedwitness.serve").setLevel(logging.INFO)
    signal.signal(RESTART, lambda *_: _restart(role, file))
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


def _restart(role: str, config: Path) -> None:
    """Start the role again in this process. It goes on from the ledger, as it does after it was killed."""
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "fedwitness", "serve", role, str(config)])


@silo.command()
def request(
    role: Role,
    config: Config,
    new_key: Annotated[bool, typer.Option("--new-key", help="Ask to replace its key, under the same name.")] = False,
) -> None:
    """Make a silo's key, and the request to send to the task's owner. `serve` does so too."""
    from ..deployment.admission import Enrolment
    from ..deployment.config import CONFIGS, Applicant, ClientConfig, GatewayConfig, blaming
    from ..deployment.owner import SERVER_KEY_IS_FIXED, WRITER_KEY_IS_FIXED

    with blaming(config):
        settings = CONFIGS[role].read(config)
        if new_key and role == RoleName.server:
            raise InputError(SERVER_KEY_IS_FIXED)
        is_embedded = isinstance(settings, GatewayConfig) and not settings.ledger.network
        if new_key and is_embedded and settings.home.ledger.exists():
            raise InputError(WRITER_KEY_IS_FIXED)
        if not isinstance(settings, Applicant):
            raise InputError(f"only a client or a gateway asks to be admitted, and no {role}")
        if isinstance(settings, ClientConfig):
            settings.scenario()
        application = Enrolment(settings, new_key=new_key)
    is_done = application.is_admitted and not application.wants_new_key
    say(f"{settings.name} has been admitted already." if is_done else application.advice)
    if new_key:
        signed = "has signed" if application.has_consent else "is not at hand, and has not signed"
        say(f"The old key {signed} the request. The owner admits it with `silo admit --replace`.")


@silo.command()
def admit(
    config: ServerFile,
    requests: Annotated[list[Path], typer.Argument(metavar="REQUEST...", help="What silos sent.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace the keys of silos that were admitted.")] = False,
) -> None:
    """Admit silos to the task, also while it runs."""
    from ..deployment.enrolment import fingerprint
    from ..deployment.owner import describe_member

    owner = _owner(config)
    for asked, answer in owner.admit(requests, replace=replace):
        say(f"Admitted the {asked.role} {asked.name}, with the fingerprint {fingerprint(asked.public_key)}.")
        if replace and (history := describe_member(owner.members()[asked.name])["history"]):
            say(f"  {_change_in_words(history[-1])}.")
        say(f"  Send it {answer}")
    say(f"The owner's fingerprint is {owner.fingerprint}.")
    if replace:
        _put_on_record(config)


@silo.command()
def revoke(config: ServerFile, name: SiloName) -> None:
    """Revoke a silo's key, which may be lost or stolen. The name can get a new key later."""
    from ..deployment.enrolment import fingerprint

    member = _owner(config).revoke(name)
    say(f"The key {fingerprint(member.identity.public_key)} of {name} is revoked.")
    _put_on_record(config)


@silo.command()
def remove(config: ServerFile, name: SiloName) -> None:
    """Remove a client or a gateway for good."""
    if _owner(config).remove(name).identity.unit == "gateway":
        say(f"The gateway {name} is removed. Each node that uses it needs another as its `gateway`, and a restart.")
        _put_on_record(config)
    else:
        say(f"The server removes {name} when the open round closes.")


@silo.command()
def members(config: ServerFile, as_json: Json = False) -> None:
    """List those whom the owner has admitted, and each change of their keys."""
    from ..deployment.owner import describe_member

    found = [describe_member(member) for member in _owner(config).members().values()]
    if as_json:
        print_json(found)
    else:
        states = ("removed" if m["removed"] else "revoked" if m["revoked"] else "" for m in found)
        rows = ((m["name"], m["role"], m["fingerprint"], state) for m, state in zip(found, states, strict=True))
        print_table(("name", "role", "fingerprint", ""), rows)
        changes = ((change, member["name"]) for member in found for change in member["history"])
        for change, name in sorted(changes, key=lambda pair: pair[0]["time"]):
            say(f"{change['time']} {name}: {_change_in_words(change)}.")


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


def _change_in_words(change: dict[str, Any]) -> str:
    if not (new := change["new_fingerprint"]):
        return f"The key {change['old_fingerprint']} was revoked"
    consent = "with" if change["consent"] else "without"
    return f"The key {change['old_fingerprint']} was replaced by {new}, {consent} its consent"


def _put_on_record(file: Path) -> None:
    from ..deployment.config import ServerConfig, blaming
    from ..deployment.owner_records import record_if_stopped

    with blaming(file):
        say(record_if_stopped(ServerConfig.read(file)))


def _owner(file: Path) -> "Owner":
    from ..deployment.config import ServerConfig, blaming
    from ..deployment.owner import Owner

    with blaming(file):
        return Owner(ServerConfig.read(file))
