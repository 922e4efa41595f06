"""The commands under `fedwitness network`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.network.fabric.basics import (
    DEFAULT_FOLDER,
    MAX_ORDERERS,
    MAX_ORGANISATIONS,
    VERSION,
    BadNetwork,
    NetworkError,
)

from ..errors import FedwitnessError, InputError
from ..extras import needing
from .output import print_json, print_table, say

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run a Hyperledger Fabric network on this machine.")

Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The network's folder.")]


@contextmanager
def _fabric() -> Iterator[None]:
    try:
        with needing("fabric"):
            yield
    except NetworkError as error:
        raise (InputError if isinstance(error, BadNetwork) else FedwitnessError)(str(error)) from None


@app.command()
def up(
    folder: Folder = DEFAULT_FOLDER,
    organisations: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_ORGANISATIONS, help="With a peer each. Default: 3."),
    ] = None,
    orderers: Annotated[int | None, typer.Option(metavar="N", min=1, max=MAX_ORDERERS, help="Default: 1.")] = None,
    programs: Annotated[str | None, typer.Option(metavar="DIR", help="Where peer and orderer are.")] = None,
    docker: Annotated[bool, typer.Option("--docker", help="Run them from Fabric's official images.")] = False,
) -> None:
    """Make a network, or start what is not running."""
    with _fabric():
        from .. import networks

        networks.up(folder, organisations, orderers, programs, docker)
    status(folder)


@app.command()
def status(folder: Folder = DEFAULT_FOLDER, as_json: Annotated[bool, typer.Option("--json")] = False) -> None:
    """Show each node."""
    with _fabric():
        from .. import networks

        found = networks.status(folder)
    if as_json:
        print_json(found)
        return
    say(f"The network in {folder} is {found['state']}. Its channel is {found['channel']}.")
    rows = (
        (n["name"], n["address"], n["pid"] or "stopped", "" if n["last_block"] is None else n["last_block"])
        for n in found["nodes"]
    )
    print_table(("node", "address", "process", "last block"), rows, numeric=(2, 3))


@app.command()
def down(
    folder: Folder = DEFAULT_FOLDER,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one, such as peer.org2.")] = None,
) -> None:
    """Stop the nodes. The ledger stays in the folder."""
    with _fabric():
        from .. import networks

        networks.down(folder, node)
    say(f"Stopped {node or 'the network'} in {folder}.")


@app.command("add-org")
def add_org(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: the next orgN.")] = None,
    folder: Folder = DEFAULT_FOLDER,
) -> None:
    """Join a new organisation and its peer to the channel."""
    with _fabric():
        from .. import networks

        say(f"{networks.add_organisation(folder, name)} has joined.")
    status(folder)


@app.command()
def install(
    version: Annotated[str, typer.Option(metavar="X.Y.Z")] = VERSION,
    sha256: Annotated[
        str | None,
        typer.Option(metavar="HEX", help="The archive's checksum. Default: the one that the release lists."),
    ] = None,
) -> None:
    """Download Fabric's peer and orderer from its official release."""
    from fedwitness.network.fabric import programs

    with _fabric():
        say(f"Installed Fabric {version} in {programs.install(version, sha256)}")


@app.command()
def package(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the peer will reach the chaincode.")],
    members: Annotated[list[str], typer.Option("--org", metavar="MSP_ID", help="Once for each organisation.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write the chaincode package for a network of your own."""
    with _fabric():
        from .. import networks

        say(networks.write_package(out, address, members))


@app.command()
def chaincode(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `package` wrote.")],
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: the package's address.")] = None,
) -> None:
    """Serve the chaincode of a package, until stopped."""
    with _fabric():
        from fedwitness.network.fabric.service import start_service

        server, address = start_service(folder, listen)
    say(f"The chaincode listens on {address}.")
    server.wait_for_termination()
