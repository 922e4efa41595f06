"""The replay of algorithms, optimisers and schedules, and the further files. An honest server gets no proof."""

import textwrap

import numpy as np
import pytest

import fedwitness
from fedwitness.auditing.rounding import difference, has_many_coarse_differences
from fedwitness.experiment.experiment import Experiment
from fedwitness.fl_nodes.exchange.store import models_folder
from fedwitness.fl_nodes.weights import numpy_dtype, values_digest
from fedwitness.plugins.rules import ALGORITHM, SCHEDULE, declaration
from fedwitness.settings.groups import PlugIn
from tests.support.history import SAMPLES, TENSORS, model
from tests.support.in_process import play

EVERYONE = list(SAMPLES)
COUNT = [{"name": "count", "shape": [1], "dtype": "float32", "buffer": False}]
MOMENTUM = {"name": "momentum", "parameters": {"beta": 0.5}}
OWN_RULES = """
    import numpy as np
    import fedwitness

    class Counting(fedwitness.Algorithm):
        def broadcast(self, context):
            return {"count": np.array([context.state.get("count", 0)], np.float32)}

        def server_step(self, context):
            update = context.aggregate()
            context.state["count"] = context.state.get("count", 0) + sum(p["count"][0] for _, p in context.payloads())
            return update

    class Halving:
        def __call__(self, round_id, rounds):
            return 0.5 ** (round_id - 1)
"""


def outcome(folder, **options):
    report = fedwitness.audit(folder, **options)
    return [(f.code, f.node_id, f.round_id) for f in report.findings], [(f.code, f.round_id) for f in report.unchecked]


def file_of(history, node, weights):
    stored = history.store(node, weights)
    return {"sha256": stored["sha256"], "size": stored["size"]}


def delete(history, node, sha256):
    (models_folder(history.nodes, node) / f"{sha256}.safetensors").unlink()


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(textwrap.dedent(OWN_RULES))
    return lambda name: f"{tmp_path / 'own.py'}:{name}"


@pytest.fixture
def counting(history, own):
    """Opens round 1 under an algorithm whose server sends the sum of what its clients have sent."""
    history.create(
        algorithm=declaration(ALGORITHM, PlugIn.check(own("Counting"))), payloads={"server": COUNT, "client": COUNT}
    )
    for node in history.roster.pinned_keys:
        history.join(node)
    history.publish_global(model(0), payload=count(history, "server", 0))
    for node in EVERYONE[:2]:
        history.publish_local(node, payload=count(history, node, 1))
    return {"rules": [own("Counting")]}


def count(history, node, value):
    return file_of(history, node, {"count": np.array([value], np.float32)})


@pytest.mark.parametrize(
    ("value", "is_proved"), [(3, False), (np.nextafter(np.float32(3), 4), False), (3.001, True), (None, True)]
)
def test_the_servers_payload_is_recomputed(history, counting, tmp_path, value, is_proved):
    history.publish_local("client-2", payload=count(history, "client-2", 1))
    history.publish_global(payload=value and count(history, "server", value))
    assert outcome(tmp_path, **counting) == ([("wrong-payload", "server", 2)] * is_proved, [])


def test_an_algorithm_that_is_not_supplied_leaves_the_cohorts_checked(history, counting, tmp_path):
    history.publish_local("client-2", payload=count(history, "client-2", 1))
    history.publish_global(payload=count(history, "server", 3), cohort=EVERYONE[:2])
    assert outcome(tmp_path) == ([("wrong-cohort", "server", 2)], [("payload", 1), ("aggregate", 1), ("payload", 2)])


def test_a_lost_payload_frames_no_server(history, counting, tmp_path):
    history.publish_local("client-2", payload=(payload := count(history, "client-2", 5)))
    history.publish_global(payload=count(history, "server", 7))
    delete(history, "client-2", payload["sha256"])
    assert outcome(tmp_path, **counting) == ([], [("model-missing", 1), ("aggregate", 1), ("payload", 2)])


@pytest.mark.parametrize(
    ("payload", "reason", "code", "node"),
    [
        ({"count": np.array([np.nan], np.float32)}, "non-finite", "unusable-model", "client-2"),
        (None, "wrong-shape", "unusable-model", "client-2"),
        ({"count": np.ones(30_000, np.float32)}, "too-large", None, None),
        ({"count": np.ones(1, np.float32)}, "non-finite", "false-exclusion", "server"),
        ({"count": np.array([np.nan], np.float32)}, None, "wrong-inclusion", "server"),
        (None, None, "wrong-inclusion", "server"),
    ],
)
def test_a_clients_payload_counts_like_its_model(history, counting, tmp_path, payload, reason, code, node):
    history.publish_local("client-2", payload=payload and file_of(history, "client-2", payload))
    history.publish_global(excluded=reason and {"client-2": reason}, payload=count(history, "server", 2))
    assert outcome(tmp_path, **counting)[0][:1] == [(code, node, 1)] * bool(code)


