"""Who lost the model: whole runs through real sockets, and silos."""

from contextlib import closing

import pytest

import fedwitness
from tests.fedwitness.test_resume import BLOCK, TRAP, kill_at
from tests.support.packets import needs_packets
from tests.support.running import cli, first_scenario, read_json, write
from tests.support.silos import Consortium

FOUR = {"clients": {"count": 4}, "data": {"samples_per_client": 40}, "server": {"fetch_timeout": 2}}
CODES = ("link-failed", "client-withheld", "server-censored", "witness-disagrees", "loss-undecided")
VICTIM = "client-1"
DROP, CENSOR = {"name": "drop", "reset": True}, {"name": "censor", "reason": "unreachable"}
OWN_ATTACKS = """
    import fedwitness

    class NothingOut(fedwitness.Attack):
        def attack_reply(self, chunk, context):
            return fedwitness.Reset() if chunk.flow.callee == context.node_id else fedwitness.Forward()

    class Junk(fedwitness.Attack):
        def attack_serve_local(self, weights, context):
            return {name: values + 1 for name, values in weights.items()}
"""


def in_turn(*attacks):
    """A scenario's keys, with one round for each attack on the victim."""
    entries = [{"clients": [VICTIM], "from_round": n, "to_round": n} | one for n, one in enumerate(attacks, 1)]
    return {"rounds": len(attacks), "attacks": entries}


def blamed(report):
    found = (f for f in (*report.findings, *report.notes) if f.code in CODES)
    return sorted((f.round_id, f.code, f.node_id) for f in found)


def witnessing(result, role):
    return [record for record in fedwitness.ledger(result, phases=True) if record["role"] == role]


THREE_CAUSES = in_turn(DROP, {"name": "withhold"}, CENSOR)
TOLD_APART = [(1, "link-failed", VICTIM), (2, "client-withheld", VICTIM), (3, "server-censored", "server")]


def test_a_link_a_client_and_a_server_are_told_apart_and_the_model_is_the_same(run, tmp_path):
    result = run(**FOUR, **THREE_CAUSES)
    assert (result.audit.verdict, blamed(result.audit), result.summary["warnings"]) == ("valid", TOLD_APART, [])
    assert [f.round_id for f in result.audit.findings if f.code == "transfer-failed"] == [1, 2, 3]
    assert all("This assumes" in f.message for f in result.audit.findings if f.code in CODES)
    assert len(list(result.folder.glob("nodes/client-2/models/*"))) == 3  # A witness keeps nothing.
    fedwitness.evidence(result, tmp_path / "evidence")
    assert blamed(fedwitness.audit(tmp_path / "evidence")) == TOLD_APART
    listed = cli("ledger", result.folder, "--phases", "--round", 2).stdout
    assert "calls client-0, client-2, client-3" in listed and listed.count(f"on the file of {VICTIM}: refused") == 3

    without = run(**FOUR | {"server": {"witnesses": 0}}, **THREE_CAUSES)
    assert (without.final_model, blamed(without.audit), witnessing(without, "call")) == (result.final_model, [], [])


def test_a_round_with_no_failure_has_no_record_of_a_witness(clean_run):
    assert witnessing(clean_run, "call") == witnessing(clean_run, "report") == []


def test_masked_vectors_have_witnesses_too(run):
    assert blamed(run(**FOUR, **THREE_CAUSES, secure_aggregation=True).audit) == TOLD_APART


@needs_packets
def test_they_are_told_apart_on_packets(run):
    assert blamed(run(**FOUR, **THREE_CAUSES, network={"interceptor": "packets"}).audit) == TOLD_APART


def test_they_are_told_apart_on_fabric(fabric, run):
    report = run(**FOUR, **THREE_CAUSES, ledger={"name": "fabric", "network": fabric.path}).audit
    assert (report.verdict, blamed(report)) == ("valid", TOLD_APART)


def test_one_lying_witness_changes_no_finding_and_is_noticed(run):
    keys = in_turn(DROP, {"name": "withhold"})
    result = run(**FOUR, **keys | {"attacks": [*keys["attacks"], {"name": "lying-witness", "clients": ["client-3"]}]})
    lies = [(n, "witness-disagrees", "client-3") for n in (1, 2)]
    assert blamed(result.audit) == sorted([*TOLD_APART[:2], *lies])
    assert len(read_json(result.folder / "truth.json")["attacks"][2]["acts"]) == 2


