"""Attacks under secure aggregation: what each does to its round, and whom the audit blames."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwitness
from fedwitness.attacks.registry import ATTACKS
from fedwitness.experiment.truth import GroundTruth
from fedwitness.fl_nodes.events import AttackActed, UpdateClipped
from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, ServerRuntime
from fedwitness.runs.entries import replay
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.stored_ledger import verified_blocks
from tests.support.in_process import play
from tests.support.running import first_scenario, read_json, write

CLIENTS = [f"client-{n}" for n in range(4)]
OTHERS = [client for client in CLIENTS if client != "client-1"]
SMALL = {"secure_aggregation": True, "clients": {"count": 4}, "data": {"samples_per_client": 30}}
LOST, JUNK = dict.fromkeys(CLIENTS, "not-unmasked"), dict.fromkeys(CLIENTS, "filtered:impossible-sum")


@pytest.fixture(autouse=True)
def no_wait_for_silence(monkeypatch):
    """Tell the server of a silence, as a simulation does."""
    silent = set()
    monkeypatch.setattr(ClientRuntime, "fell_silent", lambda _, client, round_id: silent.add(client))
    monkeypatch.setattr(ServerRuntime, "before_opening", lambda *_: silent.clear())
    monkeypatch.setattr(ServerRuntime, "is_worth_awaiting", lambda _, client: client not in silent)
    monkeypatch.setattr(ServerRuntime, "recheck_seconds", 0.02)


def in_turn(*attacks):
    """Give each attack a round of its own, on client-1."""
    return [{"clients": ["client-1"], "from_round": n, "to_round": n} | a for n, a in enumerate(attacks, 1)]


def secure(folder, attacks, rounds=1, **keys):
    return play(folder, **SMALL | keys, rounds=rounds, attacks=attacks)


def check_rounds(folder, *cases, beside=()):
    """Each case is an attack, whom its round excludes, and the proofs of that round."""
    attacks, excluded, proofs = zip(*cases, strict=True)
    played = secure(folder, [*in_turn(*attacks), *beside], len(cases))
    assert [scored.excluded for scored in played.rounds] == list(excluded)
    assert {event.attack for event in played.events if isinstance(event, AttackActed)} >= set(range(len(cases)))
    found = {(f.round_id, f.node_id, f.code) for f in played.audit().findings if f.kind == "proof"}
    assert found == {(n, *proof) for n, of_round in enumerate(proofs, 1) for proof in of_round}
    return played


def phases(played, phase):
    found = (entry.transaction.record for entry in replay(verified_blocks(RunFolder(played.folder)), None))
    return [record for record in found if getattr(record, "phase", None) == phase]


def weights(played, round_id):
    path = played.folder / f"nodes/server/models/{played.rounds[round_id - 1].sha256}.safetensors"
    return np.concatenate([values.ravel() for _, values in sorted(load_file(path).items())])


def test_each_false_sum_is_proved_and_only_the_true_tag_gets_it_opened(tmp_path):
    wrong, unconfirmed = ("server", "wrong-sum"), ("server", "unconfirmed-sum")
    check_rounds(
        tmp_path,
        ({"name": "false-sum"}, {}, [wrong]),
        ({"name": "false-sum", "how": "omit"}, JUNK, [wrong]),
        ({"name": "false-sum", "how": "double"}, JUNK, [wrong]),
        ({"name": "false-sum", "tag": "false-sum"}, LOST, [wrong, unconfirmed]),
    )


def test_no_way_of_isolating_a_client_opens_its_seed(tmp_path):
    def alone(reason):
        return dict.fromkeys(OTHERS, reason) | {"client-1": "withdrew"}

    quorum = ("server", "wrong-quorum")
    declined = dict.fromkeys(OTHERS, "declined") | {"client-1": "too-few-to-sum"}
    played = check_rounds(
        tmp_path,
        ({"name": "isolate-client", "how": "roster"}, alone("absent"), [quorum]),
        ({"name": "isolate-client", "how": "sum"}, alone("dropped-out"), [quorum]),
        ({"name": "isolate-client", "how": "recover"}, {"client-1": "dropped-out"}, [("server", "wrong-recovery")]),
        ({"name": "inconsistent-models"}, declined, []),
        ({"name": "isolate-client", "how": "retry"}, {}, []),
    )
    assert [reply.round_id for reply in phases(played, "open") if reply.node_id == "client-1"] == [5]
    assert [reply.shares for reply in phases(played, "shares")] == [{}] * 3
    acts = [event for event in played.events if isinstance(event, AttackActed)]
    assert [act.round_id for act in acts if act.action == "refused"] == [5]
    assert sorted(act.node_id for act in acts if (act.round_id, act.action) == (2, "exclude")) == OTHERS


def test_bad_shares_blame_no_one_else(tmp_path):
    played = check_rounds(
        tmp_path,
        ({"name": "bad-shares"}, LOST, [("client-1", "bad-escrow")]),
        ({"name": "bad-shares", "how": "unreadable"}, LOST, []),
        ({"name": "bad-shares", "how": "tag"}, {"client-1": "bad-confirmation"}, [("client-1", "wrong-tag")]),
        ({"name": "bad-shares", "how": "seed"}, {}, [("client-1", "wrong-seed")]),
        ({"name": "bad-shares", "how": "share"}, {}, []),
        beside=[{"name": "drop-out", "at": "open", "clients": ["client-0"], "from_round": 5}],
    )
    assert {(f.round_id, f.node_id) for f in played.audit().findings if f.code == "bad-share"} == {
        (2, "client-1"),
        (5, "client-1"),
    }


def test_the_earlier_attacks_on_the_protocol_act(tmp_path):
    played = check_rounds(
        tmp_path,
        ({"name": "censor"}, {"client-1": "absent"}, []),
        ({"name": "censor", "reason": "unreachable"}, {"client-1": "unreachable"}, []),
        ({"name": "withhold"}, {"client-1": "unreachable"}, []),
        ({"name": "impersonate"}, {"client-1": "declined"}, []),
        ({"name": "replace-global"}, {}, [("server", "wrong-aggregate")]),
        ({"name": "lie-accuracy", "accuracy": 1, "clients": "all"}, {}, []),
    )
    assert [request.clients for request in phases(played, "sum")[:4]] == [OTHERS] * 4
    assert (played.rounds[-1].reported_test_accuracy, played.rounds[-1].reported_training_accuracy) == (1, 1)


def test_junk_and_an_altered_sum_give_one_model_for_one_seed(tmp_path):
    attacks = in_turn({"name": "false-sum"}, {"name": "junk-vector"}, {"name": "junk-vector", "spread": 0.25})
    one, other = (secure(tmp_path / name, attacks, 3) for name in "ab")
    assert [scored.excluded for scored in one.rounds] == [{}, JUNK, {}]
    assert [scored.sha256 for scored in one.rounds] == [scored.sha256 for scored in other.rounds]
    assert np.std(weights(one, 3) - weights(one, 2)) == pytest.approx(0.25 * 8 / 3**0.5, rel=0.02)


def test_an_attacker_clips_an_update_that_an_honest_client_would_decline_with(tmp_path):
    own = write(
        tmp_path / "huge.py",
        """
