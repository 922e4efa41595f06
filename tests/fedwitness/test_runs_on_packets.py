"""Whole runs through the packet interceptor."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import fedwitness
from fedwitness.network.namespaces import find_program
from tests.support.long_run import LongRun, is_alive
from tests.support.packets import has_user_namespaces, needs_packets
from tests.support.running import COMMAND, ROOT, SMALL, first_scenario, read_json, wait_until, write

PACKETS = {"interceptor": "packets"}


def exclusions(result):
    return [record["excluded"] for record in fedwitness.ledger(result, node="server")[1:]]


@needs_packets
def test_the_same_attacks_give_the_same_model_on_both_interceptors(run):
    kinds = [{"name": "drop"}, {"name": "drop", "reset": True}, {"name": "tamper"}, {"name": "delay", "seconds": 0.3}]
    attacks = [kind | {"clients": ["client-1"], "from_round": n, "to_round": n} for n, kind in enumerate(kinds, 1)]
    attacks.append({"name": "eclipse", "clients": ["client-0"], "from_round": 5, "to_round": 5})
    keys = {"rounds": 6, "server": {"fetch_timeout": 2, "round_timeout": 6}, "attacks": attacks}
    relayed, routed = run(**keys), run(**keys, network=PACKETS)
    reasons = [{"client-1": reason} for reason in ("fetch-timeout", "unreachable", "damaged")]
    assert exclusions(routed) == exclusions(relayed) == [*reasons, {}, {"client-0": "absent"}, {}]
    assert routed.final_model == relayed.final_model
    assert read_json(routed.folder / "truth.json") == read_json(relayed.folder / "truth.json")
    assert (routed.summary["warnings"], routed.summary["packets_overflowed"]) == ([], 0)


@needs_packets
def test_light_loss_changes_nothing_and_the_capture_has_each_clients_address(run, clean_run):
    from scapy.layers.inet import IP
    from scapy.utils import rdpcap

    links = [{"loss": 0.02, "latency": 0.001, "bandwidth": 200}]
    result = run(network=PACKETS | {"pcap": True, "tls": False, "links": links})
    assert (result.final_model, result.audit.findings, result.summary["warnings"]) == (clean_run.final_model, [], [])
    packets = [IP(bytes(packet)) for packet in rdpcap(str(result.folder / "traffic.pcap"))]
    uploads = {
        (p.src, p.dst) for p in packets if bytes(p.payload.payload).startswith(b"HTTP/1.1 200") and p.dst == "10.1.0.1"
    }
    assert uploads == {(f"10.128.0.{n}", "10.1.0.1") for n in (1, 2, 3)}
    assert sum(p.len for p in packets) > sum(result.summary["costs"][f"bytes_{way}"] for way in ("upload", "download"))


@needs_packets
def test_fados_packet_methods(run, tmp_path):
    theirs = """
        class Attacker:
            def __init__(self, model, x, y):
                self.model, self.x, self.y = model, x, y

            def process_packet_server_to_client(self, scapy_pkt):
                assert len(scapy_pkt) > 500 and scapy_pkt["IP"].src == "10.1.0.1"
                return scapy_pkt

            def process_packet_client_to_server(self, scapy_pkt):
                if scapy_pkt["TCP"].sport > 8000:  # Its request for the global model.
                    return scapy_pkt
                self.model.set_parameters(self.model.get_parameters())
                assert set(self.y) == {1}
                return None if self.model.evaluate(self.x, self.y)[1] > 0.7 else scapy_pkt

        def get_class():
            return Attacker
    """
    attacks = [
        {"name": str(write(tmp_path / "theirs.py", theirs)), "target": 1, "clients": ["client-0"]},
        {"name": f"{ROOT}/examples/my_packet_attack.py:FlipByte", "clients": ["client-2"], "from_round": 2},
    ]
    result = run(network=PACKETS, server={"fetch_timeout": 3}, attacks=attacks)
    assert exclusions(result) == [{}, {"client-0": "fetch-timeout", "client-2": "damaged"}]
    assert result.summary["warnings"] == []


@needs_packets
@pytest.mark.skipif(not (has_user_namespaces and shutil.which("setpriv")), reason="user namespaces are not allowed")
def test_without_roots_rights_a_change_still_arrives(tmp_path):
    scenario = SMALL | {
        "rounds": 1,
        "network": PACKETS | {"tls": False},
        "attacks": [{"name": "tamper", "clients": "client-1"}],
    }
    # Root needs this one right to appear in a user namespace as itself.
    plain = ["setpriv", "--bounding-set=-all,+setfcap", "--inh-caps=-all"] if os.geteuid() == 0 else []
    assert subprocess.run([*plain, "unshare", "--net", "true"], capture_output=True).returncode
    arguments = "run", write(tmp_path / "s.yaml", json.dumps(scenario)), "--out", tmp_path / "run"
    subprocess.run([*plain, *COMMAND, *arguments], check=True, capture_output=True)
    assert exclusions(tmp_path / "run") == [{"client-1": "wrong-digest"}]


@needs_packets
def test_the_host_is_untouched_and_sigkill_leaves_nothing(tmp_path):
    def host():
        rules = subprocess.run([find_program("iptables"), "-S"], capture_output=True).stdout
        return rules, socket.if_nameindex(), list(Path("/run/netns").glob("*"))

    before, run = host(), LongRun(tmp_path / "run", "network.interceptor=packets", "attacks=[eavesdrop]")
    try:
        run.reach_round(2)
        spaces = {role: os.readlink(f"/proc/{process.pid}/ns/net") for role, process in run.by_role.items()}
        apart = {spaces[role] for role in ("server", "worker", "relay")}
        assert len(apart - {os.readlink("/proc/self/ns/net")}) == 3 and host() == before
        run.runner.kill()
        wait_until(lambda: not any(map(is_alive, run.processes)))
    finally:
        run.end()
    assert host() == before and fedwitness.audit(run.folder).verdict == "valid"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"network": {"pcap": True}}, "network.pcap: this needs real packets"),
        ({"network": {"links": [{"loss": 0.1}]}}, "network.links: this needs real packets"),
        ({"network": PACKETS | {"links": [{"clients": "client-7"}]}}, "network.links.0.clients: there is no"),
        ({"attacks": [f"{ROOT}/examples/my_packet_attack.py:FlipByte"]}, "acts on IP packets"),
        ({"attacks": [{"name": "nlafl", "channel": "plain"}]}, "Set network.tls to false"),
        ({"attacks": [{"name": "eclipse", "clients": "client-1"}, {"name": "ipm", "clients": "client-0"}]}, "in vain"),
        ({"attacks": ["rewrite-history"], "ledger": "fabric"}, "needs the embedded ledger"),
    ],
)
def test_what_would_do_nothing_in_silence_is_refused(keys, message):
    with pytest.raises(fedwitness.InputError, match=message):
        first_scenario(keys)
