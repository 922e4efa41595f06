"""Under secure aggregation, a disclosure clears an honest client, and proves what a cheat has masked."""

import shutil
from contextlib import closing

import pytest

import fedwitness
from fedwitness.disclosure.file import DisclosureFile
from fedwitness.errors import InputError
from tests.support.running import write
from tests.support.silos import Consortium

CHEATS = {
    "client-0": ({"name": "sign-flip"}, "wrong-update", "at a distance of"),
    "client-1": ({"name": "scale", "factor": 1.01}, "wrong-update", "at a distance of 0.01 times"),
    "client-2": ({"name": "junk-vector", "spread": 0.001}, "wrong-update", "another update"),
    "client-3": ({"name": "lie-accuracy"}, "wrong-claim", "test_accuracy than the replay"),
}
HONEST = ["client-4", "client-5", "client-6"]
TANH = """
    from torch import nn

    def build():
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.Tanh(), nn.Linear(128, 10))
"""
GATE = """
    import os, time, fedwitness

    class Gate(fedwitness.Defense):
        def on_client(self, update, rng):
            while os.path.exists(__file__ + ".closed"):
                time.sleep(0.05)
            return update
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """client-4 leaves before it confirms, so the others mask again. client-5 never sends its vector."""
    attacks = [attack | {"clients": [client]} for client, (attack, *_) in CHEATS.items()]
    leaving = {"client-4": "confirm", "client-5": "masked"}
    attacks += [{"name": "drop-out", "clients": [c], "at": at} for c, at in leaving.items()]
    scenario = {"rounds": 2, "data": {"samples_per_client": 64}, "clients": {"count": 7}, "attacks": attacks}
    return fedwitness.run(scenario | {"secure_aggregation": True}, tmp_path_factory.mktemp("secure")).folder


def disclosed(run, folder, *clients):
    return [fedwitness.disclose(run, client, folder / client) for client in clients]


def proofs(report):
    return [finding for finding in report.findings if finding.kind == "proof"]


def test_cheats_are_proved_and_the_others_cleared_with_or_without_the_vectors(run, tmp_path):
    files = disclosed(run, tmp_path, *CHEATS, *HONEST)
    assert "among one client fewer" in files[0].notes[1]
    fedwitness.evidence(run, tmp_path / "evidence")
    whole, bare = (fedwitness.audit(folder, disclosures=files) for folder in (run, tmp_path / "evidence"))
    for report in whole, bare:
        assert report.cleared == HONEST and not report.unchecked
        assert {(f.node_id, f.round_id) for f in proofs(report)} == {(c, n) for c in CHEATS for n in (1, 2)}
    for finding in proofs(whole):
        _, code, said = CHEATS[finding.node_id]
        assert finding.code == code and said in finding.message


def test_a_false_or_lost_mask_secret_leaves_an_honest_client_unchecked(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    file = DisclosureFile.read(disclosed(copy, tmp_path, "client-6")[0].path)
    shutil.rmtree(copy / "private/masking")
    with pytest.raises(InputError, match="holds something else"):
        fedwitness.disclose(copy, "client-6", file.path)
    masks = {commitment: {1: secrets[2]} for commitment, secrets in file.header.masks.items()}
    DisclosureFile(tmp_path / "forged", file.header.model_copy(update={"masks": masks})).write(*file.samples())
    report = fedwitness.audit(copy, disclosures=[tmp_path / "forged"])
    first, second = (finding.message for finding in report.unchecked)
    assert "does not give the key that it signed" in first and "has no mask secret" in second
    assert not report.cleared and not proofs(report)


def test_silos_that_restart_after_signing_their_keys_are_not_blamed(tmp_path):
    """`same` must mask the noise that its key names. `changed` has other code by then, and must not mask."""
    noise, share = {"name": "client-dp", "noise_multiplier": 0.01}, {"name": "mnist-sample", "samples_per_client": 60}
    gate, closed = f"{write(tmp_path / 'gate.py', GATE)}:Gate", write(tmp_path / "gate.py.closed", "")
    relu = f"{write(tmp_path / 'relu.py', TANH.replace('Tanh', 'ReLU'))}:build"
    with closing(Consortium(tmp_path, data=share, defenses=[noise])) as consortium:
        consortium.gateway.configure()
        server = consortium.serving(rounds=2, clients={"count": 3}, data="mnist-sample")
        same, slow = consortium.client("same"), consortium.client("slow", defenses=[noise, gate])
        changed = consortium.client("changed", model=f"{write(tmp_path / 'tanh.py', TANH)}:build")
        consortium.start_with(same, slow, changed)
        changed.ends(2)
        assert "but another structure" in changed.log and "changed" not in consortium.gateway.log
        settings = consortium.node_keys | {"gateway": consortium.gateway.address}
        changed.configure(**settings).start()
        for silo in same, changed:
            consortium.gateway.says(f"maskKey of {silo.name}")
            silo.kill()
        changed.configure(**settings, model=relu)
        for silo in same, changed:
            silo.start()
        changed.says("committed anew")
        closed.unlink()
        for silo in same, slow, changed, server:
            silo.ends()
        files = [fedwitness.disclose(silo.state, silo.name, tmp_path / f"{silo.name}.file") for silo in (same, changed)]
        fedwitness.evidence(server.state, tmp_path / "evidence", ledger=consortium.gateway.state)
    assert [row["included"] for row in consortium.rounds()] == ["2", "3"]
    assert "have changed since it signed its key" in changed.log
    report = fedwitness.audit(tmp_path / "evidence", disclosures=files, model=relu)
    assert report.cleared == ["same", "changed"] and not proofs(report)
