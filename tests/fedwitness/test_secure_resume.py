"""A secure run gives one model through real sockets: on each ledger and interceptor, and after a kill in any phase."""

import json

import pytest

import fedwitness
from tests.fedwitness.test_resume import BLOCK, TRAP, kill_at, outcome
from tests.support.fabric import programs_or_skip
from tests.support.packets import needs_packets

SECURE = TRAP | {
    "rounds": 4,
    "data": {"samples_per_client": 64},
    "clients": {"count": 7},
    "secure_aggregation": {"groups": 2},
    "attacks": [{"name": "tamper", "clients": ["client-2"], "direction": "upload", "from_round": 2}],
}
REMEMBER = ("fedwitness.fl_nodes.nodes.mask_memory", "MaskMemory.remember")
PHASES = ["roster", "masked", "sum", "confirm", "unmask", "open", "result"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    result = fedwitness.run(SECURE, tmp_path_factory.mktemp("secure"))
    assert {finding.kind for finding in result.audit.findings} <= {"suspicion"} and result.audit.checked["rounds"] == 4
    return result


def test_a_kill_between_an_opening_and_its_record_changes_nothing(whole, tmp_path):
    kill_at(SECURE, tmp_path / "killed", (*REMEMBER, "after", "has_opened=True", 5))
    fedwitness.resume(tmp_path / "killed")
    assert outcome(tmp_path / "killed") == outcome(whole.folder)
    kept = [json.loads(file.read_text()) for file in tmp_path.glob("killed/private/masking/*/*/**/0*")]
    assert len(kept) == 4 * 7 and all(line.keys() == {"format", "mask_secret", "commitment_sha256"} for line in kept)


@pytest.mark.slow
def test_a_kill_in_each_phase_changes_nothing(whole, tmp_path):
    traps = [(*BLOCK, "after", '"maskKey"', 3), *((*BLOCK, "after", f'"phase":"{phase}"', 1) for phase in PHASES)]
    traps += [(*REMEMBER, when, "vector=FileRef", 2) for when in ("before", "after")]
    kill_at(SECURE, tmp_path / "killed", *traps)
    fedwitness.resume(tmp_path / "killed")
    assert outcome(tmp_path / "killed") == outcome(whole.folder)


def test_fabric_gives_the_same_model(whole, tmp_path):
    programs_or_skip()
    result = fedwitness.run(SECURE | {"ledger": "fabric", "workers": 3}, tmp_path)
    assert (result.final_model, result.audit.verdict) == (whole.final_model, whole.audit.verdict)


@pytest.mark.slow
@needs_packets
def test_the_packet_interceptor_gives_the_same_model(whole, tmp_path):
    result = fedwitness.run(SECURE | {"network": {"interceptor": "packets"}, "workers": 1}, tmp_path)
    assert (result.final_model, result.audit.verdict) == (whole.final_model, whole.audit.verdict)
