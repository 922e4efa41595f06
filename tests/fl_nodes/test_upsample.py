from collections import Counter

import pytest

import fedwitness
from fedwitness.chaincode.roster import lowest_tickets
from fedwitness.fl_nodes.defenses.contexts import ObserveContext
from fedwitness.fl_nodes.defenses.upsample import Upsample
from fedwitness.fl_nodes.learning.engine import Score
from tests.support.running import first_scenario

CLIENTS = [f"client-{n}" for n in range(10)]


def test_the_draw_has_the_papers_weights():
    drawn = Counter(Upsample().draw(CLIENTS, CLIENTS[:3], 1, "seed", n)[0] for n in range(7000))
    # 2 / N for the favoured, and (N - 2k) / (N (N - k)) for the others.
    assert [drawn[client] / 7000 for client in CLIENTS] == pytest.approx([0.2] * 3 + [4 / 70] * 7, abs=0.012)
    assert all(Upsample().draw(CLIENTS, [], 4, "s", n) == lowest_tickets(CLIENTS, 4, "s", n) for n in range(50))


@pytest.mark.parametrize(("sees", "best"), [("each", "client-1"), ("aggregate", "client-2")])
def test_it_ranks_by_what_it_sees_and_passes_over_the_unreachable(sees, best):
    rule, state = Upsample(count=1, sees=sees, watch=2), {}

    def see(result, excluded, included):
        rule.on_round_closed(
            ObserveContext(0, result, included, excluded, lambda model: Score(loss=float(model)), state)
        )

    see(10, {}, {"client-3": lambda: 0})
    see(9, {}, {"client-0": lambda: 15, "client-1": lambda: 3})
    assert rule.favoured_clients(CLIENTS, state) == []
    see(6, {}, {"client-2": lambda: 6})
    assert rule.favoured_clients(CLIENTS, state) == [best]
    see(6, {best: "fetch-timeout"}, {})
    assert rule.favoured_clients(CLIENTS, state) not in ([], [best])


def test_the_holders_are_favoured_on_the_ledger_and_the_audit_draws_the_cohorts_again(run):
    result = run(
        rounds=10,
        data={"samples_per_client": 100, "partition": {"name": "target-class", "target": 3, "holders": 2}},
        clients={"count": 8, "per_round": 4},
        defenses=[{"name": "upsample", "target": 3, "count": 2, "factor": 3, "watch": 5}],
    )
    favoured = [record.get("favoured") for record in fedwitness.ledger(result, node="server")]
    assert [bool(clients) for clients in favoured] == [False] * 6 + [True] * 4 + [False]
    assert favoured[9] == ["client-0", "client-1"]  # client-0 is first drawn in round 9.
    assert (result.audit.verdict, result.audit.findings) == ("valid", [])


def test_a_server_cannot_favour_more_than_it_declared(history, tmp_path):
    rule = {"name": "uniform", "size": 1, "seed": "ab" * 32}
    settings = {"count": 1, "factor": 2.9}
    history.start(rounds=30, cohort_rule=rule, defenses=[{"name": "upsample", "parameters": settings}])
    for round_id in range(2, 12):
        history.all_publish()
        favoured = ["client-1", "client-2"]
        history.publish_global(
            favoured=favoured, cohort=Upsample(**settings).draw(CLIENTS[:3], favoured, 1, "ab" * 32, round_id)
        )
    assert {finding.code for finding in fedwitness.audit(tmp_path).findings if finding.kind == "proof"} == {
        "wrong-cohort"
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"defenses": [{"name": "upsample", "count": 5}]}, "count times factor"),
        ({"defenses": [{"name": "upsample", "count": 2}], "clients": {"count": 10}}, "Set clients.per_round"),
        ({"defenses": [{"name": "upsample", "count": 2}]}, "first act in round 17"),
        ({"defenses": [{"name": "upsample", "count": 2, "watch": 3}, "server-dp"]}, "holds only with fedavg"),
    ],
)
def test_settings_that_cannot_hold_are_refused(keys, message):
    with pytest.raises(fedwitness.InputError, match=message):
        first_scenario({"clients": {"count": 10, "per_round": 5}} | keys)
