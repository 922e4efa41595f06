"""Models over the relay, with and without TLS."""

import time
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fedwitness.attacks.base import MODEL_OFFSET
from fedwitness.fl_nodes.exchange import routes
from fedwitness.fl_nodes.exchange.receiving import verified
from fedwitness.fl_nodes.exchange.routes import Exchange, Holder, Remote
from fedwitness.fl_nodes.exchange.store import file_digest
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.interceptor.actions import Delay, Drop, Forward, Modify, Reset
from fedwitness.interceptor.preamble import Upstream
from fedwitness.interceptor.taps import Selector, Tap
from fedwitness.ledger_gateway.transport.addresses import listen_on_loopback
from tests.support.relay import running_relay


@pytest.fixture(params=[True, False], ids=["tls", "plain"])
def link(request, consortium, connections, tmp_path):
    """client-0 holds one file, for the server alone. `decide` taps the replies."""
    link = SimpleNamespace(tls=request.param, file=tmp_path / "held", copy=tmp_path / "copy", decide=None)
    link.file.write_bytes(bytes(range(256)) * 1000)
    holder, listener = consortium.clients["client-0"], listen_on_loopback()
    door = Upstream(listener.getsockname())
    tap = Tap(
        lambda chunk, _: link.decide(chunk) if link.decide else Forward(),
        replies=Selector([({"server"}, {"client-0"})]),
    )

    def file_for(sha256, caller):
        return link.file if caller.public_key == consortium.server.identity.public_key else None

    def fetch(me=consortium.server, key=holder.identity.public_key, settings=None, **claims):
        honest = {"node_id": "client-0", "sha256": file_digest(link.file), "size": link.file.stat().st_size}
        record = SimpleNamespace(**honest | claims)
        remote = Remote(record.node_id, key, link.dial.address)
        with link.copy.open("wb") as copy:
            pieces = replace(exchange, **settings or {}).download_file(me, remote, record)
            copy.writelines(verified(pieces, record.sha256))

    with ExitStack() as stack:
        doors = dict.fromkeys(["server", "client-0", "client-1"], door)
        link.dial, _ = stack.enter_context(running_relay(doors, [tap]))
        exchange = Exchange(consortium.roots, link.tls, link.dial, connections, fetch_timeout=30)
        stack.enter_context(exchange.server(listener, door.admit, {"client-0": Holder(holder, file_for)}))
        link.fetch = fetch
        yield link


def reason(fetch, *arguments, **keywords):
    with pytest.raises(UnusableModel) as caught:
        fetch(*arguments, **keywords)
    return caught.value.reason


def test_no_handshake_reaches_the_offset_that_attacks_go_by(link):
    seen = []
    link.decide = lambda chunk: seen.append(chunk) or Forward()
    link.file.write_bytes(b"tiny")
    link.fetch()
    assert [chunk.offset for chunk in seen].count(0) == 1 + link.tls
    assert max(chunk.offset + len(chunk.data) for chunk in seen) < MODEL_OFFSET * 0.75


def test_the_interceptor_sees_content_only_without_tls_and_connections_are_kept(link):
    seen = []
    link.decide = lambda chunk: seen.append(chunk) or Forward()
    link.fetch()
    link.fetch()
    assert link.copy.read_bytes() == link.file.read_bytes()
    assert (bytes(range(256)) in b"".join(chunk.data for chunk in seen)) is not link.tls
    assert len({chunk.flow for chunk in seen}) == 1


def test_a_node_without_the_right_gets_nothing(link, consortium):
    assert reason(link.fetch, consortium.clients["client-1"]) == "unreachable"
    assert link.copy.read_bytes() == b""


def test_a_certificate_from_another_authority_gets_nothing(link, foreigner):
    assert reason(link.fetch, foreigner) in ("unreachable", "damaged")
    assert link.copy.read_bytes() == b""


def test_a_node_cannot_give_the_relay_another_name(link):
    def under_an_alias(caller, *rest):
        return link.dial("client-1", *rest)

    assert reason(link.fetch, settings={"dial": under_an_alias}) == "unreachable"


@pytest.mark.parametrize("link", [True], indirect=True)
def test_the_holder_must_have_the_pinned_key(link, consortium):
    assert reason(link.fetch, key=consortium.clients["client-1"].identity.public_key) == "unreachable"


def test_each_failure_has_its_true_reason(link):
    def flip(chunk):
        at = 5000 - chunk.offset
        return Modify(chunk.data[:at] + bytes([chunk.data[at] ^ 1]) + chunk.data[at + 1 :])

    assert reason(link.fetch, sha256="0" * 64) == "wrong-digest"
    assert reason(link.fetch, size=1000) == "wrong-digest"
    assert link.copy.read_bytes() == b""
    link.decide = lambda chunk: flip(chunk) if chunk.covers(5000) else Forward()
    assert reason(link.fetch) == ("damaged" if link.tls else "wrong-digest")
    link.decide = lambda chunk: Reset() if chunk.covers(5000) else Forward()
    assert reason(link.fetch) == "unreachable"
    link.decide = lambda chunk: Drop()
    assert reason(link.fetch, settings={"fetch_timeout": 0.2}) == "fetch-timeout"


def test_a_trickle_that_never_stalls_still_ends(link, monkeypatch):
    link.file.write_bytes(bytes(20_000_000))
    monkeypatch.setattr(routes, "MIN_BYTES_PER_SECOND", 10**9)
    link.decide = lambda chunk: Delay(0.1)
    assert reason(link.fetch, settings={"fetch_timeout": 1}) == "fetch-timeout"


@pytest.mark.parametrize("link", [True], indirect=True)
def test_a_600_mb_model_streams_from_disk_to_disk(link):
    with link.file.open("wb") as file:
        file.truncate(600_000_000)
    tracemalloc.start()
    try:
        link.fetch()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert link.copy.stat().st_size == 600_000_000 and peak < 20_000_000
    link.copy.unlink()


def test_an_idle_connection_ends_without_a_word(link, monkeypatch):
    monkeypatch.setattr("fedwitness.ledger_gateway.transport.serving.IDLE_SECONDS", 0.3)
    seen = []
    link.decide = lambda chunk: seen.append(chunk) or Forward()
    link.fetch()
    during = len(seen)
    time.sleep(1)
    assert len(seen) == during
