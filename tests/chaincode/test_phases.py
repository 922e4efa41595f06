"""The contract keeps the steps of a secure round in order, and binds each record to those that its signer read."""

import uuid

import pytest

from fedwitness.chaincode import queries, records
from fedwitness.chaincode.refusal import Refusal
from tests.support.history import SAMPLES, History

CLIENTS, DIGEST, TAG = list(SAMPLES), "ab" * 32, "0" * 128
TERMS = {"min_clients": 2, "groups": 1, "clip": 8.0, "max_norm": None, "max_attempts": 1}


class Steps(History):
    """Signs records that fit together, whatever they hold."""

    def begin(self):
        self.start(secure=TERMS)
        (opening,) = self.ask("server", "metadataGet", role="global")["records"]
        self.global_tx_id = self.send("server", "metadataPublish", opening["fields"]).tx_id
        self.keys = {client: self.key(client).tx_id for client in CLIENTS}
        self.answers = {client: {"tx_id": tx_id} for client, tx_id in self.keys.items()}
        self.step, self.last, self.replies = 0, None, self.keys
        return self

    def key(self, client, **changes):
        fields = {"round_id": 1, "key": self.signers[client].identity.public_key, "num_samples": 5, "figures": []}
        fields |= {"task_tx_id": self.task_tx_id, "global_tx_id": self.global_tx_id, "hyperparameters": {}}
        return self.send(client, "maskKey", fields | changes)

    def request(self, phase, node="server", **changes):
        fields = {"round_id": 1, "group": 0, "step": self.step + 1, "phase": phase, "previous_tx_id": self.last}
        fields |= {"clients": CLIENTS, "excluded": {}, "inputs_sha256": records.inputs_digest(self.replies)}
        fields |= {"silent": [client for client in CLIENTS if client not in self.replies]}
        fields |= {
            "roster": {"keys_sha256": records.inputs_digest(self.keys)},
            "sum": {"sha256": DIGEST, "size": 1, "tag": TAG},
            "result": {"seeds": {}},
        }.get(phase, {})
        self.last = self.send(node, "roundPhase", fields | changes).tx_id
        self.step, self.replies = self.step + 1, {}

    def reply(self, client, phase="masked", **changes):
        fields = {"round_id": 1, "group": 0, "step": self.step, "phase": phase, "request_tx_id": self.last}
        fields |= {"masked": {"sha256": DIGEST, "size": 1}, "open": {"seed": DIGEST}}.get(phase, {})
        self.replies[client] = self.send(client, "roundPhase", fields | changes).tx_id

    def close(self, **changes):
        excluded = dict.fromkeys(CLIENTS, "not-unmasked")
        return self.publish_global(self.weights[self.opening["sha256"]], excluded, **changes)


@pytest.fixture(params=["embedded", "fabric"])
def steps(request, ledger, consortium, tmp_path):
    ledger = request.getfixturevalue("fabric_ledger") if request.param == "fabric" else ledger
    return Steps(ledger, consortium, tmp_path / "nodes", uuid.uuid4().hex).begin()


def refused(reason):
    return pytest.raises(Refusal, check=lambda refusal: refusal.reason == reason)


def test_a_client_answers_a_secure_round_with_one_good_key_and_no_model(steps):
    for reason, change in [("malformed", {"key": "02" + "ff" * 32}), ("conflict", {"num_samples": 6})]:
        with refused(reason):
            steps.key("client-0", **change)
    with refused("malformed"):
        steps.publish_local("client-0")
    steps.request("result")
    steps.close(results_sha256=records.results_digest([steps.last]))
    with refused("wrong-base"):
        steps.key("client-0", round_id=2)


def test_a_request_follows_the_last_and_accounts_for_what_the_server_read(steps):
    for reason, phase, change in [
        ("not-the-owner", "roster", {"node": "client-0"}),
        ("malformed", "sum", {}),
        ("malformed", "other", {}),
        ("malformed", "roster", {"group": 1}),
        ("malformed", "roster", {"clients": CLIENTS[::-1]}),
        ("malformed", "result", {"seeds": dict.fromkeys(CLIENTS, DIGEST)}),
        ("wrong-base", "roster", {"step": 2}),
        ("unaccounted", "roster", {"keys_sha256": DIGEST}),
        ("unaccounted", "roster", {"clients": [*CLIENTS, "client-3"]}),
    ]:
        with refused(reason):
            steps.request(phase, **change)
    steps.request("roster")
    steps.reply("client-0")
    for reason, change in [
        ("wrong-base", {"previous_tx_id": DIGEST}),
        ("unaccounted", {"clients": CLIENTS[:2]}),
        ("unaccounted", {"silent": []}),
        ("unaccounted", {"inputs_sha256": DIGEST}),
    ]:
        with refused(reason):
            steps.request("sum", **change)
    steps.request("sum")
    with refused("stop-rule"):
        steps.request("roster")
    with refused("unaccounted"):
        steps.request("unmask", clients=CLIENTS[:2], excluded={"client-2": "dropped-out"})


def test_a_reply_answers_the_request_that_is_on_the_ledger_once(steps):
    steps.request("roster")
    for reason, change in [("wrong-base", {"request_tx_id": DIGEST}), ("not-in-cohort", {"phase": "open"})]:
        with refused(reason):
            steps.reply("client-0", **change)
    steps.reply("client-0")
    with refused("conflict"):
        steps.reply("client-0", size=2)
    found = {
        role: steps.ask("client-1", "metadataGet", round_id=1, role=role)["records"] for role in ("local", "reply")
    }
    assert [[envelope["method"] for envelope in of] for of in found.values()] == [["maskKey"] * 3, ["roundPhase"]]


def test_a_page_of_replies_ends_at_a_size(ledger, consortium, tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_BYTES", 1)
    (steps := Steps(ledger, consortium, tmp_path).begin()).request("roster")
    for client in CLIENTS:
        steps.reply(client)
    first = steps.ask("server", "metadataGet", round_id=1, role="reply")
    second = steps.ask("server", "metadataGet", round_id=1, role="reply", bookmark=first["bookmark"])
    assert [one["fields"]["node_id"] for page in (first, second) for one in page["records"]] == CLIENTS[:2]


def test_a_round_closes_only_on_its_results_and_is_never_repaired(steps):
    with refused("unaccounted"):
        steps.close(results_sha256=records.results_digest([]))
    steps.request("result")
    with refused("unaccounted"):
        steps.close()
    first = steps.opening["sha256"]
    steps.close(results_sha256=records.results_digest([steps.last]))
    with refused("closed-round"):
        steps.request("roster")
    parent = {"task_id": steps.task_id, "round_id": 1, "sha256": first, "reason": "", "without": ["client-0"]}
    with pytest.raises(Refusal, match="two sums"):
        steps.send("server", "taskCreate", steps.task_fields(secure=TERMS, task_id="repair", parent=parent))
