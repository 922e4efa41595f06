"""The operations behind `fedwitness network`. Needs the extra `fabric`."""

import fcntl
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedwitness.network.consortium import ORGANISATIONS
from fedwitness.network.fabric import package
from fedwitness.network.fabric.administration import bring_up
from fedwitness.network.fabric.basics import MAX_ORGANISATIONS, BadNetwork
from fedwitness.network.fabric.folder import NetworkFolder
from fedwitness.network.fabric.health import last_blocks
from fedwitness.network.fabric.plan import CHAINCODE, CHANNEL, PLAN_FILE
from fedwitness.network.fabric.processes import stop_all
from fedwitness.network.fabric.programs import find_programs

from .errors import suggestion
from .extras import needing


def up(path: Path, organisations: int | None, orderers: int | None, programs: str | None, docker: bool = False) -> None:
    """Make the network if it is new, and start whatever is not running."""
    if docker and programs:
        raise BadNetwork("with --docker the programs come from Fabric's images. Leave --programs out.")
    if not (path / PLAN_FILE).exists():
        found, images = ({}, _images()) if docker else (find_programs(programs), {})
        NetworkFolder.create(path, found, organisations or ORGANISATIONS, orderers or 1, images)
    with _administering(path) as folder:
        folder.require_size(organisations, orderers)
        if programs if folder.plan.images else docker:
            kind = "in containers" if folder.plan.images else "as native processes"
            raise BadNetwork(f"the network in {path} runs {kind}. Leave that option out, or use another folder.")
        if programs or not all(Path(program).exists() for program in folder.plan.programs.values()):
            folder.plan.programs = find_programs(programs)
            folder.save()
        _start(folder)


def down(path: Path, node_name: str | None) -> None:
    """Stop one node, or all. The ledger stays in the folder, and `up` goes on from it."""
    with _administering(path) as folder:
        nodes = {node.name: node for node in folder.nodes}
        if node_name is not None and node_name not in nodes:
            raise BadNetwork(f"there is no node {node_name!r}. {suggestion(node_name, nodes)}")
        stop_all([nodes[node_name]] if node_name else folder.nodes)


def add_organisation(path: Path, name: str | None) -> str:
    """Add an organisation with its own peer to a running network, and return its name."""
    with _administering(path) as folder:
        members = folder.plan.organisations
        name = f"org{len(members) + 1}" if name is None else name
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]{0,39}", name):
            raise BadNetwork(f"{name!r} is not a name of up to 40 letters, digits and hyphens")
        if name.lower() in {entry.name.lower() for entry in path.iterdir()}:
            raise BadNetwork(
                f"the name {name} is taken in {path}. `fedwitness network up` finishes a join that broke off."
            )
        if len(members) >= MAX_ORGANISATIONS:
            raise BadNetwork(f"a network has at most {MAX_ORGANISATIONS} organisations")
        if stopped := [node.name for node in folder.nodes if not node.pid]:
            raise BadNetwork(f"{stopped[0]} is not running. Run `fedwitness network up` first.")
        folder.add_organisation(name)
        _start(folder)
    return name


def status(path: Path) -> dict[str, Any]:
    """Return the network's state, with each node's address, process id and last block."""
    folder = NetworkFolder(path)
    blocks = last_blocks(folder)
    nodes = [
        {"name": n.name, "address": n.address, "pid": n.pid, "last_block": blocks.get(n.address)} for n in folder.nodes
    ]
    running = sum(node["pid"] is not None for node in nodes)
    state = "up" if running == len(nodes) else "partly up" if running else "down"
    return {"state": state, "channel": CHANNEL, "chaincode": CHAINCODE, "nodes": nodes}


def write_package(out: Path, address: str, msp_ids: list[str]) -> str:
    """Write the chaincode package and the collections file for a user's own network. Return the package id."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadNetwork(f"{out} already holds something. Choose another --out.")
    collections = json.dumps(package.collections_file(msp_ids), indent=2)
    package_id = package.write_package(out, address)
    (out / "collections.json").write_text(collections + "\n", encoding="utf-8")
    return package_id


def _images() -> dict[str, str]:
    with needing("docker"):
        from fedwitness.network.fabric.containers import pull_images
    return pull_images()


def _start(folder: NetworkFolder) -> None:
    were_stopped = [node for node in folder.nodes if not node.pid]
    try:
        bring_up(folder)
    except BaseException:
        stop_all(were_stopped)
        raise


@contextmanager
def _administering(path: Path) -> Iterator[NetworkFolder]:
    """Lock a network's folder and yield it, so that only one command at a time changes the network."""
    folder = NetworkFolder(path)
    with (path / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder.reload()
        yield folder
