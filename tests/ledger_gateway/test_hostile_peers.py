"""A real gateway and relay, under a cap on memory and on open files, with peers that are oversized, slow or silent."""

import http.client
import json
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest

from fedwitness.interceptor import preamble
from fedwitness.ledger_gateway import jsonrpc
from fedwitness.ledger_gateway.client import Gateway, GatewayClient
from fedwitness.ledger_gateway.embedded.ledger import create_ledger
from fedwitness.ledger_gateway.transport import tls
from fedwitness.ledger_gateway.transport.addresses import open_socket
from fedwitness.ledger_gateway.transport.calling import Connections
from fedwitness.ledger_gateway.transport.open_files import raise_file_limit

INFO = b'{"jsonrpc": "2.0", "id": 1, "method": "ledgerInfo"}'
OPEN_FILES, MEMORY = 256, 2**29
CAPPED = f"""
import asyncio, resource, sys, threading
from pathlib import Path
from fedwitness.interceptor.preamble import Upstream
from fedwitness.interceptor.relay import Relay
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger
from fedwitness.ledger_gateway.service import gateway_server
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback
from fedwitness.network.consortium import open_consortium

threading.stack_size(2**19)
resource.setrlimit(resource.RLIMIT_NOFILE, ({OPEN_FILES}, {OPEN_FILES}))
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY}, {MEMORY}))
folder, consortium, listener = Path(sys.argv[1]), open_consortium(Path(sys.argv[2]), []), listen_on_loopback()
print(address_of(listener), flush=True)
if len(sys.argv) > 3:
    upstream = Upstream(("127.0.0.1", int(sys.argv[3].split(":")[1])), "")
    asyncio.run(Relay(listener, dict.fromkeys(["server", "gateway"], upstream), []).serve())
ledger = EmbeddedLedger(folder / "ledger", folder / "addresses", consortium.gateway)
with gateway_server(listener, ledger, consortium.gateway, consortium.roots):
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def capped(tmp_path_factory, consortium):
    raise_file_limit()
    folder, keys = tmp_path_factory.mktemp("capped"), consortium.server.path.parents[1]
    ledger_id = create_ledger(folder / "ledger", consortium.gateway, consortium.roots)
    with ExitStack() as stack:

        def start(*more):
            command = [sys.executable, "-c", CAPPED, folder, keys, *more]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process.stdout.readline().decode().strip()

        gateway = Gateway(start(), consortium.gateway.identity.public_key, ledger_id, consortium.roots)
        relay = start(gateway.address)

        def through_relay(address, timeout):
            (sock := open_socket(relay, timeout)).sendall(preamble.encode("server", "gateway"))
            return sock

        def answers(dial=open_socket):
            """At the first try, on a new connection, and sooner than a silent one would time out."""
            with closing(Connections()) as connections:
                line = GatewayClient(gateway, consortium.server, connections, dial, timeout=preamble.SECONDS - 5)
                return line._post(INFO, line.timeout)["result"]["ledger_id"] == ledger_id

        def member():
            sock = open_socket(gateway.address, 20)
            return tls.connect(sock, consortium.clients["client-0"], consortium.roots, gateway.public_key)

        yield SimpleNamespace(gateway=gateway, relay=relay, through_relay=through_relay, answers=answers, member=member)


def post(sock, body, length=None):
    sock.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (length or len(body), body))


def reply_on(sock):
    (response := http.client.HTTPResponse(sock)).begin()
    return response


def test_more_stalled_handshakes_than_it_has_files(capped):
    with ExitStack() as stack:
        for n in range(OPEN_FILES):
            stack.enter_context(open_socket(capped.gateway.address, 5)).sendall(b"\x16\x03\x01\x02\x00\x01"[: n % 7])
        assert capped.answers()


def test_a_member_that_hoards_connections_loses_its_own(capped, consortium, connections):
    honest = GatewayClient(capped.gateway, consortium.server, connections)
    honest.call("ledgerInfo")
    with ExitStack() as stack:
        hoard = [stack.enter_context(capped.member()) for _ in range(OPEN_FILES + 50)]
        assert capped.answers() and hoard[0].recv(1) == b""
        assert honest.call("ledgerInfo")


def test_connections_that_are_never_closed_in_turn_still_count(capped):
    with ExitStack() as stack:
        for _ in range(OPEN_FILES + 50):
            (sock := stack.enter_context(capped.member())).sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert reply_on(sock).status == 405
        assert capped.answers()


def test_connections_that_have_ended_cost_nobody_theirs(capped):
    with capped.member() as first:
        for _ in range(OPEN_FILES):
            with capped.member() as sock:
                post(sock, INFO)
                reply_on(sock).read()
        post(first, INFO)
        assert reply_on(first).status == 200


def test_many_large_bodies_that_never_end(capped):
    with ExitStack() as stack:
        refused = 0
        for _ in range(30):
            try:
                sock = stack.enter_context(capped.member())
                post(sock, bytes(jsonrpc.MAX_MESSAGE_BYTES - 1), jsonrpc.MAX_MESSAGE_BYTES)
                sock.settimeout(1)
                refused += reply_on(sock).status == 413
            except TimeoutError:
                pass
            except OSError:
                refused += 1
        assert refused >= 28 and capped.answers()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"[" + b"[]," * 10**7 + b"[]]", "commas and brackets"),
        (b"[" * 10**6, "recursion limit"),
        (b"9" * 10**7, "out of range"),
        (b'"' + b"\\ud800" * 10**6 + b'"', "Parse error"),
    ],
    ids=["many", "deep", "long-number", "surrogates"],
)
def test_json_that_is_costly_to_read(capped, consortium, body, said):
    sock = open_socket(capped.gateway.address, 20)
    with tls.connect(
        sock, consortium.clients[f"client-{len(body) % 90 + 1}"], consortium.roots, capped.gateway.public_key
    ) as sock:
        post(sock, body)
        assert said in json.loads(reply_on(sock).read())["error"]["message"]
    assert capped.answers()


def test_headers_without_end(capped):
    with capped.member() as sock:
        with suppress(OSError):
            sock.sendall(b"POST / HTTP/1.1\r\n" + b"a: b\r\n" * 6000)
        assert reply_on(sock).status == 400
    assert capped.answers()


def test_a_chunk_size_without_end(capped, consortium):
    plain = open_socket(capped.gateway.address, 20)
    with tls.connect(plain, consortium.clients["client-99"], consortium.roots, capped.gateway.public_key) as sock:
        sock.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n")
        sock.settimeout(1)
        with pytest.raises(OSError):  # It stops reading.
            for _ in range(3):
                sock.sendall(b"1" * jsonrpc.MAX_MESSAGE_BYTES)
    assert capped.answers()


def test_the_relay_with_more_silent_callers_than_it_has_files(capped):
    with ExitStack() as stack:
        for n in range(OPEN_FILES + 50):
            stack.enter_context(open_socket(capped.relay, 5)).sendall(b"FW1 "[: n % 4])
        assert capped.answers(capped.through_relay)


def test_the_relay_hangs_up_on_what_is_no_preamble(capped):
    for first_bytes in bytes(preamble.SIZE), preamble.encode("server", "elsewhere"):
        with open_socket(capped.relay, 10) as sock:
            sock.sendall(first_bytes)
            assert sock.recv(1, socket.MSG_WAITALL) == b""
    assert capped.answers(capped.through_relay)
