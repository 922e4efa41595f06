"""How the contract uses its state, which decides whether it can run on Fabric without conflicts."""

import hashlib
from collections import Counter
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.chaincode import contract, queries
from fedwitness.chaincode.envelope import open_envelope
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import lowest_tickets
from fedwitness.ledger_gateway.ledger import Receipt
from fedwitness.ledger_gateway.world_state import Draft, KeyValues
from tests.support.history import History, member


class WatchedLedger:
    ledger_id = "watched"

    def __init__(self):
        self.state = KeyValues()
        self.uses = []

    def submit(self, envelope, private=None):
        draft, reads = Draft(self.state), set()
        draft.get = lambda key: reads.add(key) or self.state.get(key)
        draft.scan = lambda *_: pytest.fail("a transaction read a range")
        draft.prefetch = (prefetched := set()).update
        transaction = open_envelope(envelope, self.ledger_id)
        contract.submit(draft, transaction, private)
        assert prefetched <= reads
        self.state.update(draft.writes)
        self.uses.append((reads, set(draft.writes)))
        return Receipt(transaction.tx_id, len(self.uses))


def test_keys_are_written_once_and_clients_never_touch_each_others(consortium, tmp_path):
    ledger = WatchedLedger()
    history = History(ledger, consortium, tmp_path).start()
    history.change_members("nodeAdmit", member=member(consortium.clients["client-3"]))
    history.change_members("nodeRemove", member_id="client-1")
    history.join("client-3")
    history.all_publish()
    (reads_a, writes_a), (reads_b, writes_b) = ledger.uses[-2:]
    assert not writes_a & (reads_b | writes_b) and not writes_b & reads_a
    history.publish_global(excluded={"client-2": "absent"})
    assert "task/record/00000001/client-2" not in ledger.uses[-1][0]
    history.play_to_the_end()
    assert set(Counter(key for _, writes in ledger.uses for key in writes).values()) == {1}


def test_a_long_search_comes_in_pages(history, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_SIZE", 2)
    history.start().play_to_the_end()
    found, bookmark = [], None
    while True:
        page = history.ask("server", "metadataGet", role="local", bookmark=bookmark)
        found += [(e["fields"]["round_id"], e["fields"]["node_id"]) for e in page["records"]]
        if not (bookmark := page["bookmark"]):
            break
    assert found == [(r, f"client-{n}") for r in (1, 2) for n in range(3)]


def test_cohorts_follow_the_documented_rule_and_are_even():
    draw = partial(lowest_tickets, [f"client-{n}" for n in range(20)], 5, "ab" * 32)
    tickets = {n: hashlib.sha256(f"{'ab' * 32}/7/client-{n}".encode()).hexdigest() for n in range(20)}
    assert draw(7) == [f"client-{n}" for n in sorted(sorted(tickets, key=tickets.get)[:5])]
    draws = Counter(node for round_id in range(1, 2001) for node in draw(round_id))
    assert len(draws) == 20 and all(420 < count < 580 for count in draws.values())  # 500, give or take 4 sigma


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=70),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def good_envelope(consortium, tmp_path_factory):
    history = History(WatchedLedger(), consortium, tmp_path_factory.mktemp("nodes")).start()
    return history.seal("client-0", "metadataPublish", history.local_fields("client-0"))


@given(data=st.data(), value=anything)
def test_any_edit_of_an_envelope_is_a_refusal_and_never_a_crash(good_envelope, data, value):
    key = data.draw(st.sampled_from([*good_envelope, *good_envelope["fields"]]))
    inner = {"fields": good_envelope["fields"] | {key: value}}
    edited = good_envelope | ({key: value} if key in good_envelope else inner)
    if edited != good_envelope:
        with pytest.raises(Refusal):
            open_envelope(edited, "watched")
