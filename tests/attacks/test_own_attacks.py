"""Attacks from a user's file, in real runs."""

import pytest

import fedwitness
from tests.support.running import read_json, write

ATTACKS = """
    import random
    import time
    from dataclasses import dataclass, replace

    import numpy as np
    import torch

    import fedwitness

    class Idle(fedwitness.Attack):
        def attack_data(self, samples, context):
            context.global_model["1.bias"][:] = 9
            return samples

        def attack_hyperparameters(self, settings, context):
            torch.rand(5)
            return replace(settings)

        def attack_after_training(self, update, context):
            return {name: np.float64(1) * delta for name, delta in update.items()}

        sees_honest = True

        def attack_together(self, updates, context):
            return updates

        def attack_aggregate(self, weights, context):
            return weights

        def attack_reply(self, chunk, context):
            return fedwitness.Modify(chunk.data)

    @dataclass(frozen=True)
    class Spoil(fedwitness.Attack):
        how: str

        def attack_after_training(self, update, context):
            if self.how == "nan":
                update["1.bias"][0] = np.nan
            elif self.how == "shape":
                update["1.bias"] = update["1.bias"][:1]
            elif self.how == "sleep":
                time.sleep(3600)
            elif self.how == "raise":
                raise KeyError("no such layer")
            elif self.how == "forget":
                return None
            return update

    @dataclass(frozen=True)
    class Claim(fedwitness.Attack):
        samples: int

        def attack_record(self, fields, context):
            return fields | {"num_samples": self.samples}

    class Careless(fedwitness.Attack):
        calls = 0

        def attack_after_training(self, update, context):
            self.calls += 1
            noise = np.random.rand() + random.random() + float(torch.rand(1)) + context.extra["shift"]
            return {name: delta * self.calls * noise for name, delta in update.items()}

    class Replay(fedwitness.Attack):
        def attack_record(self, fields, context):
            return context.state.setdefault("first", fields)

    class BrokenTap(fedwitness.Attack):
        def attack_request(self, chunk, context):
            return 1 / 0
"""


@pytest.fixture
def own(tmp_path):
    path = write(tmp_path / "attacks.py", ATTACKS)
    return lambda name, *clients, **keys: {"name": f"{path}:{name}", "clients": list(clients) or "all"} | keys


def last_exclusions(result):
    return fedwitness.ledger(result)[-1]["excluded"]


def test_an_attack_that_changes_nothing_leaves_the_digest_and_is_reported(run, own, clean_run):
    result = run(attacks=[own("Idle"), {"name": "drop", "from_round": 9}])
    assert result.final_model == clean_run.final_model
    assert [attack["acted"] for attack in read_json(result.folder / "truth.json")["attacks"]] == [
        False,
        False,
    ]
    assert ["never acted" in warning for warning in result.summary["warnings"]] == [True, True]


def test_bad_updates_and_claims_are_excluded_and_the_run_goes_on(run, own):
    result = run(
        clients={"count": 4},
        attacks=[
            own("Spoil", "client-0", how="nan"),
            own("Spoil", "client-1", how="shape"),
            own("Claim", "client-2", samples=10**9),
        ],
    )
    assert last_exclusions(result) == {
        "client-0": "non-finite",
        "client-1": "wrong-shape",
        "client-2": "declined",
    }
    assert fedwitness.ledger(result, node="client-2") == []
    assert result.accuracy > 0.5 and result.audit.verdict == "valid"


def test_when_every_client_reports_no_samples_the_model_stays(run, own):
    result = run(attacks=[own("Claim", samples=0)])
    first, *_, last = fedwitness.ledger(result)
    assert (last["sha256"], last["skipped"]) == (first["sha256"], "too-few-clients")
    assert set(last["excluded"].values()) == {"too-few-samples"}
    assert "nan" not in (result.folder / "metrics.csv").read_text() and result.audit.verdict == "valid"


def test_a_replayed_record_does_not_leave_the_server_waiting(run, own):
    assert last_exclusions(run(attacks=[own("Replay", "client-0")])) == {"client-0": "declined"}


def test_global_generators_and_attributes_do_not_depend_on_the_workers(run, own, clean_run):
    one, three = (run(attacks=[own("Careless")], extra={"shift": 0.1}, workers=n) for n in (1, 3))
    assert one.final_model == three.final_model != clean_run.final_model


def test_a_hung_client_is_timed_out_named_and_reported(run, own):
    result = run(rounds=1, workers=3, server={"round_timeout": 3}, attacks=[own("Spoil", "client-1", how="sleep")])
    assert last_exclusions(result) == {"client-1": "absent"}
    assert "client-1 in round 1 (absent)" in result.summary["warnings"][-1]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Spoil", {"how": "raise"}, "failed in attack_after_training: KeyError: 'no such layer'"),
        ("Spoil", {"how": "forget"}, "must return dict, not NoneType"),
        ("BrokenTap", {}, "failed in attack_request: ZeroDivisionError"),
    ],
)
def test_a_plug_in_that_raises_fails_the_run(run, own, tmp_path, capfd, name, keys, message):
    with pytest.raises(fedwitness.RunFailed, match=message):
        run(attacks=[own(name, from_round=2, **keys)])
    summary = read_json(tmp_path / "run-0" / "summary.json")
    assert summary["status"] == "failed" and message in summary["error"]
    assert "Traceback" in (tmp_path / "run-0" / "error.txt").read_text()
    assert capfd.readouterr().err == ""
    report = fedwitness.audit(tmp_path / "run-0")
    assert (report.verdict, report.findings) == ("valid", [])
