"""The accounting of ε, its target, what is refused, and a silo's budget."""

import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.errors import BadSetting
from fedwitness.experiment.experiment import Experiment
from fedwitness.experiment.tallies import privacy_spent
from fedwitness.fl_nodes.defenses.accounting import NoisySteps, epsilon_of, noise_for
from fedwitness.fl_nodes.defenses.base import RuleFailed
from fedwitness.fl_nodes.defenses.budget import PrivacyBudget
from fedwitness.fl_nodes.defenses.privacy import ClientDp, DpSgd, ServerDp
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.nodes.trainer import Assignment, Trainer
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from fedwitness.scenarios.resolving import as_written, resolve
from tests.support.in_process import TINY, play
from tests.support.running import ROOT, read_json, write
from tests.support.silos import Consortium

OWN = """
    import numpy as np
    import fedwitness

    class Halve(fedwitness.Defense):
        def after(self, update, context):
            return update / 2

    class Watch(fedwitness.Defense):
        def on_round_closed(self, context):
            pass

    class Plain(fedwitness.Algorithm):
        pass

    class Mix:
        def __call__(self, inputs, data, rng):
            return (inputs + inputs[::-1]) / 2

    class Uneven:
        def __call__(self, *given):
            return np.split(np.arange(400), [8, 41, 73, 200])
"""


@pytest.fixture
def own(tmp_path):
    return str(write(tmp_path / "own.py", OWN))


def by_opacus(noise, sample_rate, steps):
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(noise, sample_rate, steps)]
    with np.errstate(divide="ignore"):
        return accountant.get_epsilon(1e-5, eps_error=0.02) - 0.02


def records_of(played):
    return [entry.record for entry in Timeline.read(RunFolder(played.folder)).entries]


def spent(played):
    return privacy_spent(played.scenario, lambda: records_of(played)).summary()


def first_update(played, client=None):
    """The change from the first global model to a client's first model, or else to the next global one."""
    from safetensors.numpy import load_file

    models = [record for record in records_of(played) if hasattr(record, "weights_file")]
    later = next(record for record in models[1:] if record.node_id == (client or "server"))
    before, after = (
        load_file(played.folder / "nodes" / r.node_id / "models" / r.weights_file) for r in (models[0], later)
    )
    return np.concatenate([(after[name] - before[name]).ravel() for name in before])


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("noise", "sample_rate", "steps"), [(1.1, 256 / 60000, 2000), (3, 0.25, 80), (0.8, 0.1, 30)])
def test_epsilon_agrees_with_the_accountant_of_opacus(noise, sample_rate, steps):
    found = epsilon_of(NoisySteps(steps, noise, sample_rate), delta=1e-5)
    assert found == pytest.approx(by_opacus(noise, sample_rate, steps), rel=0.01)


@pytest.mark.parametrize(
    ("target", "steps", "sample_rate"), [(1, 10, 1.0), (1000, 1, 1.0), (3, 500, 0.02), (0.1, 9, 0.5)]
)
def test_the_calibrated_noise_is_the_least_that_meets_the_target(target, steps, sample_rate):
    noise = noise_for(target, 1e-5, steps, sample_rate)
    met, missed = (epsilon_of(NoisySteps(steps, one, sample_rate), delta=1e-5) for one in (noise, 0.998 * noise))
    assert met <= target < missed


