"""Puts a run's ledger on Fabric: on a network of its own, or on one that is up. Needs the extra `fabric`."""

import secrets
from functools import partial

from fedwitness.ledger_gateway.fabric.block_files import Manifest
from fedwitness.ledger_gateway.fabric.calls import ledger_id_of
from fedwitness.network.consortium import ORGANISATIONS, open_consortium
from fedwitness.network.fabric.folder import NetworkFolder
from fedwitness.network.fabric.programs import find_programs

from ..experiment.channel import existing_network, open_channel
from ..runs.channels import connections_of
from ..runs.folder import RunFolder
from ..scenarios.schema import Scenario
from .ledgers import RunLedger


def fabric_ledger(scenario: Scenario, folder: RunFolder, follows: list[str]) -> RunLedger:
    """Write the files of the run's Fabric ledger. gRPC does not survive a fork, so only the gateway connects."""
    settings, own = scenario.ledger, None
    goes_on = folder.ledger.exists()
    if not folder.own_fabric.exists() and (network := existing_network(settings)):
        about, connections = f"Fabric, on the network of {network}", connections_of(network)
        members = NetworkFolder(network) if network.is_dir() else None
    else:
        sizes = settings.organisations or ORGANISATIONS, settings.orderers or 1
        programs = find_programs(settings.programs)
        members = own = (
            NetworkFolder(folder.own_fabric) if goes_on else NetworkFolder.create(folder.own_fabric, programs, *sizes)
        )
        own.plan.programs = programs
        about, connections = (
            "Fabric, on a network of the run's own",
            [own.connection(m) for m in own.plan.organisations],
        )
    authorities = [members.authority(member.name) for member in members.plan.organisations] if members else []
    # Runs share a channel, so the name must be new.
    manifest = Manifest(chaincode=connections[0].chaincode, task_id=f"task-{secrets.token_hex(6)}", follows=follows)
    manifest = Manifest.read(folder.ledger) if goes_on else manifest
    return RunLedger(
        about=about,
        consortium=open_consortium(folder.keys, scenario.client_ids, authorities),
        ledger_id=ledger_id_of(connections[0].channel, connections[0].chaincode),
        task_id=manifest.task_id,
        gateways=len(connections),
        open=partial(open_channel, connections, own, folder, manifest),
    )


def discard_own_ledgers(folder: RunFolder) -> None:
    """Delete the peers' ledgers of a completed run's own network. The export in ledger/ stays."""
    NetworkFolder(folder.own_fabric).remove_ledgers()
