"""Checks a Fabric channel, and opens it for a gateway. Needs the extra `fabric`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from fedwitness.ledger_gateway.fabric.block_files import Manifest
from fedwitness.ledger_gateway.fabric.compatibility import OutdatedChaincode, require_contract
from fedwitness.ledger_gateway.fabric.connection import Connection
from fedwitness.ledger_gateway.fabric.export import BlockExport
from fedwitness.ledger_gateway.fabric.ledger import FabricLedger
from fedwitness.ledger_gateway.ledger import Ledger
from fedwitness.network.fabric.administration import bring_up
from fedwitness.network.fabric.basics import DEFAULT_FOLDER, BadNetwork
from fedwitness.network.fabric.folder import NetworkFolder
from fedwitness.network.fabric.plan import PLAN_FILE
from fedwitness.network.fabric.processes import stop_all, temporary_process_group
from fedwitness.network.fabric.programs import find_programs

from ..errors import BadSetting, InputError
from ..runs.channels import connections_of, open_peers
from ..runs.folder import RunFolder
from ..runs.stored_ledger import verified_blocks
from ..scenarios.schema import Ledger as Settings


def check_fabric(settings: Settings) -> None:
    """Raise `BadSetting` unless Fabric's programs are there, or the existing channel can endorse the contract."""
    try:
        if (network := existing_network(settings)) is None:
            find_programs(settings.programs)
            return
        connection = connections_of(network)[0]
        if network.is_dir():
            NetworkFolder(network).require_size(settings.organisations, settings.orderers)
        elif settings.organisations or settings.orderers:
            raise InputError("organisations and orderers do not apply to a network of your own")
        with open_peers(connection) as peers:
            require_contract(peers, connection)
    except (BadNetwork, InputError, OutdatedChaincode) as error:
        raise BadSetting("ledger", str(error)) from None


def check_channel_of(settings: Settings, earlier: RunFolder) -> None:
    """Raise `BadSetting` unless the channel is the one that holds the earlier run's history."""
    if earlier.own_fabric.exists():
        raise BadSetting(
            "ledger",
            "the run had a Fabric network of its own, which ended with it. "
            "To be able to restart a run, start it after `fedwitness network up`.",
        )
    if (network := existing_network(settings)) is None:
        raise BadSetting("ledger", "the run's Fabric network is not up here. Start it with `fedwitness network up`.")
    check_fabric(settings)
    with closing(verified_blocks(earlier, network)) as live, closing(verified_blocks(earlier)) as stored:
        if next(live).hash != next(stored).hash:
            raise BadSetting("ledger", f"the channel of {network} is not the one that the run was on")


def check_fabric_for(settings: Settings, folder: RunFolder | None) -> None:
    """Check Fabric for a run. If `folder` has a history on a network that outlives it, it must be that channel."""
    if folder and folder.ledger.exists() and not folder.own_fabric.exists():
        check_channel_of(settings, folder)
    else:
        check_fabric(settings)


def existing_network(settings: Settings) -> Path | None:
    """Return the network that the settings name, or else the default one if it is up."""
    if settings.network:
        return Path(settings.network)
    return DEFAULT_FOLDER if (DEFAULT_FOLDER / PLAN_FILE).exists() and NetworkFolder(DEFAULT_FOLDER).is_up else None


@contextmanager
def open_channel(
    connections: list[Connection], own: NetworkFolder | None, folder: RunFolder, manifest: Manifest
) -> Iterator[Sequence[Ledger]]:
    """Yield a ledger for each connection, and export the blocks to the folder. Brings up `own` first, if given."""
    with ExitStack() as stack:
        if own:
            group = stack.enter_context(temporary_process_group())
            stack.callback(stop_all, own.nodes, graceful=False)
            bring_up(own, group)
        export = stack.enter_context(closing(BlockExport(connections[0], folder.ledger, manifest)))
        export.wait_for(0)
        ledgers = [stack.enter_context(closing(FabricLedger(connection))) for connection in connections]
        for ledger in ledgers:
            ledger.catch_up()
        try:
            yield ledgers
        finally:
            export.wait_for(max(ledger.last_block for ledger in ledgers))