def test_unequal_clients_each_add_the_noise_of_the_target_and_are_not_suspected(tmp_path, own):
    played = play(
        tmp_path / "run",
        data={"partition": f"{own}:Uneven"},
        clients={
            "count": 5,
            "learning_rate": 0.1,
            "augment": ["flip"],
            "decline": [{"clients": ["client-1"], "rounds": [2]}],
        },
        defenses=[{"name": "dp-sgd", "epsilon": 2, "max_norm": 0.5}],
    )
    privacy, local = spent(played), [r for r in records_of(played) if getattr(r, "role", "") == "local"]
    assert 1.99 < privacy["epsilon"] <= privacy["target_epsilon"] == 2
    for client, figures in privacy["clients"].items():
        samples = next(record.num_samples for record in local if record.node_id == client)
        batches, rounds = -(-samples // 32), 2 if client == "client-1" else 3
        assert (figures["sample_rate"], figures["steps"]) == (1 / batches, rounds * batches)
        assert (figures["epsilon"] > 1.99) == (rounds == 3)
        std = 0.1 * figures["noise_multiplier"] * 0.5 * batches**0.5 / (samples / batches)
        assert first_update(played, client).std() == pytest.approx(std, rel=0.01)
    assert {(r.training_accuracy, r.training_loss, r.test_accuracy, r.base_accuracy) for r in local} == {(None,) * 4}
    report = played.audit()
    assert (report.verdict, report.findings) == ("valid", [])


def dp_sgd_spent(*stored):
    return privacy_spent(resolve({"rounds": 5, "defenses": ["dp-sgd"]}), lambda: stored).summary()


@pytest.mark.parametrize("kind", [records.LocalModel, records.MaskKey])
def test_each_round_is_costed_by_the_settings_in_its_own_record(kind):
    def answer(epochs, batch_size=32):
        settings = asking(epochs, batch_size).hyperparameters
        return kind.model_construct(node_id="a", num_samples=300, hyperparameters=settings)

    privacy = dp_sgd_spent(answer(10), answer(10), answer(1, 150))
    assert privacy["epsilon"] == epsilon_of(NoisySteps(200, 1.0, 0.1), NoisySteps(2, 1.0, 0.5), delta=1e-5)
    assert dp_sgd_spent(answer(1), answer(10**9))["epsilon"] is None


@pytest.mark.parametrize(("reason", "steps"), [("out-of-range", 30), ("non-finite", 30), ("by-choice", 0)])
def test_a_client_that_only_declines_spends_what_its_reasons_tell(reason, steps):
    privacy = dp_sgd_spent(
        records.Join.model_construct(node_id="a", num_samples=300),
        *(
            records.GlobalModel.model_construct(round_id=n, hyperparameters=asking(n, 32).hyperparameters)
            for n in (1, 2)
        ),
        *(records.Decline.model_construct(node_id="a", round_id=n, reason=reason) for n in (1, 2)),
    )
    assert privacy["epsilon"] == pytest.approx(epsilon_of(NoisySteps(steps, 1.0, 0.1), delta=1e-5))


def test_the_accountant_refuses_a_delta_for_which_it_could_not_credit_sampling():
    with pytest.raises(ValueError, match="delta must be at least"):
        epsilon_of(NoisySteps(10, 1.0, 0.1), delta=1e-15)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e200])
def test_client_dp_sends_only_noise_for_an_update_that_it_cannot_clip(odd):
    with np.errstate(all="ignore"):
        sent, noise = (ClientDp().on_client(np.array(u), np.random.default_rng(0)) for u in ([odd, 1e6], [0.0, 0]))
    assert sent.tolist() == noise.tolist()


def test_under_dp_sgd_the_audit_still_finds_a_long_update(tmp_path):
    attack = {"name": "scale", "clients": ["client-1"], "factor": 5}
    report = play(tmp_path, defenses=["dp-sgd"], clients={"count": 4}, attacks=[attack]).audit()
    assert [(finding.code, finding.node_id) for finding in report.findings] == [("outlying-update", "client-1")]


@pytest.mark.parametrize("name", ["dp-sgd", "client-dp"])
def test_secure_aggregation_changes_neither_the_noise_nor_epsilon(tmp_path, name):
    keys = {"rounds": 2, "defenses": [{"name": name, "epsilon": 1}]}
    plain, secure = play(tmp_path / "plain", **keys), play(tmp_path / "secure", secure_aggregation=True, **keys)
    assert spent(secure) == spent(plain) and 0.99 < spent(secure)["epsilon"] <= 1
    assert first_update(secure) == pytest.approx(first_update(plain), abs=1e-5)
    if name == "client-dp":
        assert first_update(plain, "client-0").std() == pytest.approx(spent(plain)["noise_multiplier"], rel=0.01)


def test_server_dp_declares_its_calibrated_noise_and_allows_post_processing(tmp_path, own):
    defenses = [{"name": "server-dp", "epsilon": 4}, f"{own}:Halve"]
    played = play(tmp_path / "run", defenses=defenses, server={"optimizer": "momentum"})
    noise = records_of(played)[0].defenses[0].parameters["noise_multiplier"]
    assert spent(played)["noise_multiplier"] == noise and 3.99 < spent(played)["epsilon"] <= 4
    assert first_update(played).std() == pytest.approx(noise / 3 / 2, rel=0.01)
    secret = write(tmp_path / "secret", Experiment(played.scenario, ignore).secret)
    assert fedwitness.audit(played.folder, rules=played.scenario.rules, secret=secret).verdict == "valid"


def test_a_declared_noise_that_misses_the_declared_target_is_not_what_an_audit_replays():
    needed = noise_for(1, 1e-5, 10)
    assert [ServerDp(noise_multiplier=given, epsilon=1).noise(10) for given in (0.1, 2 * needed)] == [
        needed,
        2 * needed,
    ]


