"""A real server behind a real gateway and relay, with its clients played by hand."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.base import RuleFailed
from fedwitness.fl_nodes.events import ClientExcluded
from fedwitness.fl_nodes.exchange.routes import Exchange, Holder
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.learning.engine import Hyperparameters, Score
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.evaluation import Measurement
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.runtime import ServerRuntime
from fedwitness.fl_nodes.nodes.server import Server
from fedwitness.fl_nodes.nodes.task_view import ForgedRecord, TaskView
from fedwitness.fl_nodes.selection.sampler import ClientSampler
from fedwitness.fl_nodes.strategy import Rules, Strategy
from fedwitness.interceptor.actions import Drop, Forward
from fedwitness.interceptor.preamble import Upstream
from fedwitness.interceptor.taps import Selector, Tap
from fedwitness.ledger_gateway.transport.addresses import listen_on_loopback
from tests.support.history import member, model
from tests.support.relay import running_relay
from tests.support.running import wait_until


@pytest.fixture
def stage(history, line, consortium, connections):
    """`start` opens round 1, and `result` gives the record that closes it."""
    stage = SimpleNamespace(fetched=set(), dropped=set(), events=[])
    nodes = ["server", *(f"client-{n}" for n in range(30))]

    def decide(chunk, state):
        stage.fetched.add(chunk.flow.callee)
        return Drop() if chunk.flow.callee in stage.dropped else Forward()

    def global_record(round_id):
        found = history.ask("server", "metadataGet", round_id=round_id, role="global")["records"]
        return found and found[0]["fields"]

    def start(round_timeout=60, fetch_timeout=60, **changes):
        listener = listen_on_loopback()
        door = Upstream(listener.getsockname())
        tap = Tap(decide, replies=Selector([({"server"}, set(nodes))]))
        dial, _ = stack.enter_context(running_relay(dict.fromkeys(nodes, door), [tap]))
        exchange = Exchange(consortium.roots, True, dial, connections, fetch_timeout)

        def node(name):
            return Node(
                line(name),
                exchange,
                dial.address,
                ModelStore(history.nodes, name),
                stage.events.append,
                ServerRuntime(),
            )

        history.create(**{"rounds": 1} | changes)
        evaluator = SimpleNamespace(measure=lambda *_: Measurement(Score(0.5), {}, 0))
        strategy = Strategy(history.task, Rules())
        stage.server = Server(node("server"), strategy, evaluator, Hyperparameters(1, 1, 1), round_timeout)
        view = TaskView(line("server"), "task", history.task.public_key)
        stage.clients = {name: Client(node(name), view, SimpleNamespace(parts={})) for name in history.roster.clients}
        holders = {name: Holder(history.signers[name], client.file_for) for name, client in stage.clients.items()}
        stack.enter_context(exchange.server(listener, door.admit, holders))
        for name in history.roster.clients:
            history.join(name, dial.address)
        stage.running = pool.submit(stage.server.run, lambda: model(0))
        history.opening = wait_until(lambda: global_record(1))

    def result():
        stage.running.result(60)
        return global_record(2)

    stage.start, stage.result, stage.global_record = start, result, global_record
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        yield stage


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_the_order_of_arrival_does_not_change_the_average(stage, history, order):
    stage.start()
    for n in order:
        history.publish_local(f"client-{n}")
    closing = stage.result()
    expected = history.store("server", history.average(closing["included"]))
    assert closing["included"] == ["client-0", "client-1", "client-2"] and closing["sha256"] == expected["sha256"]
    assert closing["training_loss"] == pytest.approx(0.1 * 0.5 + 0.3 * 1.5 + 0.6 * 2.5)


def test_a_model_that_was_not_selected_is_never_transferred(stage, history):
    stage.start(min_samples=20)
    history.publish_local("client-0")
    history.publish_local("client-1", size=600_000_000)
    history.publish_local("client-2")
    assert stage.result()["excluded"] == {"client-0": "too-few-samples", "client-1": "too-large"}
    assert stage.fetched == {"client-2"}


def test_a_dead_client_is_named_when_the_round_times_out(stage, history, tmp_path):
    stage.start(round_timeout=3)
    history.publish_local("client-0")
    history.decline("client-2")
    closing = stage.result()
    assert (closing["included"], closing["excluded"]) == (
        ["client-0"],
        {"client-1": "absent", "client-2": "declined"},
    )
    assert fedwitness.audit(tmp_path).as_json()["findings"] == []


def test_with_too_few_usable_models_the_round_says_so_and_changes_nothing(stage, history, tmp_path):
    stage.start(min_clients=2)
    history.publish_local("client-0")
    history.publish_local("client-1", num_samples=0)
    history.decline("client-2")
    closing = stage.result()
    assert closing["excluded"] == {
        "client-0": "too-few-clients",
        "client-1": "too-few-samples",
        "client-2": "declined",
    }
    assert (closing["skipped"], closing["sha256"]) == ("too-few-clients", history.opening["sha256"])
    assert fedwitness.audit(tmp_path).verdict == "valid"


def test_dropped_transfers_delay_no_other(stage, history, consortium):
    clients = [f"client-{n}" for n in range(30)]
    stage.dropped = set(clients[:-1])
    rule = {"name": "uniform", "size": 30, "seed": "ab" * 32}
    stage.start(fetch_timeout=6, members=[member(consortium.clients[node]) for node in clients], cohort_rule=rule)
    history.all_publish()
    last = ModelStore(history.nodes, "server").path(history.answers["client-29"]["sha256"])
    wait_until(last.exists)
    assert not any(isinstance(event, ClientExcluded) for event in stage.events)  # It arrived before the first timeout.
    assert stage.result()["excluded"] == dict.fromkeys(clients[:-1], "fetch-timeout")


def test_who_may_fetch_what(stage, history):
    stage.start()
    history.all_publish()
    stage.result()
    opening, local = history.opening["sha256"], history.answers["client-0"]["sha256"]
    who = {name: signer.identity for name, signer in history.signers.items()}
    assert stage.server.file_for(opening, who["client-1"]).is_file()
    assert stage.server.file_for(opening, who["client-3"]) is None
    assert ModelStore(history.nodes, "server").path(local).is_file()
    assert stage.server.file_for(local, who["client-1"]) is None
    assert stage.clients["client-0"].file_for(local, who["server"]).is_file()
    assert stage.clients["client-0"].file_for(local, who["client-1"]) is None


def test_the_server_follows_a_change_of_members(stage, history, tmp_path):
    stage.start(rounds=2)
    history.change_members("nodeRemove", member_id="client-1")
    history.all_publish()
    history.opening, history.answers = wait_until(lambda: stage.global_record(2)), {}
    assert history.opening["cohort"] == ["client-0", "client-2"]
    history.all_publish()
    stage.result()
    assert fedwitness.audit(tmp_path).verdict == "valid"


def test_a_server_and_a_gateway_cannot_give_a_members_name_to_another_key(history, line, ledger, monkeypatch):
    history.start()
    view = TaskView(client := line("client-0"), "task", history.task.public_key)
    other = {"node_id": "client-1", "public_key": history.signers["client-9"].identity.public_key}
    admission = history.seal("server", "nodeAdmit", {"sequence": 1, "member": other})
    monkeypatch.setattr(ledger, "evaluate", lambda *_: {"task": True, "changes": [admission]})
    with pytest.raises(ForgedRecord, match="a second key"):
        view.refresh_roster(client)


def test_a_gateway_cannot_forge_or_swap_a_record(history, line, ledger, foreigner, monkeypatch):
    history.start().all_publish()
    client = line("client-0")
    with pytest.raises(ForgedRecord, match="not signed by its owner"):
        TaskView(client, "task", foreigner.identity.public_key)
    view = TaskView(client, "task", history.task.public_key)
    (true,) = history.ask("server", "metadataGet", role="global")["records"]
    assert view.await_global_record(client, 1).record == records.GlobalModel(**true["fields"])

    edited = true | {"fields": true["fields"] | {"cohort": []}}
    by_a_client = history.seal("client-1", "metadataPublish", history.opening)
    for answer, round_id in (edited, 1), (by_a_client, 1), (true, 2):
        monkeypatch.setattr(ledger, "evaluate", lambda *_, answer=answer: {"records": [answer]})
        with pytest.raises(ForgedRecord):
            view.await_global_record(client, round_id)

    monkeypatch.undo()
    by_a_namesake = history.seal("client-0", "metadataPublish", history.local_fields("client-0"), foreigner)
    monkeypatch.setattr(ledger, "committed_after", lambda block: ([by_a_namesake], 99))
    with pytest.raises(ForgedRecord, match="pinned key"):
        view.answers(line("server"), 1, 0, 1)


class TurnsInItsState:
    def __call__(self, clients, size, context):
        context.state["turn"] = context.state.get("turn", -1) + 1
        return [clients[context.state["turn"]]]


class TurnsInAnAttribute:
    def __init__(self, turns):
        self.turns = turns

    def __call__(self, clients, size, context):
        return [clients[next(self.turns)]]


@pytest.mark.parametrize("make", [TurnsInItsState, lambda: TurnsInAnAttribute(iter(range(9)))])
def test_a_cohort_that_is_drawn_again_leaves_no_trace_in_the_selector(history, make):
    selection = ClientSampler(history.create().task.cohort_rule, make())
    drawn = [selection.sample(round_id, list(history.roster.clients), []) for round_id in (1, 2, 2, 2, 3)]
    assert drawn == [[f"client-{n}"] for n in (0, 1, 1, 1, 2)]


def test_a_selector_that_cannot_be_put_back_draws_no_cohort_that_the_audit_would_dispute(history):
    selection = ClientSampler(history.create().task.cohort_rule, TurnsInAnAttribute(n for n in range(9)))
    assert [selection.sample(round_id, list(history.roster.clients), []) for round_id in (1, 2)] == [
        ["client-0"],
        ["client-1"],
    ]
    with pytest.raises(RuleFailed, match="members changed as round 2 opened"):
        selection.sample(2, list(history.roster.clients), [])
