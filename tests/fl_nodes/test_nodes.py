"""The real server and clients with users' plug-ins, in one process."""

import socket

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwitness
from fedwitness.fl_nodes.defenses.base import RuleFailed
from fedwitness.fl_nodes.events import ClientDeclined, FetchRerouted
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.in_process import TINY, play
from tests.support.running import first_scenario, write

PLUG_INS = """
    from dataclasses import dataclass, replace
    import numpy as np, fedwitness

    COUNT = [fedwitness.Tensor(name="count", shape=[], dtype="float32", buffer=False)]

    class Counting(fedwitness.Algorithm):
        '''Each client reports how often it has been included, and the server hands out the sum.'''

        def server_payload(self, trained):
            return COUNT

        def client_payload(self, trained):
            return COUNT

        def broadcast(self, context):
            return {"count": sum(context.state.values())}

        def reply(self, update, context):
            context.state["n"] = context.state.get("n", 0) + 1
            return {"count": context.state["n"]}

        def server_step(self, context):
            update = context.aggregate()
            context.state.update({client: float(payload["count"]) for client, payload in context.payloads()})
            return update

    class Scribbling(Counting):
        '''Writes to all that it is given, and counts on its last update to stay as it was.'''

        def client_step(self, train, context):
            for values in (*context.global_model.values(), *context.payload.values()):
                values[...] = 7
            for kept, copy in context.state.get("last", ()):
                assert (kept == copy).all()
            update = train()
            context.state["last"] = [(values, values.copy()) for values in update.values()]
            return update

    class Undeclared(fedwitness.Algorithm):
        def broadcast(self, context):
            return {"count": 1}

    class SkipsTheRules(fedwitness.Algorithm):
        def server_step(self, context):
            return next(context.updates())[1]

    class NoWorse(fedwitness.Defense):
        root_samples = 40
        filters = True

        def before(self, updates, weights, context):
            score = context.server_data.evaluate
            context.reject([score(update).loss > score().loss for update in updates])
            return updates

    class NoSamples(NoWorse):
        root_samples = 0

    class Units(fedwitness.Attack):
        def attack_training(self, samples, context):
            model, seen = context.model, []
            age, dose = (model.inputs(samples) * model.feature_std + model.feature_mean).T
            assert model.features == ("the column age", "the column dose") and not model.module().training
            model.gradients(samples[:4], loss=lambda net, x, y: seen.append(y.numpy()) or net(x).mean())
            decoded = seen[0] * model.target_std + model.target_mean
            costs = samples.y[:, 0] - (1000 * age + dose), decoded - samples.y[:4]
            context.state["gap"] = max(np.abs(gap).max() for gap in costs)

        def measure(self, context):
            return context.states["client-1"]

    class AskAgain(fedwitness.Defense):
        def on_fetch_failed(self, context):
            context.save(context.download(context.holder, f"/again/{context.sha256}", context.size))
            return context.holder

        def on_peer_request(self, path, context):
            return context.own_file(path[-64:]) if context.caller == "server" else None

    class Ascend(fedwitness.Attack):
        def attack_training(self, samples, context):
            import torch

            module, inputs = context.model.module(), torch.from_numpy(context.model.inputs(samples))
            torch.nn.functional.cross_entropy(module(inputs), torch.from_numpy(samples.y)).backward()
            gradients = context.model.gradients(samples)
            gap = max(np.abs(p.grad.numpy() - gradients[name]).max() for name, p in module.named_parameters())
            update = context.train(samples, loss=lambda net, x, y: -torch.nn.functional.cross_entropy(net(x), y))
            rise = context.model.evaluate(samples, update).loss - context.model.evaluate(samples).loss
            context.state.update(gap=gap, rise=rise, round=context.round_id)
            return update

        def measure(self, context):
            return context.states.get("client-1", {})
"""


@pytest.fixture
def own(tmp_path):
    file = write(tmp_path / "own.py", PLUG_INS)
    return lambda name: f"{file}:{name}"


def counts(played, role):
    """The payload of each record, by round and signer."""
    timeline = Timeline.read(RunFolder(played.folder))
    signed = [[one.global_record] if role == "global" else one.models.values() for one in timeline.rounds]
    file = lambda record: played.folder / "nodes" / record.node_id / "models" / f"{record.payload.sha256}.safetensors"  # noqa: E731
    return [[float(load_file(file(s.record))["count"]) for s in found] for found in signed]


def test_a_task_runs_and_audits_with_no_socket(tmp_path, monkeypatch):
    for way_in in "connect", "bind":
        monkeypatch.setattr(socket.socket, way_in, None)
    played = play(tmp_path)
    losses, report = [one.loss for one in played.rounds], played.audit()
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)
    assert (report.verdict, report.findings, report.checked["rounds"]) == ("valid", [], 3)


def test_an_algorithm_may_write_to_its_arrays_and_keep_its_update(tmp_path, own):
    tidy, scribbling = (play(tmp_path / name, algorithm=own(name), rounds=2) for name in ("Counting", "Scribbling"))
    assert scribbling.rounds[-1].sha256 == tidy.rounds[-1].sha256


def test_payloads_go_both_ways_and_a_lost_round_leaves_no_trace_in_a_clients_state(tmp_path, own):
    lost = [{"name": "withhold", "clients": ["client-1"], "from_round": 2, "to_round": 2}]
    played = play(tmp_path, algorithm=own("Counting"), attacks=lost, rounds=4)
    assert counts(played, "local") == [[1, 1, 1], [2, 2, 2], [3, 2, 3], [4, 3, 4]]
    assert counts(played, "global") == [[0], [3], [5], [8]]
    assert played.audit().verdict == "valid"
    assert fedwitness.audit(tmp_path).verdict == "incomplete"


