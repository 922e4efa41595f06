"""The transport's own promises, between a real caller and a real listener: deadlines, errors, trust and pooling."""

import asyncio
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest

from fedwitness.ledger_gateway.identity import Signer, TrustRoots
from fedwitness.ledger_gateway.transport import connection_limiter, serving, tls
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback, open_socket
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.response import BadResponse, request_bytes
from fedwitness.ledger_gateway.transport.serving import Endpoint, HttpServer, Reply
from fedwitness.network import authority
from tests.support.running import wait_until


@pytest.fixture
def site(consortium, connections):
    """A listener that answers with `reply()`, and notes its callers and the connections that it took."""
    site = SimpleNamespace(holder=consortium.server, roots=consortium.roots, callers=[], accepted=[])
    site.reply = lambda: Reply(200, b"hello")

    async def handle(request, caller):
        site.callers.append(caller.node_id)
        return site.reply()

    async def route(sock):
        site.accepted.append(sock)
        return Endpoint(handle, (site.holder, site.roots))

    def connect(me=consortium.clients["client-0"]):
        return tls.connect(open_socket(address, 30), me, site.roots, site.holder.identity.public_key)

    def get(route=0, pool=connections, connect=connect, silence=30, total=30):
        with pool.request(route, connect, "/", headers={}, silence=silence, total=total) as response:
            return response.read()

    address = address_of(listener := listen_on_loopback())
    site.address, site.connect, site.get = address, connect, get
    with HttpServer(listener, route):
        yield site


def test_many_connections_take_no_thread_each(site):
    before = threading.active_count()
    assert [site.get(route) for route in range(50)] == [b"hello"] * 50
    assert len(site.accepted) == 50 and threading.active_count() <= before


def test_a_pool_that_is_too_small_still_saves_handshakes_when_routes_take_turns(site):
    with closing(Connections(40)) as pool:
        for route in list(range(50)) * 2:
            site.get(route, pool)
    assert len(site.accepted) <= 50 + 30


def test_calls_side_by_side_on_one_route_keep_their_connections(site, connections):
    for _ in range(2):
        with ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(connections.request(0, site.connect, "/", headers={}, silence=30, total=30)).read()
    assert len(site.accepted) == 3


def test_a_reader_that_stops_loses_its_connection(site, monkeypatch):
    async def without_end():
        while True:
            yield bytes(2**16)

    monkeypatch.setattr(serving, "IDLE_SECONDS", 0.2)
    site.reply = lambda: Reply(200, without_end(), 2**40)
    with site.connect() as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        wait_until(lambda: site.callers and site.accepted[0].fileno() < 0)


def test_a_request_that_trickles_in_is_cut_off(site, monkeypatch):
    monkeypatch.setattr(serving, "IDLE_SECONDS", 0.2)
    with site.connect() as sock, pytest.raises(OSError):
        sock.sendall(b"GET / HTTP/1.1\r\nHost: ")
        for _ in range(2000):
            sock.sendall(b"x")
            time.sleep(0.01)
    assert not site.callers


def test_a_body_that_fails_midway_cuts_the_connection(site):
    async def failing():
        yield b"half"
        await asyncio.sleep(0)
        raise ConnectionAbortedError

    site.reply = lambda: Reply(200, failing(), 8)
    with pytest.raises(ConnectionError):
        site.get()


@pytest.fixture
def raw_holder(consortium, site):
    """Gives a caller's way to a holder that does `act(secured, raw)` once it has the request."""

    def hold(act, far):
        context = tls.context(consortium.server, consortium.roots, is_server=True)
        with suppress(OSError), far.dup() as raw, context.wrap_socket(far, server_side=True) as secured:
            secured.recv(1000)
            act(secured, raw)

    def connect(act):
        near, far = socket.socketpair()
        pool.submit(hold, act, far)
        return tls.connect(near, consortium.gateway, consortium.roots, consortium.server.identity.public_key)

    with ThreadPoolExecutor(1) as pool:
        yield lambda act: lambda: connect(act)


@pytest.mark.parametrize("layer", ["record", "header"])
def test_a_reply_that_trickles_in_meets_the_deadline(site, raw_holder, layer):
    def trickle(secured, raw):
        sock = raw if layer == "record" else secured
        sock.sendall(b"\x17\x03\x03\x40\x00" if layer == "record" else b"HTTP/1.1 200 OK\r\nServer: ")
        for _ in range(3000):
            sock.sendall(b"x")
            time.sleep(0.01)

    with pytest.raises(TimeoutError):
        site.get(connect=raw_holder(trickle), total=0.2)


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nxx",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx" * 2,
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 20_000,
    ],
    ids=["no-http", "negative", "two-lengths", "two-replies", "upgrade", "endless"],
)
def test_what_is_not_one_response_is_refused(site, raw_holder, reply):
    with pytest.raises(BadResponse):
        site.get(connect=raw_holder(lambda secured, raw: secured.sendall(reply)))


