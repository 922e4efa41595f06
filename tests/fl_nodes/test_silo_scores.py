"""A server with no data: the silos score each global model, and the task stops by that."""

import base64
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.experiment.recorder import Recorder
from fedwitness.fl_nodes import events, silo_scores
from fedwitness.fl_nodes.algorithms.secure import small_sums
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.history import Signed
from fedwitness.fl_nodes.nodes.evaluation import Measurement
from fedwitness.network.consortium import embedded_writer
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics
from tests.support.history import rewrite
from tests.support.running import first_scenario
from tests.support.scored_silos import Crash, play

AUC = {"name": "classification", "metric": "auc"}


def on_all_rows(run, sha256, silos=None):
    """The model's score on the silos' held-out rows, put together in one place."""
    parts = [rows for name, (rows, _) in run.at_each_silo(sha256).items() if not silos or name in silos]
    together = Samples(np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts]))
    return run.clients["client-0"].trainer.engine.evaluate(together, all_metrics=True)


def scores_of(run):
    return [record.silo_score for record in run.records(records.GlobalModel)]


def stop_waiting_for(server, silo):
    """Has the server give up on a silo's score at once, in place of a timeout."""
    ask, runtime = server._scores._replies, server.node.runtime

    def replies(*arguments):
        runtime.recheck_seconds, runtime.is_worth_awaiting = 0.05, lambda client: client != silo
        try:
            return ask(*arguments)
        finally:
            del runtime.is_worth_awaiting

    object.__setattr__(server._scores, "_replies", replies)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    return play(tmp_path_factory.mktemp("secure"), secure_aggregation=True, objective=AUC, rounds=3)


def test_each_model_gets_the_score_of_all_held_out_rows(secure):
    first, *later = secure.records(records.GlobalModel)
    assert first.silo_score is None and len(later) == 3
    for record in later:
        score, whole = record.silo_score, on_all_rows(secure, record.sha256)
        own = secure.at_each_silo(record.sha256).values()
        assert (score.silos, score.rows) == (3, 60)
        assert score.figures["accuracy"] == pytest.approx(whole.accuracy, abs=1e-12)
        assert score.figures["loss"] == pytest.approx(whole.loss, rel=1e-6)
        mean = sum(len(rows) * one.of("auc") for rows, one in own) / 60
        assert score.figures["mean_auc"] == pytest.approx(mean, abs=3 * 0.05 / 60)
        assert "auc" not in score.figures
    assert (secure.finish.accuracy, secure.finish.score) == (score.figures["accuracy"], score.figures["mean_auc"])
    assert secure.findings() == []


@pytest.mark.parametrize("dropped", [("scoreReply",), ("scoreRequest", "scoreReply")])
def test_a_ledger_that_drops_scores_cannot_frame_the_server(secure, tmp_path, dropped):
    for name in "ledger", "nodes":
        shutil.copytree(secure.folder / name, tmp_path / name)
    writer = embedded_writer(secure.folder / "keys")
    rewrite(tmp_path, writer, lambda sent: [one for one in sent if one["method"] not in dropped])
    assert [(one.code, one.node_id) for one in fedwitness.audit(tmp_path).findings] == [("refused-transaction", None)]


def test_only_the_sum_of_all_replies_can_be_read(secure):
    replies = [reply for reply in secure.records(records.ScoreReply) if reply.round_id == 1]
    assert len(replies) == 3 and not any(reply.figures for reply in replies)
    for some in replies[:1], replies[1:], replies[::2]:
        assert abs(small_sums.total([reply.masked["accuracy"] for reply in some], 48, 1)[0]) > 2**330


@pytest.mark.parametrize("size", [1e-20, 1e-12, 1e14])
def test_errors_of_any_size_are_pooled(size):
    task, rows = SimpleNamespace(targets="numbers", metric="rmse", secure=None), {"north": 30, "south": 10}
    replies = {
        silo: SimpleNamespace(refusal=None, figures={"loss": 1.0, "rmse": n * size, "mae": n * size})
        for silo, n in zip(rows, (1, 3), strict=True)
    }
    figures = silo_scores.combine(task, rows, replies).figures
    assert (figures["rmse"] / size, figures["mae"] / size) == pytest.approx((3**0.5, 1.5))


