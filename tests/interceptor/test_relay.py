"""The relay between real sockets. Behind it, `b` and `c` echo what they get."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from fedwitness.interceptor import preamble
from fedwitness.interceptor.actions import Delay, Drop, Forward, Modify, Reset
from fedwitness.interceptor.taps import Selector, Tap
from tests.support.relay import running_relay
from tests.support.running import wait_until

A_TO_B = Selector([({"a"}, {"b"})])


@pytest.fixture
def upstream():
    def echo(sock):
        with sock, suppress(OSError):
            sock.setblocking(False)
            asyncio.run(upstream.admit(sock))
            sock.setblocking(True)
            while data := sock.recv(65536):
                sock.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=echo, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        upstream = preamble.Upstream(listener.getsockname())
        threading.Thread(target=accept, daemon=True).start()
        yield upstream


@contextmanager
def tapped(upstream, *taps):
    with running_relay(dict.fromkeys("abc", upstream), taps) as (dial, errors):
        yield lambda callee="b", caller="a": dial(caller, callee, dial.address, 30)
        assert not errors


def echoed(sock, data, size=None):
    sock.sendall(data)
    return sock.makefile("rb").read(size or len(data))


def test_a_tap_reads_only_what_its_selectors_pick(upstream):
    seen = []
    tap = Tap(lambda chunk, state: seen.append(chunk) or Forward(), replies=A_TO_B)
    with tapped(upstream, tap) as connect, connect("b") as picked, connect("c") as other:
        assert (echoed(picked, b"one"), echoed(other, b"two")) == (b"one", b"two")
        assert echoed(picked, b"three") == b"three"
    assert [(c.flow.caller, c.flow.callee, c.direction, c.offset, c.data) for c in seen] == [
        ("a", "b", "reply", 0, b"one"),
        ("a", "b", "reply", 0, b"three"),
    ]


def test_both_directions_share_state_and_can_modify(upstream):
    def decide(chunk, state):
        if chunk.direction == "request":
            state["asked"] = chunk.data
            return Modify(chunk.data.upper())
        return Modify(chunk.data + b" for " + state["asked"])

    with tapped(upstream, Tap(decide, A_TO_B, A_TO_B)) as connect, connect() as sock:
        assert echoed(sock, b"tea", 11) == b"TEA for tea"


def test_taps_act_in_order(upstream):
    taps = [Tap(lambda chunk, state, end=end: Modify(chunk.data + end), A_TO_B) for end in (b"1", b"2")]
    with tapped(upstream, *taps) as connect, connect() as sock:
        assert echoed(sock, b"0", 3) == b"012"


def test_after_a_drop_that_direction_stays_silent_and_others_go_on(upstream):
    tap = Tap(lambda chunk, state: Drop() if chunk.data == b"lost" else Forward(), replies=A_TO_B)
    with tapped(upstream, tap) as connect, connect() as victim, connect() as other:
        victim.settimeout(0.3)
        for data in b"lost", b"after":
            with pytest.raises(TimeoutError):
                echoed(victim, data)
        assert echoed(other, b"fine") == b"fine"


def test_a_reset_reaches_the_caller(upstream):
    with tapped(upstream, Tap(lambda *_: Reset(), replies=A_TO_B)) as connect, connect() as sock:
        sock.sendall(b"x")
        with pytest.raises(ConnectionResetError):
            sock.recv(1)


def test_a_delay_holds_its_own_flow_and_no_other(upstream):
    def decide(chunk, state):
        state[chunk.data] = True
        return Delay(float(chunk.data))

    tap = Tap(decide, requests=A_TO_B)
    with tapped(upstream, tap) as connect, connect() as held, connect() as other:
        held.sendall(b"3600")
        wait_until(lambda: tap.state)
        started = time.monotonic()
        assert echoed(other, b"0.2") == b"0.2"
        assert time.monotonic() - started >= 0.2


def test_a_tap_that_raises_stops_the_relay(upstream):
    def decide(chunk, state):
        raise FileNotFoundError("a bug in the attack")

    with running_relay(dict.fromkeys("ab", upstream), [Tap(decide, A_TO_B)]) as (dial, errors):
        with dial("a", "b", dial.address, 30) as sock:
            sock.sendall(b"x")
            wait_until(lambda: errors)
        assert isinstance(errors[0], FileNotFoundError)


def is_turned_away(sock, data):
    with sock, suppress(ConnectionResetError):
        return echoed(sock, data, 1) == b""
    return True


@pytest.mark.parametrize("first", [preamble.encode("a", "b"), preamble.encode("a", "b", "0" * 32), b"\xff" * 200])
def test_a_node_cannot_go_round_the_relay(upstream, first):
    assert is_turned_away(socket.create_connection(upstream.address, 30), first + b"x")
    assert not is_turned_away(
        socket.create_connection(upstream.address, 30), preamble.encode("a", "b", upstream.secret) + b"x"
    )


def test_the_relay_connects_only_the_runs_own_nodes(upstream):
    with tapped(upstream) as connect:
        assert is_turned_away(connect("stranger"), b"x")
        assert is_turned_away(connect("b", caller="stranger"), b"x")
        assert not is_turned_away(connect(), b"x")


def test_a_published_address_outside_the_relay_is_never_dialled(upstream):
    with pytest.raises(ConnectionRefusedError, match="not behind the relay"):
        preamble.Dialer(("127.0.0.1", 1))("a", "b", "{}:{}".format(*upstream.address), 1)


def test_only_a_tapped_flow_has_to_pass_the_relay():
    def admitted(caller, claims_untapped):
        dial = preamble.Dialer(("127.0.0.1", 1), {"b": door}, lambda *ends: is_tapped(*ends) and not claims_untapped)
        with dial(caller, "b", dial.address, 5), listener.accept()[0] as sock:
            sock.setblocking(False)
            return asyncio.run(door.admit(sock, is_tapped))

    def is_tapped(caller, callee):
        return caller == "a"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        door = preamble.Upstream(listener.getsockname())
        assert admitted("c", claims_untapped=False) == ("c", "b")
        with pytest.raises(preamble.BadPreamble, match="did not come through the relay"):
            admitted("a", claims_untapped=True)
