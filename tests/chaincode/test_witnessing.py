"""The witnesses' records, signed by hand: what the contract refuses, and what the audit reads from the rest."""

import pytest

import fedwitness
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import witnesses_of
from tests.support.history import member

HOLDER = "client-0"
OUTCOMES = {"s": "served", "r": "refused", "u": "unreached", "a": "abstained"}


def start(history, clients=4, **changes):
    members = [member(history.signers[f"client-{n}"]) for n in range(clients)]
    cohort_rule = {"name": "uniform", "size": clients, "seed": "ab" * 32}
    history.start(**{"members": members, "cohort_rule": cohort_rule, "witnesses": 3} | changes).all_publish()
    return witnesses_of(history.task, history.roster.clients, 1, HOLDER)


def call(history, witnesses, **changes):
    file = {name: history.answers[HOLDER][name] for name in ("sha256", "size")}
    fields = {"round_id": 1, "holder": HOLDER, "file": file, "refused": False, "witnesses": witnesses}
    return history.send(changes.pop("by", "server"), "witnessCall", fields | changes).tx_id


def report(history, witness, tx_id, outcome="served"):
    fields = {"round_id": 1, "holder": HOLDER, "call_tx_id": tx_id, "outcome": outcome}
    history.send(witness, "witnessReport", fields)


def refusal(job, *arguments, **options):
    with pytest.raises(Refusal) as caught:
        job(*arguments, **options)
    return caught.value.reason


def audited(history, folder, reason="unreachable"):
    history.publish_global(excluded={HOLDER: reason})
    audit = fedwitness.audit(folder)
    assert audit.verdict == "valid"
    codes = ("link-failed", "client-withheld", "server-censored", "witness-disagrees", "loss-undecided")
    return [f"{f.code} {f.node_id}" for f in (*audit.findings, *audit.notes) if f.code in codes]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"by": "client-1"}, "not-the-owner"),
        ({"file": {"sha256": "0" * 64, "size": 1}}, "no-model"),
        ({"holder": "client-9"}, "no-model"),
        ({"vector": {"group": 0, "step": 1}}, "no-model"),
        ({"round_id": 2}, "future-round"),
        ({"witnesses": []}, "malformed"),
        ({"witnesses": [HOLDER]}, "malformed"),
        ({"witnesses": ["server"]}, "malformed"),
        ({"witnesses": ["client-1", "client-1"]}, "malformed"),
        ({"witnesses": [f"client-{n}" for n in range(1, 5)]}, "malformed"),
        ({"witnesses": ["client-9"]}, "not-a-member"),
        ({"address": "127.0.0.1:1"}, "malformed"),
    ],
)
def test_a_call_names_a_file_that_its_holder_signed_and_a_few_other_clients(history, changes, reason):
    assert refusal(call, history, **{"witnesses": start(history, 5)} | changes) == reason


def test_a_task_without_witnesses_takes_no_call(history):
    start(history, witnesses=0)
    assert refusal(call, history, ["client-1"]) == "malformed"


def test_each_called_witness_reports_once_while_the_round_is_open(history):
    first, second, _ = witnesses = start(history, 5)
    (uncalled,) = history.roster.clients.keys() - {HOLDER, *witnesses}
    tx_id = call(history, witnesses)
    assert refusal(call, history, witnesses, refused=True) == "conflict"
    assert refusal(report, history, first, "0" * 64) == "wrong-base"
    assert refusal(report, history, uncalled, tx_id) == "not-in-cohort"
    report(history, first, tx_id)
    assert refusal(report, history, first, tx_id, "refused") == "conflict"
    history.publish_global(excluded={HOLDER: "unreachable"})
    assert refusal(report, history, second, tx_id) == "closed-round"
    for role, signer in ("call", "server"), ("report", first):
        found = history.ask(HOLDER, "metadataGet", role=role, round_id=1)["records"]
        assert [envelope["fields"]["node_id"] for envelope in found] == [signer]


LINK, CLIENT, UNDECIDED = (f"{code} {HOLDER}" for code in ("link-failed", "client-withheld", "loss-undecided"))


@pytest.mark.parametrize(
    ("server_was_refused", "said", "expected"),
    [
        (False, "ss-", [LINK]),
        (False, "ssu", [LINK]),
        (False, "ssr", [LINK, "witness-disagrees client-3"]),
        (False, "rra", [CLIENT]),
        (True, "srr", [CLIENT, "witness-disagrees client-1"]),
        (True, "sss", [UNDECIDED]),
        (True, "r--", [UNDECIDED]),  # The server closed the round once its friend had reported.
        (False, "uuu", [UNDECIDED]),
        (False, "uur", [UNDECIDED]),
        (False, "sr", [UNDECIDED]),
        (True, "sr", [UNDECIDED]),
        (False, "r", [UNDECIDED]),
        (True, "r", [CLIENT]),
        (False, "s", [LINK]),
    ],
)
def test_it_takes_most_witnesses_and_two_voices_to_name_a_client(history, tmp_path, server_was_refused, said, expected):
    witnesses = start(history, len(said) + 1)
    tx_id = call(history, witnesses, refused=server_was_refused)
    for witness, letter in zip(witnesses, said, strict=True):
        if letter in OUTCOMES:
            report(history, witness, tx_id, OUTCOMES[letter])
    assert audited(history, tmp_path) == expected


def test_a_server_that_picks_its_own_witnesses_is_suspected_and_they_are_not_heard(history, tmp_path):
    drawn = start(history, 6)
    friends = sorted(history.roster.clients.keys() - {HOLDER, *drawn})
    tx_id = call(history, friends, refused=True)
    for friend in friends:
        report(history, friend, tx_id, "refused")
    assert audited(history, tmp_path) == ["server-censored server"]


def test_a_lone_client_has_no_witness_and_its_server_is_not_suspected(history, tmp_path):
    assert start(history, 1) == []
    assert audited(history, tmp_path) == []
