"""Docker's own SDK and Compose, with a stand-in for the engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fedwitness.network.fabric.containers import pull_images
from fedwitness.network.fabric.folder import NetworkFolder
from fedwitness.network.fabric.processes import stop_all
from tests.support.docker_engine import docker_engine
from tests.support.fabric import programs_or_skip
from tests.support.running import ROOT, cli, wait_until, write


def test_a_node_is_asked_for_with_its_own_folder_alone_and_is_stopped(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("d")
    write(folder / "bin" / "peer", '#!/bin/sh\necho "$@" "$FABRIC_CFG_PATH"; exec sleep 600').chmod(0o755)
    with docker_engine(folder, folder / "bin", monkeypatch) as engine:
        network = NetworkFolder.create(folder / "net", {}, 2, 1, pull_images())
        assert engine.images == {"hyperledger/fabric-peer:3.1.4", "hyperledger/fabric-orderer:3.1.4"}
        peer, other = (node for node in network.nodes if node.name.startswith("peer"))
        peer.start()
        peer.start()
        assert wait_until(peer.log.read_text) == f"node start {peer.folder}\n" and peer.pid and not other.pid
        (asked,) = engine.asked.values()
        host = asked["HostConfig"]
        assert (asked["User"], host["NetworkMode"]) == (f"{os.getuid()}:{os.getgid()}", "host") and host["AutoRemove"]
        assert [(m["Type"], m["Source"], m["Target"]) for m in host["Mounts"]] == [("bind", *[str(peer.folder)] * 2)]
        stop_all(network.nodes)
        assert not network.is_up and not engine.running()


def test_without_an_engine_nothing_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path / 'none'}")
    assert "no Docker engine answers" in cli("network", "up", "--docker", cwd=tmp_path, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_real_fabric_comes_up_from_what_the_engine_is_asked(tmp_path_factory, monkeypatch, run, clean_run):
    folder, programs = tmp_path_factory.mktemp("d"), Path(programs_or_skip()["peer"]).parent
    with docker_engine(folder, programs, monkeypatch) as engine:
        try:
            assert "is up" in cli("network", "up", "--docker", cwd=folder).stdout and len(engine.running()) == 4
            result = run(ledger={"name": "fabric", "network": str(folder / "fabric-network")})
            assert (result.final_model, result.audit.verdict) == (clean_run.final_model, "valid")
        finally:
            cli("network", "down", cwd=folder)
        assert not engine.running()


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH")
def test_the_compose_file_is_valid_and_no_client_shares_its_state():
    command = ["docker-compose", "--profile", "audit", "config", "--format", "json"]
    services = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)["services"]
    users = {}
    for name, service in services.items():
        for volume in service["volumes"]:
            users.setdefault(volume["source"], set()).add(name)
            assert volume["type"] == "volume" or Path(volume["source"]).is_file()
    assert (users["client-0"], users["client-1"]) == ({"client-0"}, {"client-1"})
    assert not any(service.get("ports") for service in services.values())
