"""A restarted server reads its round again from a gateway that may lie. It must not sign a proof against itself."""

from contextlib import closing

import pytest

from fedwitness.fl_nodes.algorithms.optimizers import Momentum
from fedwitness.fl_nodes.algorithms.secure.server import Coordinator
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.exchange.routes import Holder
from fedwitness.fl_nodes.exchange.transfers import Transfers
from fedwitness.fl_nodes.nodes.collection import Collector
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.recovery import Recovery
from fedwitness.fl_nodes.nodes.runtime import ServerRuntime
from fedwitness.fl_nodes.nodes.secure_server import SecureCollector
from fedwitness.fl_nodes.nodes.state import StateStore
from fedwitness.fl_nodes.nodes.task_view import ForgedRecord, TaskView
from fedwitness.fl_nodes.strategy import Rules, Strategy
from tests.support.in_process import DirectExchange, DirectGateway
from tests.support.secure_task import Schedule, SecureTask

TWINS = {"client-0 key": "twin", "client-0 sum": "twin"}


def restarted(task, lie):
    """Return the server's node and view. `lie` says what its gateway does to a record of client-0 in round 1."""
    gateway = DirectGateway(task.ledger, task.signers["server"])
    call, (how, kind) = gateway.call, lie.split() if lie else (None, None)

    def is_hit(envelope):
        fields = envelope["fields"]
        return (fields["node_id"], fields["round_id"], fields.get("phase", envelope["method"])) == ("client-0", 1, kind)

    def lying(method, **params):
        reply = call(method, **params)
        if method == "metadataGet" and (how != "withholds" or params.get("role") == "local"):
            hit, shown = [e for e in reply["records"] if is_hit(e)], [e for e in reply["records"] if not is_hit(e)]
            twins = [e for e in task.envelopes.values() if is_hit(e) and hit and e["fields"] != hit[0]["fields"]]
            reply["records"] = shown + twins[: how == "swaps"]
        return reply

    gateway.call, exchange = lying, DirectExchange(lambda *_: False)
    for client in task.clients:
        store = task.stores[client]
        exchange.holders[client] = Holder(task.signers[client], lambda sha256, _, store=store: store.path(sha256))
    node = Node(gateway, exchange, "server", task.stores["server"], ignore, ServerRuntime())
    return node, TaskView(gateway, "task", task.task.public_key)


def test_it_goes_on_with_a_round_only_from_the_records_that_it_had_read(ledger, consortium, tmp_path):
    task = SecureTask(ledger, consortium, tmp_path, Schedule(TWINS | {"server result": "vanish"})).begin().play()

    def collect(lie):
        (node, view), opened = restarted(task, lie), task.round.global_record
        with closing(Transfers(1)) as transfers:
            plain = Collector(node, view, transfers, 0.05, None)
            return SecureCollector(node, view, plain, transfers, Coordinator).collect(opened.record, opened.block)

    for lie in "swaps confirm", "hides confirm", "swaps maskKey", "withholds maskKey":
        with pytest.raises(ForgedRecord, match="other records of round 1"):
            collect(lie)
    assert [one.clients for one in collect(None).sums] == [task.clients]


def test_its_optimiser_catches_up_only_on_the_records_that_it_had_read(ledger, consortium, tmp_path):
    schedule = Schedule(TWINS | {"server roster": [None, "vanish"]}, rounds=2)
    task = SecureTask(ledger, consortium, tmp_path, schedule).begin().play()

    def catch_up(lie):
        strategy, state = Strategy(task.task, Rules(optimizer=Momentum())), StateStore(None, "server", {})
        Recovery(*restarted(task, lie), strategy, None, state, ()).to_open_round(task.round.global_record.record)
        return strategy.parts["optimizer.state"]

    for lie in "swaps confirm", "swaps maskKey", "hides open":
        with pytest.raises(ForgedRecord, match="other records of round 1"):
            catch_up(lie)
    assert catch_up(None)
