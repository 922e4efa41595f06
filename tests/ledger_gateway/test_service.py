"""The gateway over real sockets and real TLS."""

import http.client
import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway import jsonrpc
from fedwitness.ledger_gateway.client import GatewayClient, GatewayError, TransientError
from fedwitness.ledger_gateway.identity import TrustRoots
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback
from tests.support.history import member
from tests.support.running import wait_until

INFO = {"jsonrpc": "2.0", "method": "ledgerInfo"}


def https(gateway, signer):
    """An ordinary HTTPS client, with none of the package's transport in it."""
    context = ssl.create_default_context(cadata=b"".join(gateway.roots.der))
    context.check_hostname = False
    if signer:
        context.load_cert_chain(signer.path)
    return closing(http.client.HTTPSConnection(gateway.address, context=context, timeout=30))


@pytest.fixture
def post(gateway, consortium):
    with https(gateway, consortium.server) as connection:

        def send(message):
            connection.request("POST", "/", message if isinstance(message, bytes) else json.dumps(message))
            response = connection.getresponse()
            body = response.read()
            assert response.status == (200 if body else 204)
            return json.loads(body) if body else None

        yield send


def brief(reply):
    assert reply["jsonrpc"] == "2.0" and ("result" in reply) != ("error" in reply)
    return reply["id"], reply["error"]["code"] if "error" in reply else "result"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (INFO | {"id": 1}, (1, "result")),
        (INFO | {"id": "a", "params": []}, ("a", "result")),
        (INFO | {"id": 0}, (0, "result")),
        (INFO | {"id": None}, (None, "result")),
        (b'{"jsonrpc": "2.0", "method": "foobar, "params": "bar", "baz]', (None, -32700)),
        (b"", (None, -32700)),
        (b"\xff\xfe", (None, -32700)),
        (b'{"jsonrpc": "2.0", "method": "ledgerInfo", "id": NaN}', (None, -32700)),
        (b"[" * 100_000, (None, -32700)),
        ({"jsonrpc": "2.0", "method": 1, "params": "bar"}, (None, -32600)),
        ({"method": "ledgerInfo", "id": 1}, (1, -32600)),
        (INFO | {"id": [1]}, (None, -32600)),
        (INFO | {"id": 1, "params": None}, (1, -32600)),
        ([], (None, -32600)),
        ([INFO] * 101, (None, -32600)),
        ({"jsonrpc": "2.0", "method": "foobar", "id": "1"}, ("1", -32601)),
        ({"jsonrpc": "2.0", "method": "taskGet", "id": 1}, (1, -32602)),
        ({"jsonrpc": "2.0", "method": "taskGet", "params": ["t"], "id": 1}, (1, -32602)),
        (
            {"jsonrpc": "2.0", "method": "taskGet", "params": {"task_id": "t", "wait": 61}, "id": 1},
            (1, -32602),
        ),
        ({"jsonrpc": "2.0", "method": "taskGet", "params": {"task_id": "t"}, "id": 1}, (1, -32001)),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_requests_and_errors_follow_the_specification(post, message, expected):
    assert brief(post(message)) == expected


def test_batches_answer_all_but_notifications(post):
    batch = [INFO | {"id": 1}, INFO, {"foo": "boo"}, 1, INFO | {"method": "nothing", "id": 5}]
    assert list(map(brief, post(batch))) == [(1, "result"), (None, -32600), (None, -32600), (5, -32601)]
    assert post([INFO, INFO | {"method": "nothing"}]) is None


def test_a_notification_is_carried_out_and_not_answered(post, history, ledger):
    envelope = history.seal("server", "taskCreate", history.task_fields())
    assert post({"jsonrpc": "2.0", "method": "taskCreate", "params": {"envelope": envelope}}) is None
    assert ledger.last_block == 1


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("POST", "/", [b'{"jsonrpc": "2.0", ', b'"method": "ledgerInfo", "id": 1}'], {}, 200),
        ("POST", "/", b"", {"Content-Length": "-1"}, 400),
        ("POST", "/other", b"{}", {}, 404),
        ("GET", "/", None, {}, 405),
    ],
    ids=["chunks", "negative-length", "path", "method"],
)
def test_what_other_http_clients_send(gateway, consortium, method, path, body, headers, status):
    with https(gateway, consortium.server) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        assert (response.status, gateway.ledger_id.encode() in response.read()) == (status, status == 200)