def test_a_path_stays_a_path():
    assert request_bytes("/a b\r\nX: é", {}, None).startswith(b"GET /a%20b%0D%0AX:%20%C3%A9 HTTP/1.1\r\nHost")


def test_a_forged_record_is_an_error_and_not_the_end(site, raw_holder):
    with pytest.raises(ssl.SSLError, match="bad record mac"):
        site.get(connect=raw_holder(lambda secured, raw: raw.sendall(b"\x17\x03\x03\x00\x20" + bytes(32))))


@pytest.mark.parametrize("when", ["handshake", "request"])
def test_a_caller_learns_that_its_bytes_were_altered(site, consortium, when):
    def connect():
        if when == "handshake":
            (sock := open_socket(site.address, 30)).sendall(b"\x16\x03\x01\x00\x04\x02\x00\x00\x00")
            return tls.connect(sock, consortium.gateway, consortium.roots, site.holder.identity.public_key)
        socket.socket.sendall(sock := site.connect(), b"\x17\x03\x03\x00\x20" + bytes(32))
        return sock

    with pytest.raises(ssl.SSLError, match="alert"):
        site.get(connect=connect)


def test_a_holder_that_is_gone_before_the_handshake_is_a_failed_connection(consortium):
    with listen_on_loopback() as listener, open_socket(address_of(listener), 30) as sock:
        listener.accept()[0].close()
        with pytest.raises(ConnectionError):
            while sock.send(b"x"):
                time.sleep(0.001)
        with pytest.raises(ConnectionError):
            tls.connect(sock, consortium.server, consortium.roots, None)


def test_a_body_that_is_slow_to_make_is_not_cut_off(site, monkeypatch):
    async def slow():
        for _ in range(2):
            await asyncio.sleep(0.8)
            yield b"half"

    monkeypatch.setattr(serving, "IDLE_SECONDS", 0.3)
    site.reply = lambda: Reply(200, slow(), 8)
    assert site.get() == b"halfhalf"


def test_one_peer_cannot_hold_connections_without_end(site, monkeypatch):
    monkeypatch.setattr(connection_limiter, "MAX_FOR_ONE_PEER", 3)
    for route in range(4):
        site.get(route)
    wait_until(lambda: [sock.fileno() < 0 for sock in site.accepted] == [True, False, False, False])


def test_a_peer_that_hangs_up_in_the_handshake_has_not_altered_anything(site, consortium):
    near, far = socket.socketpair()
    far.shutdown(socket.SHUT_WR)
    with far, pytest.raises(ConnectionError, match="closed the connection"):
        site.get(connect=lambda: tls.connect(near, consortium.server, consortium.roots, None))


@pytest.fixture
def expired(consortium, tmp_path, monkeypatch):
    monkeypatch.setattr(authority, "LIFETIME", timedelta(hours=-1))
    return authority.Authority(consortium.server.path.with_name("ca.org1.pem")).enrol("old", tmp_path / "old.pem")


def test_a_holder_with_an_expired_certificate_is_refused_with_the_cause(site, expired):
    site.holder = expired
    with pytest.raises(tls.OutOfDate, match="'old' has expired"):
        site.get()


def test_a_caller_with_an_expired_certificate_reaches_no_handler(site, expired):
    with pytest.raises(ConnectionError, match="Check its clock"):
        site.get(connect=lambda: site.connect(expired))
    assert not site.callers


def test_an_expired_authority_vouches_for_nobody(site, consortium, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(authority, "LIFETIME", timedelta(hours=-1))
        old = authority.Authority.create("old", tmp_path / "ca.pem")
    site.roots = TrustRoots([*consortium.roots.certificates, old.certificate])
    site.holder = old.enrol("new", tmp_path / "new.pem")
    with pytest.raises(tls.OutOfDate, match=r"'ca\.old' has expired"):
        site.get()


def test_a_key_that_is_not_its_certificates_is_named(site, consortium, tmp_path):
    key, certificate = authority.pem_halves(consortium.server)[0], authority.pem_halves(consortium.gateway)[1]
    (file := tmp_path / "mixed.pem").write_bytes(key + certificate)
    with pytest.raises(ConnectionError, match=r"mixed\.pem is not the one"):
        site.connect(Signer(file))