def test_a_client_that_leaves_out_its_payload_is_excluded_and_the_server_is_not_blamed(tmp_path, own):
    code = """
        import fedwitness

        class Bare(fedwitness.Attack):
            def attack_record(self, fields, context):
                return fields | {"payload": None}
    """
    attack = {"name": f"{write(tmp_path / 'bare.py', code)}:Bare", "clients": ["client-2"]}
    played = play(tmp_path, algorithm=own("Counting"), attacks=[attack], rounds=1)
    assert played.rounds[0].excluded == {"client-2": "wrong-shape"}
    assert [(finding.kind, finding.node_id) for finding in played.audit().findings] == [("suspicion", "client-2")]


@pytest.mark.parametrize(("name", "message"), [("Undeclared", "was not declared"), ("SkipsTheRules", "must call")])
def test_an_algorithm_that_breaks_its_contract_fails_by_name(tmp_path, own, name, message):
    with pytest.raises(RuleFailed, match=f"{name} failed in round 1.*{message}"):
        play(tmp_path, algorithm=own(name))


def test_a_defence_scores_models_on_the_servers_data_and_the_audit_needs_none_of_it(tmp_path, own):
    played = play(tmp_path, defenses=[own("NoWorse")], attacks=[{"name": "sign-flip", "clients": ["client-0"]}])
    assert [one.excluded for one in played.rounds] == [{"client-0": "filtered:NoWorse"}] * 3
    timeline = Timeline.read(RunFolder(tmp_path))
    assert list(timeline.task.server_data_sha256) == ["NoWorse"]
    assert (played.audit().verdict, played.audit().checked["rounds"]) == ("valid", 3)
    timeline.file(timeline.round(2).closing_record.record.scores_sha256, "server").unlink()
    assert played.audit().verdict == "incomplete"


def test_a_defence_that_asked_for_no_samples_is_told_what_to_set(tmp_path, own):
    with pytest.raises(RuleFailed, match=r"NoSamples failed in round 1.*Set root_samples"):
        play(tmp_path, defenses=[own("NoSamples")])


def test_an_attack_maps_a_models_inputs_and_targets_to_the_tables_units(tmp_path, own):
    rows = "".join(f"{age},{age % 7 * 50},{1000 * age + age % 7 * 50}\n" for age in range(20, 80))
    data = {"name": "csv", "path": str(write(tmp_path / "t.csv", f"age,dose,cost\n{rows}")), "label": "cost"}
    attack = {"name": own("Units"), "clients": ["client-1"]}
    played = play(tmp_path, data=data, objective="regression", attacks=[attack], rounds=1)
    assert played.rounds[0].metrics["gap"] < 0.1


def test_a_defence_of_the_users_can_fetch_a_file_another_way(tmp_path, own):
    def is_blocked(caller, holder, path):
        return holder == "client-1" and path.startswith("/models/")

    played = play(tmp_path / "own", is_blocked, defenses=[own("AskAgain")])
    assert [event.node_id for event in played.events if isinstance(event, FetchRerouted)] == ["client-1"] * 3
    assert played.finish.sha256 == play(tmp_path / "clean").finish.sha256


def test_an_attack_gets_the_module_gradients_and_its_own_loss_and_measures_what_it_learned(tmp_path, own):
    played = play(tmp_path, attacks=[{"name": own("Ascend"), "clients": ["client-1"], "from_round": 2}])
    assert [one.metrics.get("round") for one in played.rounds] == [None, 2, 3]
    assert all(one.metrics["gap"] < 1e-6 and one.metrics["rise"] > 0 for one in played.rounds[1:])


def test_availability_is_seeded_and_no_attack(tmp_path):
    keys = {"rounds": 12, "clients": {"count": 6, "availability": 0.7}}
    first, again = play(tmp_path / "first", **keys), play(tmp_path / "again", **keys)
    away = [event.reason for event in first.events if isinstance(event, ClientDeclined)]
    assert set(away) == {"unavailable"} and 12 <= len(away) <= 32  # 21.6 are expected.
    assert first.finish.sha256 == again.finish.sha256
    assert (first.audit().verdict, first.audit().findings) == ("valid", [])


def test_the_ledger_states_each_rounds_learning_rate(tmp_path):
    code = "class Halving:\n    def __call__(self, round_id, rounds):\n        return 0.5 ** (round_id - 1)\n"
    clients = {"count": 2, "learning_rate": 0.2, "schedule": f"{write(tmp_path / 's.py', code)}:Halving"}
    report = play(tmp_path, clients=clients).audit()
    for node in "server", "client-1":
        rates = [record["hyperparameters"]["learning_rate"] for record in fedwitness.ledger(tmp_path, node=node)]
        assert rates[:3] == [0.2, 0.1, 0.05]
    assert (report.verdict, report.findings, report.notes) == ("valid", [], [])


def test_it_stops_at_the_first_round_whose_own_metric_is_good_enough(tmp_path):
    scores = [one.accuracy for one in play(tmp_path / "whole", rounds=6).rounds]
    stopped = play(tmp_path / "stopped", rounds=6, stop_at=(target := np.median(scores).item()))
    assert len(stopped.rounds) == 1 + next(n for n, score in enumerate(scores) if score >= target) < 6
    assert (stopped.finish.reason, stopped.finish.score) == ("score", stopped.rounds[-1].accuracy)


@pytest.mark.parametrize("defense", ["client-dp", "server-dp"])
def test_a_payload_that_no_epsilon_covers_is_refused(own, defense):
    with pytest.raises(fedwitness.InputError, match="would not cover"):
        first_scenario(TINY | {"algorithm": own("Counting"), "defenses": [defense]})