def test_what_the_reports_cannot_show_is_undecided(run, tmp_path):
    file = write(tmp_path / "own.py", OWN_ATTACKS)
    cut_off, junk = {"name": f"{file}:NothingOut", "direction": "all"}, {"name": f"{file}:Junk"}
    feigned = CENSOR | {"calls_witnesses": True}
    result = run(**FOUR, **in_turn(cut_off, junk, feigned), defenses=["reroute"])
    assert blamed(result.audit) == [(n, "loss-undecided", VICTIM) for n in (1, 2, 3)]
    assert [record["outcome"] for record in witnessing(result, "report")] == ["unreached"] * 3 + ["served"] * 6


def test_without_tls_a_witness_reads_nothing_and_no_refusal_is_believed(run):
    keys = in_turn(DROP, {"name": "withhold"}, {"name": "tamper"})
    keys["attacks"].append({"name": "eavesdrop", "clients": [VICTIM], "direction": "all", "to_round": 1})
    result = run(**FOUR, **keys, network={"tls": False})
    assert blamed(result.audit) == [TOLD_APART[0], (2, "loss-undecided", VICTIM), (3, "loss-undecided", VICTIM)]
    heard = {act.get("detail") for act in read_json(result.folder / "truth.json")["attacks"][3]["acts"]} - {None}
    assert heard and not heard & {record["sha256"] for record in fedwitness.ledger(result, node=VICTIM)}


@pytest.mark.parametrize("secure", [False, True])
def test_a_kill_among_the_reports_changes_no_finding(tmp_path, secure):
    scenario = FOUR | TRAP | in_turn({"name": "withhold"}) | {"secure_aggregation": secure}
    kill_at(scenario, tmp_path / "killed", (*BLOCK, "after", "witnessReport", 1))
    result = fedwitness.resume(tmp_path / "killed")
    assert blamed(result.audit) == [(1, "client-withheld", VICTIM)]
    assert [record["outcome"] for record in witnessing(result, "report")] == ["refused"] * 3


def test_a_witness_that_cannot_report_is_not_suspected(run):
    keys = in_turn(DROP)
    keys["attacks"].append({"name": "eclipse", "clients": ["client-3"]})
    result = run(**FOUR | {"server": {"round_timeout": 2}}, **keys)
    assert (blamed(result.audit), len(witnessing(result, "report"))) == (TOLD_APART[:1], 2)


def test_a_repair_calls_witnesses_only_for_its_own_rounds(run, tmp_path):
    parent = run(**FOUR, **in_turn(DROP, {"name": "withhold"}))
    with fedwitness.debug(parent) as session:
        session.goto(1)
        session.remove("client-3")
        repair = session.restart(out=tmp_path / "repair")
    assert repair.audit.verdict == "valid"
    assert blamed(repair.audit) == [TOLD_APART[0], TOLD_APART[1], TOLD_APART[1]]
    assert witnessing(repair, "call")[-1]["witnesses"] == ["client-0", "client-2"]


def test_a_silo_calls_only_the_addresses_in_its_own_config(tmp_path):
    data = {"name": "mnist-sample", "samples_per_client": 40}
    with closing(Consortium(tmp_path, secure_aggregation=False)) as consortium:
        consortium.gateway.configure()
        server = consortium.serving(rounds=1, clients={"count": 4}, server={"round_timeout": 10})
        # It gives the server an address at which nobody listens.
        unheard = consortium.add("client", "unheard").address
        holder = consortium.client("holder", data=data)
        holder.configure(**read_json(holder.config) | {"address": unheard, "listen": holder.address})
        willing = [consortium.client(name, data=data, witness_for={"holder": holder.address}) for name in "ab"]
        unwilling = consortium.client("c", data=data)
        consortium.start_with(holder, *willing, unwilling)
        server.ends()
        assert "calls a, b, c as witnesses for the file of holder" in server.log
        assert "it reports abstained" in unwilling.log
        report = fedwitness.audit(consortium.run_folder())
    assert blamed(report) == [(1, "link-failed", "holder")]


@pytest.mark.parametrize("count", [-1, 16, "some"])
def test_the_number_of_witnesses_is_bounded(count):
    with pytest.raises(fedwitness.InputError, match=r"server\.witnesses"):
        first_scenario({"server": {"witnesses": count}})