import numpy as np

def attack_after_training(update):
    return {name: np.resize([np.inf, -1e6, np.nan], values.shape) for name, values in update.items()}
""",
    )
    played = secure(tmp_path / "run", [{"name": str(own), "clients": ["client-1"], "from_round": 2}], 2)
    step = weights(played, 2) - weights(played, 1)
    assert played.rounds[1].excluded == {}
    assert set(np.round(step / 2)) == {-1, 0, 1}  # A quarter of the clip of 8.
    assert [event.values for event in played.events if isinstance(event, UpdateClipped)] == [step.size]


def test_a_reply_that_does_not_answer_its_request_names_the_attack(tmp_path):
    own = write(
        tmp_path / "own.py",
        """
import fedwitness

class Early(fedwitness.Attack):
    def attack_phase_reply(self, reply, context):
        return {"phase": "open", "seed": "0" * 64} if reply["phase"] == "masked" else reply
""",
    )
    with pytest.raises(Exception, match=r"Early failed in attack_phase_reply.*'open' is no reply to `roster`"):
        secure(tmp_path / "run", [{"name": f"{own}:Early", "clients": 1}])


def refusal(name, is_secure, **entry):
    try:
        first_scenario({"secure_aggregation": is_secure, "attacks": [{"name": name, **entry}]})
    except fedwitness.InputError as error:
        return str(error)
    return None


def test_what_cannot_act_is_refused_by_name(tmp_path):
    active = [name for name, attack in ATTACKS.items() if not issubclass(attack, fedwitness.PrivacyAttack)]
    refused = {is_on: {name: why for name in active if (why := refusal(name, is_on))} for is_on in (False, True)}
    only_secure = "false-sum isolate-client inconsistent-models bad-shares junk-vector drop-out"
    assert " ".join(refused[False]) == only_secure
    colluding = "alie ipm min-max min-sum mimic fang evasive-poison evasive-backdoor"
    assert " ".join(refused[True]) == f"{colluding} skew-weights ledger-nlafl write-frozen"
    assert all(name in why and "secure_aggregation" in why for by in refused.values() for name, why in by.items())
    assert refusal("alie", True, knowledge="partial") is None
    assert "channel: encrypted" in refusal("nlafl", True, channel="plain")

    code = "import fedwitness\nclass Own(fedwitness.Attack):\n    def attack_record(self, fields, context): ...\n"
    assert "works_on_sums" in refusal(f"{write(tmp_path / 'a.py', code)}:Own", True)
    assert refusal(f"{write(tmp_path / 'b.py', code + '    works_on_sums = True')}:Own", True) is None


def test_a_resumed_run_keeps_the_acts_of_steps_that_it_does_not_play_again():
    truth = GroundTruth(first_scenario({"secure_aggregation": True, "attacks": ["false-sum"]}))
    for round_id, action in (2, "sum"), (2, "aggregate"), (3, "sum"):
        truth.add(AttackActed(attack=0, round_id=round_id, node_id="server", action=action))
    truth.forget_from(2)
    assert truth.as_json()[0]["acts"] == [{"round_id": 2, "node_id": "server", "action": "sum"}]


def test_a_whole_run_with_silences_the_gateway_and_an_eavesdropper(run):
    """With the default `round_timeout`, a silence that the server waited for would take ten minutes."""
    silences = [{"name": "drop-out", "at": at} for at in ("key", "masked", "confirm", "open")]
    attacks = in_turn(*silences, {"name": "inconsistent-models", "how": "settings"}, {"name": "eavesdrop"})
    result = run(**SMALL, rounds=6, workers=2, network={"tls": False}, attacks=attacks)
    closing = [record for record in fedwitness.ledger(result) if record.get("role") == "global"][1:]
    assert [record["excluded"] for record in closing] == [
        {"client-1": "absent"},
        {"client-1": "dropped-out"},
        {"client-1": "dropped-out"},
        {},
        dict.fromkeys(OTHERS, "declined") | {"client-1": "too-few-to-sum"},
        {},
    ]
    acts = [attack["acts"] for attack in read_json(result.folder / "truth.json")["attacks"]]
    assert [(act["action"], act["detail"]) for (act,) in acts[:4]] == [("silence", s["at"]) for s in silences]
    assert [(act["node_id"], act["action"]) for act in acts[4]] == [(client, "shown-settings") for client in OTHERS]
    assert [act["action"] for act in acts[5]] == ["read", "read-masked"]
    assert result.audit.verdict == "valid"
    assert [warning for warning in result.summary["warnings"] if "no attack caused" in warning] == []
