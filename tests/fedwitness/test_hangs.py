"""A plug-in that hangs is named, and costs no other client its round, whatever the workers."""

import pytest

import fedwitness
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.running import SMALL, read_json, write

PLUG_INS = """
    import ctypes, itertools, multiprocessing, pathlib, sys, time
    from dataclasses import dataclass
    import fedwitness, torch

    if watchdog := sys.modules.get("fedwitness.simulation.watchdog"):
        watchdog.LEAST_LIMIT = 0
        if pathlib.Path(__file__).with_name("short-trial").exists():
            sys.modules["fedwitness.experiment.learner"].LEAST_LIMIT = 0

    def hang():
        if pathlib.Path(__file__).with_name("hanging").exists():
            time.sleep(3600)

    def sleep_with_the_lock(seconds):
        ctypes.PyDLL(None).sleep(seconds)

    class AfterTraining(fedwitness.Attack):
        def attack_after_training(self, update, context):
            sleep_with_the_lock(3600)

    class Together(fedwitness.Attack):
        def attack_together(self, updates, context):
            hang()

    class Record(fedwitness.Attack):
        def attack_record(self, fields, context):
            hang()

    @dataclass(frozen=True)
    class Slow(fedwitness.Attack):
        seconds: int
        def attack_data(self, samples, context):
            time.sleep(self.seconds)
            return samples

    class Locking(fedwitness.Attack):
        def attack_data(self, samples, context):
            if context.node_id == "client-2":
                time.sleep(0.5)
                sleep_with_the_lock(6)
            return samples

    class LateRequests(fedwitness.Attack):
        def attack_request(self, chunk, context):
            context.state[context.node_id] = seen = context.state.get(context.node_id, 0) + 1
            return fedwitness.Delay(1.0 if seen == 1 else 0)

    class OnReply(fedwitness.Attack):
        def attack_reply(self, chunk, context):
            hang()
            return fedwitness.Forward()

    class OnRound(fedwitness.Attack):
        def attack_round(self, known, context):
            hang()

    class OnServer(fedwitness.Attack):
        def attack_aggregate(self, weights, context):
            hang()
            return weights

    class OnClient(fedwitness.Defense):
        def on_client(self, update, rng):
            hang()
            return update

    class Rule(fedwitness.Defense):
        def after(self, update, context):
            hang()
            return update

    class Metric:
        def __call__(self, context):
            hang()
            return {}

    batches = itertools.count()  # The first few are the engine's own probe.

    class Net(torch.nn.Sequential):
        def forward(self, x):
            if self.training and "worker" in multiprocessing.current_process().name and next(batches) > 10:
                hang()
            return super().forward(x)

    def endless_model():
        hang()

    def model():
        return Net(torch.nn.Flatten(), torch.nn.Linear(784, 10))
"""
ROUND_TIMEOUT = {"round_timeout": 5}


@pytest.fixture
def code(tmp_path):
    (tmp_path / "hanging").touch()
    return write(tmp_path / "own.py", PLUG_INS)


def exclusions(folder):
    return [one.excluded for one in Timeline.read(RunFolder(folder)).rounds if one.closing_record]


@pytest.mark.parametrize(
    ("name", "hook", "clients", "workers"),
    [
        ("AfterTraining", "attack_after_training", ["client-1"], 1),
        ("Record", "attack_record", ["client-1"], 2),
        ("Together", "attack_together", ["client-0", "client-2"], 1),
    ],
)
def test_an_attack_that_hangs_costs_only_its_own_clients(run, code, name, hook, clients, workers):
    when = {"clients": clients, "from_round": 2, "to_round": 2}
    keys = {"rounds": 3, "clients": {"count": 4}}
    result = run(**keys, workers=workers, server=ROUND_TIMEOUT, attacks=[{"name": f"{code}:{name}", **when}])
    assert exclusions(result.folder) == [{}, dict.fromkeys(clients, "absent"), {}]
    assert result.final_model == run(**keys, attacks=[{"name": "withhold", **when}]).final_model
    (warning,) = result.summary["warnings"]
    assert f"{hook} of attack {code}:{name} did not return" in warning
    assert all(f"{client} in round 2" in warning for client in clients)
    (truth,) = read_json(result.folder / "truth.json")["attacks"]
    assert [(act["round_id"], act["node_id"]) for act in truth["acts"]] == [(2, client) for client in clients]


def test_time_in_the_queue_does_not_count_against_a_client(run, code, clean_run):
    slow = {"name": f"{code}:Slow", "seconds": 3, "to_round": 1}
    assert run(workers=1, server=ROUND_TIMEOUT, attacks=[slow]).final_model == clean_run.final_model


def test_a_plug_in_that_freezes_its_worker_loses_no_upload_of_the_others(run, code, clean_run):
    # The server's requests reach the worker only once it is frozen.
    attacks = [{"name": f"{code}:{name}", "to_round": 1} for name in ("Locking", "LateRequests")]
    assert run(workers=1, server={"fetch_timeout": 3}, attacks=attacks).final_model == clean_run.final_model


@pytest.mark.parametrize(
    ("key", "name", "said"),
    [
        ("attacks", "OnReply", r"round 1, attack_reply of attack \S+:OnReply \(client-\d\)"),
        ("attacks", "OnRound", r"round 1, attack_round of attack \S+:OnRound \(server\) has not returned after 5 s"),
        ("attacks", "OnServer", r"round 1, attack_aggregate of attack \S+:OnServer \(server\) has not returned"),
        (
            "defenses",
            "OnClient",
            r"round 1, training \(client-\d\) has not returned .* own.py:OnClient.on_client, line",
        ),
        ("defenses", "Rule", r"round 1, aggregating \(server\) has not returned .* own.py:Rule.after, line"),
        ("metrics", "Metric", r"round 1, scoring the model \(server\) has not returned .* own.py:Metric.__call__"),
        ("model", "model", r"round 1, training \(client-\d\) has not returned .* own.py:Net.forward, line"),
    ],
)
def test_any_other_hang_ends_the_run_with_nobody_blamed(tmp_path, code, clean_run, key, name, said):
    entry, folder = f"{code}:{name}", tmp_path / "run"
    scenario = SMALL | {"workers": 1, "server": ROUND_TIMEOUT, key: entry if key == "model" else [entry]}
    with pytest.raises(fedwitness.RunFailed, match=said):
        fedwitness.run(scenario, folder)
    assert not any(exclusions(folder)) and fedwitness.audit(folder).findings == []
    if name in ("OnReply", "OnClient", "Metric"):
        (tmp_path / "hanging").unlink()
        stored = folder / "scenario.yaml"
        stored.write_text(stored.read_text().replace("round_timeout: 5", "round_timeout: 50"))
        assert "round_timeout: 50" in stored.read_text()
        result = fedwitness.resume(folder)
        assert exclusions(folder) == [{}, {}]
        assert name == "OnClient" or result.final_model == clean_run.final_model


def test_a_model_that_hangs_in_its_trial_is_named(run, code):
    code.with_name("short-trial").touch()
    with pytest.raises(fedwitness.InputError, match=r"own.py:endless_model was not built and tried within 5 s"):
        run(model=f"{code}:endless_model", server=ROUND_TIMEOUT)
