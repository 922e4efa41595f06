"""The router between real sockets in namespaces of the test's own. The callees echo what they get."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest

pytest.importorskip("netfilterqueue", reason="the extra `packets` is not installed")

from fedwitness.interceptor.actions import CannotModify, Delay, Drop, Forward, Modify, Reset
from fedwitness.interceptor.packets.queues import overflows
from fedwitness.interceptor.packets.router import Router
from fedwitness.interceptor.packets.rules import Layout
from fedwitness.interceptor.packets.segments import Segment
from fedwitness.interceptor.packets.shaping import Limits
from fedwitness.interceptor.taps import PacketTap, Selector, Tap
from fedwitness.network.namespaces import NamespaceError
from fedwitness.network.routed import PORTS, SUBNETS, RoutedNetwork
from fedwitness.simulation.on_packets import check_router
from tests.support.packets import needs_privilege
from tests.support.running import wait_until

pytestmark = needs_privilege

ADDRESSES = {"a": SUBNETS["server"][1], "b": SUBNETS["clients"][1], "c": SUBNETS["clients"][70_000]}
A_TO_B = Selector([({"a"}, {"b"})])
LONG = random.Random(0).randbytes(400_000)


@pytest.fixture
def net():
    net, is_over = SimpleNamespace(), threading.Event()

    def echo(sock):
        with sock, suppress(OSError):
            while data := sock.recv(65536):
                sock.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=echo, args=(listener.accept()[0],), daemon=True).start()

    def start(*taps, **settings):
        layout = Layout(ADDRESSES, PORTS, network.interfaces)
        router = stack.enter_context(closing(network.router.call(lambda: Router(layout, taps, **settings))))
        network.install(router.firewall)
        net.serving = stack.enter_context(ThreadPoolExecutor(1)).submit(router.serve, lambda: not is_over.is_set())
        stack.callback(is_over.set)

    def connect(callee="b", caller="a"):
        return stack.enter_context(network.connect(ADDRESSES[caller], (str(ADDRESSES[callee]), PORTS[0]), 60))

    with closing(RoutedNetwork()) as network, network.listen("clients", PORTS[0]) as listener, ExitStack() as stack:
        threading.Thread(target=accept, daemon=True).start()
        net.start, net.connect, net.network = start, connect, network
        yield net


def echoed(sock, data):
    with ThreadPoolExecutor(1) as background, sock.makefile("rb") as stream:
        background.submit(sock.sendall, data)
        return stream.read(len(data))


def test_a_tap_reads_what_it_would_on_the_relay(net):
    seen = []
    net.start(Tap(lambda chunk, _: seen.append(chunk) or Forward(), replies=Selector([({"a", "c"}, {"b"})])))
    picked = net.connect()
    for sock, data in (picked, b"one"), (net.connect("c"), b"two"), (picked, b"3"), (net.connect("b", "c"), b"four"):
        assert echoed(sock, data) == data
    assert [(c.flow.caller, c.flow.callee, c.direction, c.offset, c.data) for c in seen] == [
        ("a", "b", "reply", 0, b"one"),
        ("a", "b", "reply", 0, b"3"),
        ("c", "b", "reply", 0, b"four"),
    ]


def test_what_is_not_selected_never_waits_for_python(net):
    is_done = threading.Event()
    net.start(tap := Tap(lambda _, state: state.update(busy=True) or (is_done.wait() and Forward()), A_TO_B))
    try:
        net.connect().sendall(b"x")
        wait_until(lambda: tap.state)
        assert echoed(net.connect("c"), LONG) == LONG
    finally:
        is_done.set()


def test_over_a_lossy_link_each_byte_is_shown_once_and_no_original_gets_through(net):
    seen = []
    tap = Tap(lambda chunk, _: seen.append(chunk.data) or Modify(chunk.data.swapcase()), A_TO_B)
    net.start(tap, links={"b": Limits(loss=0.08)})
    assert echoed(net.connect(), LONG) == LONG.swapcase()
    assert b"".join(seen) == LONG


def test_packets_that_a_packet_tap_loses_are_sent_again_and_put_in_order(net):
    sizes, seen = [], []

    def lose_some(flow, direction, raw):
        sizes.append(len(raw))
        return None if len(sizes) in (9, 20, 21) else raw

    net.start(Tap(lambda c, _: seen.append(c.data) or Forward(), A_TO_B), packet_taps=[PacketTap(lose_some, A_TO_B)])
    assert echoed(net.connect(), LONG) == LONG == b"".join(seen)
    assert max(sizes) == 4000


def test_after_a_drop_that_direction_stays_silent_and_others_go_on(net):
    net.start(Tap(lambda chunk, _: Drop() if chunk.data == b"lost" else Forward(), replies=A_TO_B))
    victim = net.connect()
    assert echoed(victim, b"before") == b"before"
    victim.settimeout(0.7)  # Long enough for TCP to try again.
    for data in b"lost", b"after":
        with pytest.raises(TimeoutError):
            echoed(victim, data)
    assert echoed(net.connect(), b"fine") == b"fine"


def test_a_reset_reaches_the_caller(net):
    net.start(Tap(lambda *_: Reset(), replies=A_TO_B))
    with pytest.raises(ConnectionResetError):
        echoed(net.connect(), b"x")


def test_a_delay_holds_its_own_flow_and_no_other(net):
    def decide(chunk, state):
        state[chunk.data] = state.get(chunk.data, 0) + 1
        return Delay(float(chunk.data))

    net.start(tap := Tap(decide, requests=A_TO_B))
    net.connect().sendall(b"3600")
    wait_until(lambda: tap.state)
    started = time.monotonic()
    assert echoed(net.connect(), b"0.7") == b"0.7"
    assert time.monotonic() - started >= 0.7 and tap.state == {b"3600": 1, b"0.7": 1}


def test_a_change_of_length_is_refused(net):
    net.start(Tap(lambda chunk, _: Modify(chunk.data + b"!"), A_TO_B))
    net.connect().sendall(b"abc")
    with pytest.raises(CannotModify, match="3 bytes into 4"):
        net.serving.result(60)


def test_a_link_is_no_faster_than_its_limits(net):
    net.start(links={"b": Limits(bytes_per_second=1e6), "c": Limits(latency=0.15)})
    for callee, data, least in ("b", LONG, 0.4), ("c", b"x", 0.3):
        sock, started = net.connect(callee), time.monotonic()
        assert echoed(sock, data) == data and time.monotonic() - started >= least


def test_a_full_queue_is_counted_and_loses_no_byte(net):
    net.start(Tap(lambda *_: time.sleep(0.01) or Forward(), A_TO_B), queue_length=8)
    assert net.network.router.call(overflows) == 0
    assert echoed(net.connect(), LONG) == LONG
    assert net.network.router.call(overflows) > 0


def test_a_router_whose_changes_do_not_arrive_is_refused(monkeypatch):
    monkeypatch.setattr(Segment, "replace", lambda self, raw: None)
    with closing(RoutedNetwork()) as network, pytest.raises(NamespaceError, match="arrived as it had been sent"):
        check_router(network)