@pytest.mark.parametrize(
    ("second", "loses_a_model", "expected"),
    [
        (27.25, False, ([], [])),  # The means are 11.5 and 21.5, so the steps are 11.5 and 0.5 * 11.5 + 10.
        (21.5, False, ([("wrong-aggregate", "server", 2)], [])),
        (27.25, True, ([], [("model-missing", 1), ("aggregate", 1), ("aggregate", 2)])),
    ],
)
def test_the_servers_momentum_is_replayed(history, tmp_path, second, loses_a_model, expected):
    history.start(server_optimizer=MOMENTUM).all_publish()
    lost = history.answers["client-0"]["sha256"]
    history.publish_global()
    history.all_publish()
    history.publish_global(model(second, steps=2))
    if loses_a_model:
        delete(history, "client-0", lost)
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize(
    ("keys", "last", "proved", "unchecked"),
    [
        ({"server": {"optimizer": "momentum"}}, 1, [1], {2, 3}),
        ({"algorithm": "scaffold"}, 1, [1], {2, 3}),
        ({}, 2, [1, 2], set()),
    ],
)
def test_only_rounds_in_which_the_server_cheated_give_a_proof(tmp_path, keys, last, proved, unchecked):
    report = play(tmp_path, attacks=[{"name": "skew-weights", "clients": 1, "to_round": last}], **keys).audit()
    assert [(f.code, f.round_id) for f in report.findings] == [("wrong-aggregate", n) for n in proved]
    assert {f.round_id for f in report.unchecked} == unchecked


def test_a_wrong_payload_is_not_proved_again_in_the_rounds_that_build_on_it(history, counting, tmp_path):
    history.publish_local("client-2", payload=count(history, "client-2", 1))
    history.publish_global(payload=count(history, "server", 4))
    for node in EVERYONE:
        history.publish_local(node, payload=count(history, node, 1))
    history.publish_global(model(0))
    assert outcome(tmp_path, **counting) == ([("wrong-payload", "server", 2)], [("aggregate", 2)])


@pytest.mark.parametrize(("place", "verdict"), [(None, "valid"), (0, "incomplete"), (1, "invalid")])
def test_rounding_that_adagrad_amplifies_is_no_proof(history, tmp_path, place, verdict):
    """With a tiny tau each step is the update's sign, which another CPU may get otherwise where the update is 0."""
    optimizer = {"name": "adagrad", "parameters": {"tau": 1e-9, "beta1": 0.0}}
    history.start(server_optimizer=optimizer, server_learning_rate=0.125)
    signs = np.array([[0, 1, 1], [-1, 1, -1]], np.float32)
    for node in EVERYONE:
        history.publish_local(node, model(0) | {"w": model(0)["w"] + signs})
    if place is not None:
        signs[0, place] = -1
    history.publish_global(model(0) | {"w": model(0)["w"] + signs / 8})
    assert fedwitness.audit(tmp_path).verdict == verdict


def test_bfloat16_is_allowed_its_last_bit_and_no_more():
    def weights(bits):
        return {"w": (np.full(10_000, 0x3F80, np.uint16) + bits).astype(np.uint16).view(numpy_dtype("bfloat16"))}

    one = np.arange(10_000) == 0
    assert not difference(weights(one), weights(0), lambda name: np.array(2.0))
    assert difference(weights(2 * one), weights(0), lambda name: np.array(2.0))
    assert not has_many_coarse_differences(weights(one), weights(0))
    assert has_many_coarse_differences(weights(1), weights(0))


@pytest.mark.parametrize(("rates", "noted"), [((0.05, 0.025), []), ((0.1, 0.05), [2]), ((0.05, 0.05), [3])])
def test_only_leaving_the_schedule_is_a_change(history, own, tmp_path, rates, noted):
    history.start(schedule=declaration(SCHEDULE, PlugIn.check(own("Halving"))), rounds=4)
    for rate in rates:
        history.all_publish()
        history.publish_global(hyperparameters=history.opening["hyperparameters"] | {"learning_rate": rate})
    report = fedwitness.audit(tmp_path, rules=[own("Halving")])
    assert report.verdict == "valid"
    assert [note.round_id for note in report.notes if note.code == "hyperparameters-changed"] == noted
    assert outcome(tmp_path) == ([], [("schedule", 1)])


@pytest.mark.parametrize("value", [0, 1])
def test_the_first_model_is_the_one_that_start_from_names(history, tmp_path, value):
    digest = history.store("server", model(value))["sha256"]
    history.start(start_from={"name": "earlier", "sha256": "ab" * 32, "first_model_sha256": digest})
    assert outcome(tmp_path) == ([("wrong-start", "server", 1)] * value, [])


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, ([], [])),
        ("missing", ([], [("frozen-missing", None)])),
        ("damaged", ([("model-damaged", None, None)], [])),
        ("other values", ([("unusable-global-model", "server", None)], [])),
    ],
)
def test_the_frozen_file_is_checked_and_never_counts_as_pruned(history, tmp_path, fault, expected):
    values = np.ones(4, np.float32)
    tensor = {"name": "body", "shape": [4], "dtype": "float32", "buffer": True, "frozen_sha256": values_digest(values)}
    frozen = file_of(history, "server", {"body": values + (fault == "other values")}) | {"tensors": [tensor]}
    spec = {"name": "tiny", "input_mean": [], "input_std": [], "tensors": TENSORS, "frozen": frozen}
    history.start(model=spec, keep_models=1).play_to_the_end()
    if fault in ("missing", "damaged"):
        delete(history, "server", frozen["sha256"])
    if fault == "damaged":
        (models_folder(history.nodes, "server") / f"{frozen['sha256']}.safetensors").write_bytes(b"other")
    assert outcome(tmp_path) == expected