def test_a_scored_model_is_not_fetched_again(secure):
    fetches = [e for e in secure.events if isinstance(e, events.FetchStarted) and e.node_id == "client-0"]
    assert [fetch.sha256 for fetch in fetches] == [record.sha256 for record in secure.records(records.GlobalModel)]


def test_the_results_say_that_the_silos_gave_the_score(secure, tmp_path):
    recorder = Recorder(RunFolder(tmp_path), first_scenario({"objective": AUC, "rounds": 3}), deployed=list)
    recorder.catch_up(secure.events)
    summary, last = recorder.write_summary("completed", 1), read_metrics(RunFolder(tmp_path))[3]
    assert (summary["metric"], summary["score"], summary["scored_by"]) == ("mean_auc", secure.finish.score, "silos")
    assert (last["mean_auc"], last["scored_silos"], last["scored_rows"]) == (secure.finish.score, 3, 60)


def test_a_silo_answers_one_request_in_a_round(secure):
    """Even after a restart, and whatever a forked ledger shows it."""
    client, sent = secure.clients["client-0"], []
    request, reply = secure.records(records.ScoreRequest)[-1], secure.records(records.ScoreReply)[-1]
    client.scorer.send = lambda reply, why="": sent.append(reply)
    fewer = request.model_copy(update={"silos": request.silos[:2]})
    assert client.scorer.prepare(Signed(fewer, 0, "0" * 64), lambda: True) is None
    assert client.scorer.prepare(Signed(request, 0, reply.request_tx_id), lambda: True) is None
    assert sent[0].refusal == "bad-request" and not sent[0].masked
    assert sent[1] in secure.records(records.ScoreReply)


def test_the_model_that_meets_the_stop_rule_is_final(secure, tmp_path):
    losses = [score.figures["loss"] for score in scores_of(secure)[1:]]
    assert losses[0] > losses[1] > losses[2]
    objective = {"name": "classification", "metric": "loss"}
    run = play(tmp_path, secure_aggregation=True, objective=objective, rounds=3, stop_at=losses[1])
    assert (run.finish.reason, run.finish.round_id, run.finish.score) == ("score", 3, losses[1])
    assert run.finish.sha256 == secure.records(records.GlobalModel)[2].sha256
    assert run.findings() == []


@pytest.mark.parametrize("is_secure", [False, True])
def test_regression_pools_the_errors(tmp_path, is_secure):
    server = {"evaluate_every": 2, "round_timeout": 60}
    run = play(tmp_path, label="dose", objective="regression", secure_aggregation=is_secure, server=server)
    whole, (_, between, last) = on_all_rows(run, run.finish.sha256), scores_of(run)
    assert between is None
    assert last.figures == pytest.approx({name: whole.of(name) for name in ("loss", "rmse", "mae")}, rel=1e-6)
    assert run.finish.score == last.figures["rmse"] and run.findings() == []


def test_a_silo_with_one_class_has_no_auc(tmp_path):
    keys = {"secure_aggregation": True, "one_class": [1], "rounds": 1}
    by_auc, by_accuracy = play(tmp_path / "a", objective=AUC, **keys), play(tmp_path / "b", **keys)
    assert by_auc.records(records.ScoreRequest)[0].silos == ["client-0", "client-2"]
    assert scores_of(by_auc)[1].rows == 42 and by_auc.finish.score is not None
    assert scores_of(by_accuracy)[1].figures["mean_auc"] is None
    assert by_accuracy.finish.accuracy == pytest.approx(on_all_rows(by_accuracy, by_accuracy.finish.sha256).accuracy)


