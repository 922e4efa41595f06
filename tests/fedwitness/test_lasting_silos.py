"""A consortium of real roles that runs one task after another."""

from contextlib import closing

import numpy as np
import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.deployment.fresh_start import confirm_fresh_start
from fedwitness.experiment.data import load_data
from fedwitness.experiment.learner import Learner
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest
from fedwitness.scenarios.resolving import resolve
from tests.support.running import cli, read_json, write
from tests.support.silos import Consortium

DATA = {"name": "mnist-sample", "samples_per_client": 60}


def task_of(consortium):
    return records.Task.model_validate_json((consortium.server.state / "private" / "task.json").read_bytes())


def test_members_stay_train_on_and_go_back_to_before_a_silo_that_withdraws(tmp_path):
    with closing(Consortium(tmp_path, stay=True)) as consortium:
        server, terms = consortium.server, {"clients": {"count": 2}, "keep_models": 1}
        consortium.gateway.configure()
        consortium.serving(rounds=2, **terms)
        north, south, late = (
            consortium.client(name, data=DATA, share={"number": n, "of": 3})
            for n, name in enumerate(["north", "south", "late"])
        )
        assert "has not finished" in cli("silo", "next", server.config, code=2).stderr
        consortium.start_with(north, south)
        consortium.enrol(late)
        north.says("It stays for the next task")
        first = read_json(server.state / "summary.json")["final_model"]
        assert consortium.gateway.health()["round"] == 2
        late.start().says("the task ended before this client called")

        south.kill()  # The next task waits for it, which gives the newcomer time to call.
        consortium.serving(rounds=3, **terms)
        cli("silo", "next", server.config, "--from-last-model")
        server.says("2 of 3 have been admitted and have called. It waits for south")
        south.start()
        server.says("It stays.", 2)
        assert (task_of(consortium).parent.sha256, len(consortium.rounds())) == (first, 4)
        assert file_digest(north.state / "tasks" / "1" / "final.safetensors") == first
        second = file_digest(late.state / "final.safetensors")

        cli("silo", "withdraw", late.config)
        late.ends()
        server.says("It stays.", 3)
        third = task_of(consortium)
        assert (third.parent.sha256, third.rounds, third.follows.withdrawn) == (first, 3, ["late"])
        final = read_json(server.state / "summary.json")["final_model"]
        assert file_digest(north.state / "final.safetensors") == final != second
        assert read_json(server.state / "tasks" / "2" / "summary.json")["final_model"] == second
        report = consortium.audit()
        assert (report.findings, {entry.code for entry in report.unchecked}) == ([], {"pruned", "withdrawn"})
        # The records rule it out, but the pruned rounds cannot be computed again.
        assert next(f.message for f in report.unchecked if f.code == "withdrawn").endswith("(pruned).")


def test_a_silo_confirms_only_a_first_model_that_follows_from_the_seed(tmp_path, history):
    scenario = resolve({"data": "mnist-sample"})
    data, store, seed = load_data(scenario.data, ignore), ModelStore(tmp_path, "server"), "ab" * 32
    learner = Learner(scenario, data, will_fork=False, seed=seed)

    def confirm(change):
        stored = store.save({name: values + change for name, values in learner.first_model(learner.spec).items()})
        follows = {"task_id": "task", "withdrawn": ["late"], "fresh": stored.ref.model_dump() | {"seed": seed}}
        task = records.Task.model_validate(history.task_fields(model=learner.spec.model_dump(), follows=follows))
        confirm_fresh_start(scenario, data, task, lambda file, what: store.path(file.sha256), None)

    confirm(np.float32(1e-8))
    with pytest.raises(fedwitness.RunFailed, match="cannot confirm that nothing of it is left"):
        confirm(np.float32(1e-3))


def test_too_few_are_left_and_the_others_start_again_in_any_order(tmp_path):
    with closing(Consortium(tmp_path, secure_aggregation=False)) as consortium:
        server, clients = consortium.server, {"count": 3}
        consortium.gateway.configure()
        consortium.serving(rounds=1000, clients=clients, server={"min_clients": 3})
        north, south, east = (
            consortium.client(name, data=DATA, share={"number": n, "of": 3}, compare_alone=False)
            for n, name in enumerate(["north", "south", "east"])
        )
        consortium.start_with(north, south, east)
        server.says("round 1: closed")
        assert "is no client" in cli("silo", "withdraw", server.config, "gateway", code=2).stderr
        cli("silo", "remove", server.config, "east")
        server.says("It has 2 of 3")
        cli("silo", "withdraw", server.config, "east")
        server.says("2 of 3 have been admitted and have called")
        consortium.serving(rounds=1, clients=clients)
        cli("silo", "next", server.config)
        for silo in server, north, south:
            silo.ends()

        cli("silo", "withdraw", south.config)
        north.start().says("another task follows")
        server.start().ends()
        north.ends()
        assert task_of(consortium).follows.withdrawn == ["east", "south"]
        assert fedwitness.verify(fedwitness.export(north.state, tmp_path / "model"), server.state)


def test_a_task_that_the_last_release_finished_has_a_next_one(tmp_path):
    with closing(Consortium(tmp_path)) as consortium:
        server = consortium.serving()
        (server.state / "private" / "roles" / "server").mkdir(parents=True)
        write(server.state / "summary.json", '{"status": "completed"}')
        assert "Task 2 begins" in cli("silo", "next", server.config).stdout
