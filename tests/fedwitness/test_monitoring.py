"""Health checks and /metrics: whom a server waits for, and who stalls its rounds."""

import http.client
import json
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedwitness.deployment.logging import log_event
from fedwitness.deployment.status import Status
from fedwitness.fl_nodes import events
from fedwitness.network.fabric.plan import free_port
from tests.support.running import cli, wait_until
from tests.support.silos import Consortium


def status_of(role):
    return Status(SimpleNamespace(role=role, name=role))


def wait(status, step, round_id, asked, answering):
    missing = set(asked)
    with status.awaiting(step, missing.copy, round_id):
        missing -= set(answering)


def stalls(status):
    return [tuple(stall) for stall in status.health().stalls]


def samples(text):
    """Each value, by its name and its labels' values."""
    families = text_string_to_metric_families(text.decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_a_slower_silo_is_named_and_is_no_trouble():
    status, missing, now = status_of("server"), {"north", "south"}, [10.0]
    with status.awaiting("update", missing.copy, 1, clock=lambda: now[0]):
        missing.remove("north")
        now[0] += 500
        answer = status.health().as_json()
        missing.clear()
    assert answer["waiting_for"] == [{"name": "south", "step": "update", "seconds": 500}]
    assert not (answer["trouble"] or status.health().trouble or status.health().awaited)


def test_a_silo_that_answers_and_cannot_be_fetched_from_stalls_until_an_upload_works():
    status = status_of("server")
    for round_id in 1, 2:
        wait(status, "update", round_id, "ab", "ab")
        assert stalls(status) == [("b", "upload", 1, 1)][: round_id - 1]
        wait(status, "upload", round_id, "b", "")
    assert status.health().trouble == "the rounds are stalled by b (no upload in 2 rounds, last in round 2)"
    wait(status, "update", 3, "ab", "ab")
    wait(status, "upload", 3, "b", "b")
    assert status.health().trouble is None


def test_a_stall_ends_with_the_answer_and_not_with_the_wait():
    status, missing = status_of("server"), {"a", "b"}
    wait(status, "join", 0, "b", "")
    with status.awaiting("update", missing.copy, 1):
        assert stalls(status) == [("b", "join", 0, 1)]
        missing.remove("b")
        assert stalls(status) == []


def test_a_silent_silo_is_trouble_only_while_rounds_sample_it_and_only_in_its_task():
    status = status_of("server")
    wait(status, "update", 1, "ab", "a")
    wait(status, "update", 2, "a", "a")
    wait(status, "update", 3, "a", "a")
    assert stalls(status) == []
    with status.awaiting("update", lambda: "b", 4):
        assert stalls(status) == [("b", "update", 1, 1)]
    assert stalls(status) == [("b", "update", 4, 2)]
    status.set_task("task.2")
    assert (status.health().task, stalls(status)) == ("task.2", [])


def test_a_wait_without_a_timeout_stalls_past_its_patience_and_an_error_blames_nobody():
    status, now = status_of("server"), [0.0]
    with status.awaiting("survey", lambda: "b", clock=lambda: now[0], patience=60):
        assert stalls(status) == []
        now[0] = 61
        assert stalls(status) == [("b", "survey", 0, 1)]
    with suppress(OSError), status.awaiting("update", lambda: "b", 1):
        raise OSError
    assert stalls(status) == []


def test_the_answers_stay_small_with_many_silent_clients():
    status, names = status_of("server"), [f"{'x' * 58}{n}" for n in range(5000)]
    wait(status, "update", 1, names, [])
    with status.awaiting("update", lambda: names, 2):
        answer, scraped = json.dumps(status.health().as_json()), samples(status.metrics.as_text())
    assert len(answer) < 2**15 and "and 4995 more" in answer and len(scraped) < 150
    assert scraped["fedwitness_awaited_clients",] == scraped["fedwitness_stalling_clients",] == 5000


def test_a_clients_metrics_show_its_audit_and_nothing_of_its_update():
    status = status_of("client")
    status.set_audit(3, {"proof": 1, "suspicion": 0})
    status.set_trouble("audit", "a proof against the server")
    before, own = samples(status.metrics.as_text()), {"node_id": "client", "round_id": 0}
    for event in (
        events.LocalModelPublished(**own, role="local", sha256="0", size=1, training_accuracy=0.3, test_accuracy=0.4),
        events.UpdateClipped(**own, values=7),
        events.ClientWithdrew(**own, reason="out-of-range", detail=""),
    ):
        log_event(event, status, "accuracy")
    after = samples(status.metrics.as_text())
    assert not [key for key in after if key[0].startswith("fedwitness") and after[key] != before.get(key)]
    assert (after["fedwitness_audit_findings", "proof"], after["fedwitness_healthy",]) == (1, 0)
    status.set_trouble("audit", None)
    assert status.health().trouble is None


def get(silo, path):
    connection = http.client.HTTPConnection((silo.state / "private/roles" / silo.name / "health").read_text())
    with closing(connection):
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read()


def health_when(silo, condition):
    return wait_until(lambda: condition(answer := json.loads(get(silo, "/health")[1])) and answer, 120)


def named(entries):
    return [(entry["name"], entry["step"]) for entry in entries]


@pytest.fixture
def silos(tmp_path):
    data = {"name": "mnist-sample", "samples_per_client": 20}
    with closing(Consortium(tmp_path)) as consortium:
        consortium.gateway.configure()
        yield consortium, [consortium.client(name, data=data) for name in ("north", "south")]


def test_a_real_server_names_a_silo_that_hangs_and_blames_none_for_the_gateway(silos):
    consortium, (north, south) = silos
    gateway, server = consortium.gateway, consortium.serving(rounds=10_000, server={"round_timeout": 3})
    consortium.start_with(north, south)
    wait_until(lambda: any(row["included"] == "2" for row in consortium.rounds()), 180)
    south.process.send_signal(signal.SIGSTOP)
    only_south = [("south", "update")]
    answer = health_when(server, lambda now: named(now["stalled_by"]) == named(now["waiting_for"]) == only_south)
    assert "stalled by south" in answer["trouble"] and answer["task"] == gateway.health()["task"] is not None
    assert (get(server, "/health")[0], get(server, "/live")[0], get(north, "/health")[0]) == (503, 200, 200)
    assert "south" in server.health(code=1)["trouble"]
    cli("silo", "health", "server", server.config, "--live")

    texts = {silo.role: get(silo, "/metrics")[1] for silo in (server, north, gateway)}
    scraped = {role: samples(text) for role, text in texts.items()}
    assert scraped["server"]["fedwitness_client_stalled_rounds", "south"] >= 1
    assert scraped["server"]["fedwitness_updates_included_total",] >= 2
    accuracies = [float(row["accuracy"]) for row in consortium.rounds()]
    assert scraped["server"]["fedwitness_model_score", "accuracy"] in accuracies
    assert scraped["client"]["fedwitness_training_seconds_total",] > 0
    assert scraped["gateway"]["fedwitness_transactions_total", "nodeJoin", "committed"] == 3
    for text in texts.values() if shutil.which("promtool") else ():
        subprocess.run(["promtool", "check", "metrics"], input=text, check=True)

    gateway.kill()
    answer = health_when(server, lambda now: gateway.address in (now["trouble"] or ""))
    assert "south" not in json.dumps(answer) and "north" not in json.dumps(answer)
    south.process.send_signal(signal.SIGCONT)
    gateway.start()
    health_when(server, lambda now: not now["trouble"])


def test_a_real_server_names_a_silo_that_it_cannot_reach(silos):
    consortium, (_, south) = silos
    keys = json.loads(south.config.read_text()) | {"secure_aggregation": False}
    south.configure(**keys | {"listen": f"127.0.0.1:{free_port()}"})  # So nothing answers at its address.
    server = consortium.serving(
        rounds=10_000, clients={"count": 1}, server={"round_timeout": 2}, secure_aggregation=False
    )
    consortium.enrol(consortium.gateway, south)
    consortium.gateway.start()
    server.start().says("awaiting clients")
    assert (named(server.health()["waiting_for"]), get(server, "/health")[0]) == ([("south", "call")], 200)
    south.start()
    health_when(server, lambda now: named(now["stalled_by"]) == named(now["waiting_for"]) == [("south", "upload")])
    cli("silo", "remove", server.config, "south")
    health_when(server, lambda now: not now["trouble"])
