"""Whole runs, in real processes."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwitness
from fedwitness.fl_nodes.data.sets.mnist import SAMPLE_FOLDER, MnistSample
from tests.support import warm
from tests.support.history import sql
from tests.support.running import (
    FASHION_MNIST,
    MNIST,
    needs_fashion_mnist,
    needs_mnist,
    read_json,
    read_metrics,
    write,
)

NORMALISED = """
    from torch import nn

    def build(width: int = 16):
        layers = nn.Linear(784, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3)
        return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, 10))
"""


def weights_of(folder, record):
    return load_file(folder / "nodes" / record["node_id"] / "models" / record["weights_file"])


def test_the_run_folder(clean_run):
    folder = clean_run.folder
    summary, records = read_json(folder / "summary.json"), fedwitness.ledger(folder)
    assert summary == clean_run.summary
    assert (summary["format"], summary["status"], summary["rounds"], summary["warnings"]) == (
        1,
        "completed",
        2,
        [],
    )
    assert summary["final_model"] == records[-1]["sha256"]
    rows = read_metrics(folder)
    assert [(row["round"], row["included"], row["excluded"]) for row in rows] == [
        ("1", "3", "0"),
        ("2", "3", "0"),
    ]
    assert float(rows[-1]["accuracy"]) == summary["accuracy"]
    assert float(rows[-1]["reported_test_accuracy"]) == records[-1]["test_accuracy"]
    assert read_json(folder / "truth.json") == {"format": 1, "attacks": []}
    assert {path.stat().st_mode & 0o077 for path in [folder / "private", *folder.glob("private/**/*.pem")]} == {0}
    for record in records:
        own, servers = (folder / "nodes" / n / "models" / record["weights_file"] for n in (record["node_id"], "server"))
        assert os.path.samefile(own, servers)
    assert len(list(folder.glob("nodes/*/models/*"))) == 3 + 2 * 6


def test_the_reported_accuracy_is_that_of_the_final_file(clean_run):
    data, w = (
        MnistSample().shape(SAMPLE_FOLDER),
        weights_of(clean_run.folder, fedwitness.ledger(clean_run)[-1]),
    )
    x = (data.test.x.reshape(-1, 784) - 33.32) / 78.57
    scores = np.maximum(x @ w["1.weight"].T + w["1.bias"], 0) @ w["3.weight"].T + w["3.bias"]
    assert clean_run.accuracy == np.mean(scores.argmax(1) == data.test.y)


def test_a_copy_of_the_public_files_audits_as_valid(clean_run, tmp_path):
    for name in "ledger", "nodes":
        shutil.copytree(clean_run.folder / name, tmp_path / name)
    report = fedwitness.audit(tmp_path, clean_run.folder / "checkpoint.json")
    assert report.as_json() == {
        "verdict": "valid",
        "anchored_through": 15,
        "findings": [],
        "unchecked": [],
        "cleared": [],
    }


def test_no_block_holds_an_address_a_weight_or_a_key(clean_run):
    public = b"".join(path.read_bytes() for path in (clean_run.folder / "ledger").iterdir())
    assert b"relay" in (clean_run.folder / "private" / "addresses.sqlite").read_bytes()
    assert b'"relay"' not in public and b'"salt"' not in public and b"PRIVATE" not in public
    assert sql(clean_run.folder, "SELECT max(length(body)) FROM blocks")[0][0] < 5000  # A model has 407 kB.


def test_one_seed_gives_one_model_whatever_the_workers_and_tls(run, tmp_path):
    model = f"{write(tmp_path / 'model.py', NORMALISED)}:build"
    skewed = {"data": {"partition": "dirichlet"}, "clients": {"count": 7, "per_round": 4}, "model": model}
    with warm.cold():
        first = run(**skewed, workers=1)
    assert run(**skewed, workers=3, network={"tls": False}).final_model == first.final_model
    assert (
        fedwitness.run(first.folder / "scenario.yaml", tmp_path / "again", {"workers": 3}).final_model
        == first.final_model
    )
    assert run(**skewed, workers=1, seed=1).final_model != first.final_model


def test_scoring_on_every_core_gives_the_same_figures(run):
    one, many = (run(model="cnn", data={"samples_per_client": 32}, report=False, workers=n) for n in (1, 3))
    assert [(r["accuracy"], r["loss"]) for r in one.metrics] == [(r["accuracy"], r["loss"]) for r in many.metrics]


def test_batch_norm_buffers_are_never_scaled(run, tmp_path):
    write(tmp_path / "model.py", NORMALISED)
    write(
        tmp_path / "flip.py",
        """
        import fedwitness

        class Flip(fedwitness.Attack):
            def attack_after_training(self, update, context):
                return {name: -50 * delta for name, delta in update.items()}
        """,
    )
    result = run(
        rounds=1,
        model={"name": f"{tmp_path / 'model.py'}:build", "width": 8},
        data={"samples_per_client": 65},  # The last batch would hold one sample.
        server={"learning_rate": 30},
        defenses=[{"name": "server-dp", "max_norm": 0.01, "noise_multiplier": 100}],
        attacks=[f"{tmp_path / 'flip.py'}:Flip"],
    )
    _, *locals_, final = (weights_of(result.folder, record) for record in fedwitness.ledger(result))
    assert final["2.num_batches_tracked"].dtype == np.int64 and final["2.num_batches_tracked"] == 2
    np.testing.assert_allclose(final["2.running_var"], np.median([w["2.running_var"] for w in locals_], 0), rtol=1e-6)
    assert (final["2.running_var"] > 0).all() and result.audit.verdict == "valid"
    assert str(tmp_path).encode() not in (result.folder / "ledger" / "ledger.sqlite").read_bytes()


def test_training_stops_at_the_target_accuracy(run):
    result = run(rounds=50, stop_at_accuracy=0.8)
    accuracies = [row["accuracy"] for row in result.metrics]
    assert accuracies[-1] >= 0.8 > max(accuracies[:-1])
    assert (result.summary["stop_reason"], result.audit.verdict) == ("accuracy", "valid")


def test_clients_decline_by_round_or_by_metadata(run):
    rules = [{"clients": ["client-0"], "rounds": [1]}, {"clients": "client-2", "above_accuracy": 0.2}]
    result = run(clients={"count": 3, "decline": rules})
    closings = fedwitness.ledger(result, node="server")[1:]
    assert [record["excluded"] for record in closings] == [{"client-0": "declined"}, {"client-2": "declined"}]
    assert result.audit.findings == [] and result.summary["warnings"] == []


def test_a_very_skewed_split_over_a_hundred_clients_gives_each_some_data(run):
    result = run(rounds=1, data={"partition": {"name": "dirichlet", "alpha": 0.001}}, clients={"count": 100})
    assert (result.metrics[0]["included"], result.audit.verdict) == (100, "valid")


def test_diverging_honest_clients_are_not_blamed(run):
    result = run(clients={"count": 3, "learning_rate": 1e9})
    assert set(fedwitness.ledger(result)[-1]["excluded"].values()) == {"non-finite"}
    assert (result.audit.verdict, result.audit.findings, result.audit.notes[0].code) == ("valid", [], "diverged")
    assert "left the model unchanged" in result.summary["warnings"][0]


def test_bad_data_leaves_no_folder_behind(tmp_path):
    with pytest.raises(fedwitness.InputError, match=r"data\.path: there is no folder"):
        fedwitness.run({"data": {"name": "mnist", "path": tmp_path / "absent"}}, tmp_path / "a" / "b")
    assert list(tmp_path.iterdir()) == []


def test_a_run_never_overwrites(tmp_path):
    note = write(tmp_path / ".note", "mine")
    for out in tmp_path, note:
        with pytest.raises(fedwitness.InputError, match="never overwrites"):
            fedwitness.run("demo", out)
    assert list(tmp_path.iterdir()) == [note] and note.read_text() == "mine"


@needs_mnist
@pytest.mark.slow
def test_two_clients_on_full_mnist_match_the_paper_and_central_training(run):
    data = {"name": "mnist", "path": MNIST}
    two, one = (run(rounds=5, data=data, clients={"count": count}) for count in (2, 1))
    assert two.metrics[1]["accuracy"] >= 0.826
    assert abs(two.accuracy - one.accuracy) <= 0.02


@needs_fashion_mnist
def test_the_cnn_learns_fashion_mnist(run):
    data = {"name": "fashion-mnist", "path": FASHION_MNIST, "samples_per_client": 1500}
    result = run(model="cnn", data=data, clients={"count": 10, "per_round": 2, "epochs": 2})
    assert result.accuracy > 0.65 and result.audit.verdict == "valid"
