"""What can be tested of a network without Fabric's programs, and its package with Fabric's own tools."""

import functools
import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import tarfile
import threading

import pytest

import fedwitness
from fedwitness.network.fabric import programs
from fedwitness.network.fabric.basics import BadNetwork, NetworkError
from fedwitness.network.fabric.plan import free_port
from tests.support.fabric import programs_or_skip
from tests.support.running import ROOT, cli, read_json, write


@pytest.fixture
def no_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setenv("FEDWITNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(programs.SETTING, raising=False)


@pytest.mark.parametrize("command", [["network", "up"], ["demo", "--ledger", "fabric"]])
def test_missing_programs_get_one_message_and_nothing_is_written(no_programs, tmp_path, command):
    assert "Run `fedwitness network install`" in cli(*command, cwd=tmp_path, code=2).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [
        ("ray", ["run", "demo", "--set", "sweep.seed=[0]", "--ray", "127.0.0.1:1"], "ray"),
        ("keras", ["run", ROOT / "examples/keras.yaml"], "keras"),
        ("grpc", ["network", "up"], "fabric"),
        ("fabric_protos", ["demo", "--ledger", "fabric"], "fabric"),
        ("fabric_protos", ["audit", ROOT / "tests/fixtures/fabric-1"], "fabric"),
        ("web3", ["anchor", ROOT / "tests/fixtures/embedded-1"], "evm"),
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(tmp_path, module, command, extra):
    without = f"import sys; sys.modules[{module!r}] = None; from fedwitness.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", without, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and f"scripts/setup {extra}" in done.stderr


def test_a_node_that_cannot_start_is_named_and_the_rest_are_stopped(tmp_path):
    for name in programs.NAMES:
        write(tmp_path / "bin" / name, "#!/bin/sh\necho 'Error: out of luck'").chmod(0o755)
    done = cli("network", "up", "--programs", "bin", cwd=tmp_path, code=1)
    assert "stopped: Error: out of luck" in done.stderr
    assert json.loads(cli("network", "status", "--json", cwd=tmp_path).stdout)["state"] == "down"
    assert (tmp_path / "fabric-network").stat().st_mode & 0o077 == 0


def test_an_old_fabric_is_refused(tmp_path):
    for name in programs.NAMES:
        write(tmp_path / name, "#!/bin/sh\necho ' Version: 2.2.15'").chmod(0o755)
    with pytest.raises(BadNetwork, match=r"is Fabric 2\.2"):
        programs.find_programs(str(tmp_path))


def test_a_folder_that_is_no_network_is_left_alone(tmp_path):
    for name in programs.NAMES:
        write(tmp_path / name, "#!/bin/sh").chmod(0o755)
    assert "not a network" in cli("network", "up", "--dir", tmp_path, "--programs", tmp_path, code=2).stderr
    assert "holds no network" in cli("network", "down", "--dir", tmp_path, code=2).stderr
    assert sorted(os.listdir(tmp_path)) == sorted(programs.NAMES)


@pytest.fixture
def release(no_programs, tmp_path, monkeypatch):
    """A local server laid out as Fabric's releases are. Gives the digest, and a way to list one."""
    monkeypatch.setattr(programs.platform, "system", lambda: "Linux")
    monkeypatch.setattr(programs.platform, "machine", lambda: "aarch64")
    monkeypatch.setenv("no_proxy", "*")
    archive = write(tmp_path / "site" / "download" / "v3.0.0" / "hyperledger-fabric-linux-arm64-3.0.0.tar.gz", "")
    with tarfile.open(archive, "w:gz") as tar:
        for name in "bin/peer", "./bin/orderer", "../escaped":
            member = tarfile.TarInfo(name)
            member.size = 10
            tar.addfile(member, io.BytesIO(b"#!/bin/sh\n"))

    def publish(digest):
        write(
            tmp_path / "site" / "tags" / "v3.0.0",
            json.dumps({"assets": [{"name": archive.name, "digest": digest}]}),
        )

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(programs, "DOWNLOADS", f"http://127.0.0.1:{server.server_port}/download")
        monkeypatch.setattr(programs, "RELEASES", f"http://127.0.0.1:{server.server_port}/tags")
        yield hashlib.sha256(archive.read_bytes()).hexdigest(), publish
        server.shutdown()


@pytest.mark.parametrize("is_published", [True, False])
def test_install_takes_a_published_or_a_given_checksum(release, tmp_path, is_published):
    digest, publish = release
    publish(f"sha256:{digest}" if is_published else None)
    folder = programs.install("3.0.0", None if is_published else digest.upper())
    assert programs.find_programs() == {name: str(folder / name) for name in programs.NAMES}
    assert sorted(os.listdir(folder)) == sorted(programs.NAMES) and not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("published", "given", "message"),
    [
        (None, None, "lists no checksum"),
        (f"sha256:{'0' * 64}", None, "Nothing was"),
        (None, "0" * 64, "Nothing was"),
    ],
)
def test_install_refuses_an_archive_that_it_cannot_vouch_for(release, tmp_path, published, given, message):
    release[1](published)
    with pytest.raises(NetworkError, match=message):
        programs.install("3.0.0", given)
    assert not list(tmp_path.glob("cache/fabric/*"))


CONNECTION = "peers: 127.0.0.1:{port}\ntls_roots: ca.pem\nmsp: msp\nchannel: c\nchaincode: f\n"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("peers", "peer"), "Did you mean 'peers'"),
        (("127", "grpcs://127"), "write HOST:PORT"),
        (("ca.pem", "absent.pem"), "tls_roots: cannot read"),
        (("msp: msp", "msp: elsewhere"), "must hold one certificate in signcerts/"),
        (("", ""), "cannot use channel c"),
    ],
)
def test_a_bad_connection_file_is_explained_before_the_run_starts(consortium, tmp_path, edit, message):
    both = consortium.server.path.read_text()
    for name in "ca.pem", "msp/signcerts/cert.pem", "msp/keystore/key_sk":
        write(tmp_path / name, both)
    file = write(tmp_path / "mine.yaml", CONNECTION.format(port=free_port()).replace(*edit))
    with pytest.raises(fedwitness.InputError, match=message):
        fedwitness.run({"ledger": {"name": "fabric", "network": file}}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def package(tmp_path):
    options = "--address", "chaincode.example.org:9999", "--org", "AMSP", "--org", "BMSP"
    return tmp_path / "out", cli("network", "package", *options, "--out", tmp_path / "out").stdout.strip()


def test_the_package_for_administrators(package):
    folder, package_id = package
    assert package_id == "fedwitness:" + hashlib.sha256((folder / "fedwitness.tar.gz").read_bytes()).hexdigest()
    with (
        tarfile.open(folder / "fedwitness.tar.gz") as outer,
        tarfile.open(fileobj=outer.extractfile("code.tar.gz")) as code,
    ):
        connection = json.load(code.extractfile("connection.json"))
    assert (connection["address"], connection["client_auth_required"]) == ("chaincode.example.org:9999", True)
    assert read_json(folder / "collections.json")[0]["policy"] == "OR('AMSP.member', 'BMSP.member')"
    assert sorted(os.listdir(folder)) == ["collections.json", "fedwitness.tar.gz", "service.json"]


def test_fabrics_own_tool_reads_the_package(package, fabric):
    command = [
        programs_or_skip()["peer"],
        "lifecycle",
        "chaincode",
        "calculatepackageid",
        package[0] / "fedwitness.tar.gz",
    ]
    said = subprocess.run(command, cwd=fabric.path / "org1" / "peer", capture_output=True, text=True, env={})
    assert said.stdout.strip() == package[1], said.stderr