def test_nothing_is_scored_below_the_floor(tmp_path):
    run = play(tmp_path, secure_aggregation={"min_clients": 3}, objective=AUC, one_class=[1], rounds=1)
    assert not run.records(records.ScoreRequest) and (run.finish.accuracy, run.finish.score) == (None, None)
    assert run.findings() == []


def test_a_silo_with_privacy_noise_offers_no_rows(tmp_path):
    run = play(tmp_path, rounds=1, defenses=[{"name": "client-dp", "max_norm": 1, "noise_multiplier": 1}])
    assert [record.held_out for record in run.records(records.LocalModel)] == [0, 0, 0]
    assert not run.records(records.ScoreRequest) and run.finish.accuracy is None


def test_a_model_is_not_summed_again_without_a_silent_silo(tmp_path):
    def silent_in_round_1(clients):
        send = clients["client-1"].scorer.send
        clients["client-1"].scorer.send = lambda reply: reply.round_id > 1 and send(reply)

    def impatient(server):
        opened = server.node.runtime.before_opening
        stop_waiting_for(server, "client-1")
        server.node.runtime.before_opening = lambda n, sha256: (
            vars(server._scores).pop("_replies") if n == 2 else opened(n, sha256)
        )

    run = play(tmp_path, impatient, silent_in_round_1, secure_aggregation=True, stop_at_accuracy=0.01)
    assert [request.round_id for request in run.records(records.ScoreRequest)] == [1, 2]
    assert [bool(score.figures) for score in scores_of(run)[1:]] == [False, True]
    assert (run.finish.reason, run.finish.round_id) == ("accuracy", 3)
    assert ("note", "no-score", "client-1") in run.findings()
    assert {kind for kind, _, _ in run.findings()} == {"note"}


@pytest.mark.parametrize(("silos", "refusal"), [(["client-0"], "too-few"), (["client-0", "client-2"], "not-a-peer")])
def test_a_silo_refuses_a_sum_that_would_not_hide_it(tmp_path, silos, refusal):
    def with_a_peer(clients):
        stranger, runtime = (
            clients["client-2"].node.gateway.signer.identity.public_key,
            clients["client-0"].node.runtime,
        )
        prepare = clients["client-0"].scorer.prepare

        def choosy(*arguments):
            runtime.accepts_peer = lambda key: key != stranger
            return prepare(*arguments)

        clients["client-0"].scorer.prepare = choosy

    def choosing(server):
        collect = server._scores.collect

        def some(opening, results, *rest):
            included = [answer for answer in results.included if answer.node_id in silos]
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(silo_scores, "silos_to_ask", lambda *_: {a.node_id: a.held_out for a in included})
                return collect(opening, results, *rest)

        object.__setattr__(server._scores, "collect", some)

    run = play(tmp_path, choosing, with_a_peer, secure_aggregation=True, rounds=1)
    own = next(reply for reply in run.records(records.ScoreReply) if reply.node_id == "client-0")
    assert (own.refusal, own.masked, run.finish.accuracy) == (refusal, {}, None)
    assert ("proof", "wrong-scorers", "server") in run.findings()


def test_a_server_that_restarts_makes_the_model_that_was_scored(tmp_path):
    """A client's update arrives only once the server has asked for scores, and the server then crashes."""
    held, servers = [], []

    def late(clients):
        publish = clients["client-1"].publish
        clients["client-1"].publish = lambda fields, n: held.append((publish, fields)) if n == 1 else publish(fields, n)

    def crashing(server):
        servers.append(runtime := server.node.runtime)
        if len(servers) == 1:
            runtime.recheck_seconds, runtime.is_worth_awaiting = 0.05, lambda client: client != "client-1" or not held

            def crash(round_id, sha256):
                if round_id == 2:
                    held[0][0](held[0][1], 1)
                    raise Crash

            runtime.before_opening = crash

    run = play(tmp_path, crashing, late)
    request, second = run.records(records.ScoreRequest)[0], run.records(records.GlobalModel)[1]
    assert len(servers) == 2 and (second.sha256, second.excluded) == (request.model.sha256, {"client-1": "absent"})
    whole = on_all_rows(run, second.sha256, ["client-0", "client-2"])
    assert second.silo_score.figures["accuracy"] == pytest.approx(whole.accuracy)
    assert not [finding for finding in run.findings() if finding[0] == "proof"]


