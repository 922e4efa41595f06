"""The TLS socket's own promises: its timeouts, its errors and whom it trusts."""

import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta

import pytest

from fedwitness.ledger_gateway.identity import Signer
from fedwitness.ledger_gateway.transport import tls
from fedwitness.ledger_gateway.transport.secure_socket import TlsError
from fedwitness.network import authority


@pytest.fixture
def handshake(consortium):
    """Gives the caller's end and the holder's."""

    def shake(holder=consortium.server):
        near, far = map(stack.enter_context, socket.socketpair())
        near.settimeout(30)
        far.settimeout(30)
        accepting = pool.submit(tls.accept, far, holder, consortium.roots)
        caller = tls.connect(near, consortium.clients["client-0"], consortium.roots, holder.identity.public_key)
        return stack.enter_context(caller), stack.enter_context(accepting.result()[0])

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        yield shake


def test_more_than_the_buffers_hold_arrives_whole_and_then_the_end(handshake):
    (caller, holder), sent = handshake(), bytes(range(251)) * 20_000
    threading.Thread(target=lambda: (holder.sendall(sent), holder.close())).start()
    with caller.makefile("rb") as file:
        assert file.read() == sent


def test_a_reader_that_stops_times_the_writer_out(handshake):
    caller, _ = handshake()
    caller.settimeout(0.05)
    with pytest.raises(TimeoutError):
        caller.sendall(bytes(2**23))


def test_a_record_that_trickles_in_meets_the_timeout(handshake):
    (caller, holder), stop = handshake(), threading.Event()

    def trickle():
        with suppress(OSError):
            socket.socket.sendall(holder, b"\x17\x03\x03\x40\x00")
            while not stop.wait(0.01):
                socket.socket.sendall(holder, b"x")

    threading.Thread(target=trickle).start()
    caller.settimeout(0.2)
    with pytest.raises(TimeoutError):
        caller.recv(1)
    stop.set()


def test_a_forged_record_is_an_error_and_not_the_end(handshake):
    caller, holder = handshake()
    socket.socket.sendall(holder, b"\x17\x03\x03\x00\x20" + bytes(32))
    with pytest.raises(TlsError, match="bad record mac"):
        caller.recv(1)


def test_a_closed_socket_leaves_its_number_alone(handshake):
    caller, _ = handshake()
    caller.close()
    with pytest.raises(ConnectionAbortedError):
        caller.sendall(b"secret")


def test_a_closed_socket_frees_its_session_at_once(handshake):
    caller, _ = handshake()
    session = weakref.ref(caller._session)
    caller.close()
    assert session() is None


def test_an_expired_certificate_is_refused_with_the_cause(handshake, consortium, tmp_path, monkeypatch):
    monkeypatch.setattr(authority, "LIFETIME", timedelta(hours=-1))
    expired = authority.Authority(consortium.server.path.with_name("ca.org1.pem")).enrol("old", tmp_path / "old.pem")
    with pytest.raises(tls.WrongPeer, match="has expired"):
        handshake(expired)


def test_a_key_that_is_not_its_certificates_is_named(consortium, tmp_path):
    key, certificate = authority.pem_halves(consortium.server)[0], authority.pem_halves(consortium.gateway)[1]
    (file := tmp_path / "mixed.pem").write_bytes(key + certificate)
    near, far = socket.socketpair()
    with far, pytest.raises(ConnectionError, match=r"mixed\.pem is not the one"):
        tls.connect(near, Signer(file), consortium.roots, None)