def test_a_resolved_scenario_holds_the_noise_as_earlier_releases_did_or_else_the_target():
    for given, held in ({}, {"noise_multiplier": 1.0}), ({"epsilon": 2}, {"epsilon": 2}):
        written = as_written(resolve({"defenses": [{"name": "server-dp", **given}]}))
        assert written["defenses"] == [{"name": "server-dp", "max_norm": 1.0, "delta": 1e-5, **held}]
        assert as_written(resolve(written)) == written


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"defenses": [{"name": "dp-sgd", "epsilon": 1, "noise_multiplier": 1}]}, r"defenses.0.epsilon.*Give one"),
        ({"defenses": [{"name": "dp-sgd", "epsilon": 0}]}, "defenses.0.epsilon"),
        ({"defenses": [{"name": "dp-sgd", "delta": 1e-15}]}, "defenses.0.delta"),
        ({"clients": {"count": 3, "steps": 70_000}}, "defenses.0.*210,000 noisy steps.*the limit is"),
        ({"defenses": ["dp-sgd", "client-dp"]}, "use one of"),
        ({"defenses": ["OWN:Halve", "server-dp"]}, "before its noise"),
        ({"defenses": ["server-dp", "OWN:Watch"]}, "as .*Watch does"),
        ({"algorithm": "OWN:Plain"}, "other steps than the ε of dp-sgd"),
        ({"clients": {"count": 3, "augment": ["OWN:Mix"]}}, "may mix the records"),
        ({"clients": {"count": 3, "decline": [{"above_accuracy": 0.5}]}}, "publish no accuracy"),
        ({"model": "resnet"}, "resnet: its layer '1' is a BatchNorm"),
        ({"model": f"{ROOT}/examples/my_learner.py:Softmax"}, "dp-sgd needs a torch.nn.Module"),
    ],
)
def test_what_epsilon_would_not_cover_is_refused_before_training(keys, message, own):
    keys = json.loads(json.dumps(TINY | {"defenses": ["dp-sgd"]} | keys).replace("OWN", own))
    with pytest.raises(BadSetting, match=message):
        Experiment(resolve(keys), ignore)


def asking(epochs=1, batch_size=10, learning_rate=0.1):
    return SimpleNamespace(round_id=1, hyperparameters=Hyperparameters(epochs, batch_size, learning_rate).published())


@pytest.mark.parametrize("defense", [DpSgd(epsilon=1), ClientDp(epsilon=1)])
def test_a_silo_trains_only_as_often_as_planned_across_restarts(tmp_path, defense):
    said = []

    def restarted(rounds=2):
        return PrivacyBudget(tmp_path / "budget.json", [defense], rounds, 100, said.append)

    restarted().spend(asking())
    assert restarted().allows(asking(learning_rate=0.01)) and not restarted(rounds=3).allows(asking())
    for other in asking(epochs=2), asking(batch_size=50):
        assert restarted().allows(other) == isinstance(defense, ClientDp)
    restarted().spend(asking())
    assert not restarted().allows(asking()) and "have spent its privacy budget of ε = 1" in said[-1]
    with pytest.raises(RuleFailed, match="is not sent"):
        restarted().spend(asking())
    write(tmp_path / "budget.json", "{")
    with pytest.raises(RuleFailed, match="cannot read the privacy budget"):
        restarted().allows(asking())


@pytest.mark.parametrize("defense", [DpSgd(), ClientDp()])
def test_a_silo_never_adds_the_same_noise_twice_and_a_simulation_always_does(tmp_path, defense):
    experiment = Experiment(resolve(TINY | {"defenses": ["dp-sgd"]}), ignore)
    task, data = SimpleNamespace(model=experiment.learner.spec, rounds=1, metric="accuracy"), experiment.data
    assignment = Assignment(asking(), experiment.learner.first_model(task.model))
    for budget in None, PrivacyBudget(tmp_path / "budget.json", [defense], 1, 10, print):
        trainer = Trainer("one", task, experiment.learner.engine, lambda: (data.train[:10], data.test[:10]), 0)
        trainer.defenses, trainer.budget, trainer.secret = [defense], budget, "secret"
        one, other = (trainer.fit(assignment).update["3.bias"] for _ in range(2))
        assert np.array_equal(one, other) == (budget is None)


def test_a_deployed_client_declines_once_its_budget_is_spent(tmp_path):
    keys = {"defenses": [{"name": "dp-sgd", "epsilon": 2}], "secure_aggregation": False}
    with closing(Consortium(tmp_path)) as silos:
        silos.gateway.configure()
        server = silos.serving(rounds=2, clients={"count": 1}, **keys)
        client = silos.client("one", data={"name": "mnist-sample", "samples_per_client": 64}, **keys)
        plan = {"defense": "DpSgd", "epsilon": 2, "delta": 1e-5, "rounds": 2, "steps": 2, "sample_rate": 0.5}
        file = client.state / "private" / "roles" / "one" / "privacy-budget.json"
        write(file, json.dumps({"format": 1, "plan": plan, "trainings": 1}))  # As a crash before publishing leaves it.
        silos.start_with(client)
        server.ends()
        client.ends()
    assert "it declines round 2: its 2 trainings have spent" in client.log and read_json(file)["trainings"] == 2
    privacy = read_json(server.state / "summary.json")["privacy"]
    assert privacy["epsilon"] == epsilon_of(NoisySteps(2, noise_for(2, 1e-5, 4, 0.5), 0.5), delta=1e-5)