def test_a_task_that_a_withdrawal_ends_needs_no_last_score(tmp_path):
    def withdrawing(server):
        def withdraw(view):
            fields = {"task_id": "task", "node_id": "server", "member_id": "client-1", "sequence": 1}
            server.node.gateway.submit("nodeWithdraw", fields)
            server.node.runtime.has_withdrawal = lambda: True

        server.node.runtime.before_closing = withdraw

    run = play(tmp_path, withdrawing)
    assert (run.finish.reason, run.finish.round_id, run.finish.accuracy) == ("withdrawal", 2, None)
    assert not run.records(records.ScoreRequest) and run.findings() == []


def signs(change):
    def cheat(server):
        collect = server._scores.collect
        object.__setattr__(server._scores, "collect", lambda *arguments: (change(collect(*arguments)[0]), None))

    return cheat


def stops_late(server):
    server._stop_reason = lambda measured: None


def never_asks(server):
    object.__setattr__(server._scores, "collect", lambda *arguments: (None, None))


def stops_early(server):
    server._reporter.measure = lambda *_: server._reporter._thread.submit(
        lambda: replace(blank := Measurement.at_silos(None), score=replace(blank.score, accuracy=1.0))
    )


def with_figures(**figures):
    return signs(lambda score: score.model_copy(update={"figures": figures and score.figures | figures}))


@pytest.mark.parametrize(
    ("cheat", "stop_at", "kind", "code"),
    [
        (with_figures(accuracy=1.0), 0.99, "proof", "wrong-score"),
        (stops_early, 0.99, "proof", "wrong-score"),
        (stops_late, 0.01, "proof", "missed-stop"),
        (never_asks, 0.01, "proof", "wrong-scorers"),
        (with_figures(), 0.01, "suspicion", "score-ignored"),
    ],
)
def test_the_audit_pins_a_wrong_score_or_stop_on_the_server(tmp_path, cheat, stop_at, kind, code):
    assert set(play(tmp_path, cheat, stop_at_accuracy=stop_at).findings()) == {(kind, code, "server")}


def test_the_contract_takes_one_request_and_only_masked_replies(tmp_path):
    refused = []

    def probing(clients):
        send, gateway = clients["client-0"].scorer.send, clients["client-0"].node.gateway

        def try_others(reply):
            for change in {"masked": {}, "figures": {"loss": 1.0}}, {"refusal": "too-few"}, {"request_tx_id": "0" * 64}:
                with pytest.raises(Refusal) as error:
                    gateway.submit("scoreReply", reply.model_copy(update=change))
                refused.append(error.value.reason)
            send(reply)

        clients["client-0"].scorer.send = try_others

    def asking_again(server):
        def again(round_id, sha256):
            if request := round_id > 1 and server.view.score_request(server.node.gateway, 1):
                with pytest.raises(Refusal) as error:
                    server.node.gateway.submit("scoreRequest", request.model_copy(update={"silos": request.silos[:2]}))
                refused.append(error.value.reason)

        server.node.runtime.before_opening = again

    play(tmp_path, asking_again, probing, secure_aggregation=True, rounds=1)
    assert refused == ["malformed", "malformed", "wrong-base", "conflict"]


def test_a_false_masked_reply_gives_no_figure(secure):
    replies = {reply.node_id: reply for reply in secure.records(records.ScoreReply) if reply.round_id == 1}
    junk = {"loss": base64.b64encode(bytes(range(48))).decode()}
    replies["client-0"] = replies["client-0"].model_copy(update={"masked": junk})
    score = silo_scores.combine(secure.task, dict.fromkeys(replies, 20), replies)
    assert score.figures == {"loss": None, "accuracy": None, "mean_auc": None}