def test_a_garbled_chunk_is_refused(gateway, consortium):
    with https(gateway, consortium.server) as connection:
        connection.send(b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n")
        assert connection.sock.recv(100).split()[1] == b"400"


def test_a_caller_that_asks_is_told_to_send_its_body(gateway, consortium):
    with https(gateway, consortium.server) as connection:
        connection.send(b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert connection.sock.recv(100).split()[1] == b"100"


def test_a_long_batch_lets_other_callers_take_turns(post, history, line, ledger, monkeypatch):
    history.start()
    other, evaluate, answered = line("client-1"), ledger.evaluate, []
    other.call("ledgerInfo")

    def slowly(method, params, caller):
        answered.append(caller.node_id)
        time.sleep(0.01)
        return evaluate(method, params, caller)

    monkeypatch.setattr(ledger, "evaluate", slowly)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(post, [{"jsonrpc": "2.0", "method": "taskGet", "params": {"task_id": "task"}}] * 100)
        wait_until(lambda: answered)
        other.call("taskGet", task_id="task")
    assert answered[-1] == "server"


def test_no_session_can_be_resumed(gateway, consortium):
    with https(gateway, consortium.server) as connection:
        connection.request("POST", "/", json.dumps(INFO | {"id": 1}))
        assert connection.getresponse().read()
        assert connection.sock.version() == "TLSv1.3" and not connection.sock.session.has_ticket


def test_an_oversized_request_is_refused_unread(gateway, consortium):
    with https(gateway, consortium.server) as connection:
        connection.request("POST", "/", headers={"Content-Length": str(jsonrpc.MAX_MESSAGE_BYTES + 1)})
        assert connection.getresponse().status == 413


def test_a_hundred_long_polls_all_wake_with_the_record(history, line):
    history.start()
    search = {"task_id": "task", "round_id": 1, "node_id": "client-0"}
    assert line("server").call("metadataGet", **search, wait=0.05)["records"] == []
    with ThreadPoolExecutor(100) as pool:
        polls = [pool.submit(line("server").call, "metadataGet", **search, wait=60) for _ in range(100)]
        assert line("client-1").call("ledgerInfo")["last_block"] and not any(poll.done() for poll in polls)
        history.publish_local("client-0")
        assert [len(poll.result()["records"]) for poll in polls] == [1] * 100


def test_a_poll_can_wait_for_several_records(history, line, ledger):
    history.start()
    search = {"task_id": "task", "role": "local", "after_block": ledger.last_block, "at_least": 2}
    history.publish_local("client-2")
    assert len(line("server").call("metadataGet", **search, wait=0.05)["records"]) == 1
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(line("server").call, "metadataGet", **search, wait=60)
        assert line("client-1").call("ledgerInfo")["last_block"] and not poll.done()
        history.decline("client-0")
        assert len(poll.result()["records"]) == 2


def test_following_gives_each_answer_once(history, line, ledger):
    history.start()
    search = {"task_id": "task", "role": "local", "wait": 30}
    start = ledger.last_block
    history.publish_local("client-2")
    first = line("server").call("metadataGet", **search, after_block=start)
    history.decline("client-0")
    second = line("server").call("metadataGet", **search, after_block=first["through_block"])
    assert [[e["fields"]["node_id"] for e in r["records"]] for r in (first, second)] == [
        ["client-2"],
        ["client-0"],
    ]


def test_a_non_member_cannot_follow(history, line):
    history.start()
    with pytest.raises(Refusal, match="has not admitted"):
        line("client-3").call("metadataGet", task_id="task", after_block=0)


def test_a_node_submits_only_its_own_records_under_their_own_method(history, line):
    envelope = history.start().seal("client-0", "metadataPublish", history.local_fields("client-0"))
    with pytest.raises(Refusal, match="signed itself"):
        line("client-1").call("metadataPublish", envelope=envelope)
    with pytest.raises(Refusal, match="not signed for"):
        line("client-0").call("roundDecline", envelope=envelope)


def test_a_full_ledger_says_so_and_takes_the_record_later(history, line, ledger, caplog):
    fields, database = (
        history.task_fields(members=[member(s) for s in list(history.signers.values())[1:]]),
        ledger._blocks._db,
    )
    database.execute("PRAGMA max_page_count = 1")
    with pytest.raises(TransientError, match="disk is full"):
        line("server").submit("taskCreate", fields)
    assert not caplog.records
    database.execute("PRAGMA max_page_count = 1000")
    assert line("server").submit("taskCreate", fields).block == 1


def test_silent_connections_hold_nobody_up(gateway, line):
    host, port = gateway.address.split(":")
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection((host, int(port)))) for _ in range(50)]
        assert line("server").call("ledgerInfo")["ledger_id"] == gateway.ledger_id
        for sock in silent:  # Still open, so the answer did not wait for them to time out.
            sock.setblocking(False)
            with pytest.raises(BlockingIOError):
                sock.recv(1)


@pytest.fixture
def foreign_root(foreigner, monkeypatch, tmp_path):
    """The foreigner's authority, installed as the machine's public one."""
    certificate = x509.load_pem_x509_certificate(foreigner.path.with_name("ca.org2.pem").read_bytes())
    (tmp_path / "public.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "public.pem"))
    assert certificate.public_bytes(Encoding.DER) in ssl.create_default_context().get_ca_certs(True)
    return certificate


@pytest.mark.parametrize("has_certificate", [True, False])
def test_the_gateway_refuses_a_public_authoritys_certificate_or_none(
    foreign_root, foreigner, ledger, consortium, gateway, has_certificate
):
    listener, fresh_roots = listen_on_loopback(), TrustRoots(consortium.roots.certificates)
    target = replace(gateway, address=address_of(listener))
    with (
        gateway_server(listener, ledger, consortium.gateway, fresh_roots),
        https(target, foreigner if has_certificate else None) as connection,
        pytest.raises((ssl.SSLError, ConnectionError)),
    ):
        connection.request("POST", "/", json.dumps(INFO | {"id": 1}))
        connection.getresponse()


def test_a_node_refuses_a_gateway_from_a_public_authority(
    foreign_root, foreigner, ledger, consortium, gateway, connections
):
    listener, fresh_roots = listen_on_loopback(), TrustRoots(consortium.roots.certificates)
    target = replace(gateway, address=address_of(listener), public_key=foreigner.identity.public_key, roots=fresh_roots)
    with (
        gateway_server(listener, ledger, foreigner, consortium.roots),
        pytest.raises(GatewayError, match="verify"),
    ):
        GatewayClient(target, consortium.server, connections).call("ledgerInfo")


def test_a_node_refuses_a_gateway_with_another_key(gateway, consortium, connections):
    expecting_another = replace(gateway, public_key=consortium.server.identity.public_key)
    with pytest.raises(GatewayError, match="not the pinned one"):
        GatewayClient(expecting_another, consortium.server, connections).call("ledgerInfo")