def test_a_missing_file_of_scores_is_unchecked(history, tmp_path):
    history.start().all_publish()
    history.publish_global(scores_sha256="ab" * 32)
    assert outcome(tmp_path) == ([], [("model-missing", 1)])


def test_a_regression_that_stops_on_its_score_is_valid_with_notes(history, tmp_path):
    objective = {"name": "regression", "targets": "numbers", "metric": "rmse", "higher_is_better": False}
    history.start(objective=objective, stop_at=2.0)
    for node in EVERYONE:
        history.publish_local(node, test_score=9.0)
    history.publish_global(cohort=[])
    history.finish(reason="score", score=1.5, accuracy=None)
    report = fedwitness.audit(tmp_path)
    assert (report.verdict, report.findings) == ("valid", [])
    assert {note.code for note in report.notes} == {"stopped-on-score", "needs-classes"}
    assert "reached 1.5" in report.notes[0].message and "is 9." in report.notes[0].message


def test_a_defence_that_is_not_supplied_leaves_the_cohorts_that_it_draws_unchecked(history, tmp_path):
    rule = {"name": "uniform", "size": 3, "seed": "ab" * 32, "drawn_by": 0}
    history.start(defenses=[{"name": "mine.py:Chooser"}], cohort_rule=rule).all_publish()
    history.publish_global(cohort=EVERYONE[:2])
    assert outcome(tmp_path) == ([], [("cohort", 1), ("aggregate", 1), ("cohort", 2)])


OWN_DEFENCES = """
    from dataclasses import dataclass, field

    import numpy as np
    import fedwitness

    class Benching(fedwitness.Defense):
        longest = None

        def before(self, updates, weights, context):
            self.longest = context.node_ids[np.linalg.norm(updates, axis=1).argmax()]
            return updates

        def draw_cohort(self, clients, size, context):
            return [client for client in clients if client != self.longest]

    class Slowing(fedwitness.Defense):
        factor = 1.0

        def on_round_closed(self, context):
            self.factor /= 2

        def after(self, update, context):
            return self.factor * update

    @dataclass(frozen=True)
    class Listing(fedwitness.Defense):
        seen: list = field(default_factory=list, init=False)

        def on_round_closed(self, context):
            self.seen.append(context.round_id)

        def after(self, update, context):
            return update / (1 + len(self.seen))

    class Sizing(fedwitness.Defense):
        factor = 1.0

        def server_samples(self, data):
            self.factor = 1 / data.classes
            return data.test[:50]

        def after(self, update, context):
            return self.factor * update
"""


@pytest.mark.parametrize("name", ["Benching", "Slowing", "Listing", "Sizing"])
def test_a_defence_that_carries_attributes_between_its_steps_frames_no_server(tmp_path, name):
    (tmp_path / "defences.py").write_text(textwrap.dedent(OWN_DEFENCES))
    report = play(tmp_path, defenses=[f"{tmp_path / 'defences.py'}:{name}"]).audit()
    assert (report.verdict, report.findings) == ("valid" if name == "Benching" else "incomplete", [])


def test_a_server_cannot_escape_its_draw_by_saying_that_a_defence_draws(tmp_path, monkeypatch):
    honest = Experiment.task

    def lying(self, *arguments):
        task = honest(self, *arguments)
        return task.model_copy(update={"cohort_rule": task.cohort_rule.model_copy(update={"drawn_by": 0})})

    monkeypatch.setattr(Experiment, "task", lying)
    rigged = {"attacks": [{"name": "rig-cohort", "clients": ["client-1"]}], "clients": {"count": 5, "per_round": 2}}
    report = play(tmp_path, defenses=["norm-clip"], **rigged).audit()
    assert {(finding.code, finding.node_id) for finding in report.findings} == {("wrong-cohort", "server")}


def test_a_rigged_cohort_is_proved_without_a_defence_that_the_task_does_not_say_draws_it(tmp_path):
    (tmp_path / "defences.py").write_text(textwrap.dedent(OWN_DEFENCES))
    rigged = {"attacks": [{"name": "rig-cohort", "clients": ["client-0"]}], "clients": {"count": 4, "per_round": 2}}
    play(tmp_path / "rigged", defenses=[f"{tmp_path / 'defences.py'}:Slowing"], **rigged)
    assert "wrong-cohort" in {finding.code for finding in fedwitness.audit(tmp_path / "rigged").findings}
    play(tmp_path / "honest", defenses=[f"{tmp_path / 'defences.py'}:Benching"])
    report = fedwitness.audit(tmp_path / "honest")
    assert (report.verdict, report.findings) == ("incomplete", [])
