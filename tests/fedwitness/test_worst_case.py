"""A rule's worst case: what is planned, how the figures are worked out, and one small real study."""

import csv
import json
import statistics
from dataclasses import dataclass

import numpy as np
import pytest

import fedwitness
from fedwitness.attacks.base import UPDATE_HOOKS, Attack
from fedwitness.attacks.model.alie import paper_z
from fedwitness.attacks.registry import ATTACKS
from fedwitness.sweeps.naming import JobNamer
from fedwitness.sweeps.plan_file import StoredPlan, read_plan, write_plan
from fedwitness.sweeps.results import page_values, read_row
from fedwitness.sweeps.sweep import run_sweep, stored_plan
from fedwitness.sweeps.worst_case import library
from fedwitness.sweeps.worst_case.planning import Options, plan_worst_case
from fedwitness.sweeps.worst_case.results import write_study_results
from fedwitness.sweeps.worst_case.study import LeftOut, Study
from tests.support.running import ROOT, read_json, write
from tests.test_docs import follow

TINY = {"rounds": 1, "data": {"samples_per_client": 40}, "clients": {"count": 10}}


def plan(rule="median", scenario=TINY, **options):
    return plan_worst_case(rule, scenario, None, Options(**{"skews": ["iid"], "seeds": [0]} | options))


def test_every_attack_on_data_or_updates_is_a_default_or_has_a_reason():
    on_updates = {
        name
        for name, attack in ATTACKS.items()
        if any(getattr(attack, hook) is not getattr(Attack, hook) for hook in UPDATE_HOOKS)
    }
    used = {entry["name"] for entries in library.default_attacks(10, 2, 10) for entry in entries}
    excused = {name for names in library.NOT_BY_DEFAULT.values() for name in names}
    assert (on_updates - used, used & excused) == (excused, set())


def test_each_alie_of_the_library_moves_off_the_honest_mean():
    strengths = [entries[0].get("z") for entries in library.default_attacks(10, 2, 10) if entries[0]["name"] == "alie"]
    assert paper_z(10, 2) == 0 and strengths and all(strengths)


def test_the_page_lists_the_defaults():
    page, planned = (ROOT / "docs/worst-case.md").read_text(), plan_worst_case("norm-clip", None, None, Options())
    names = [*planned.study.rules, *planned.study.attacks, *(one.attack for one in planned.study.left_out)][1:]
    names += [name for names in library.NOT_BY_DEFAULT.values() for name in names]
    assert [name for name in names if f"`{name}`" not in page] == [] and f"{len(planned.runs):,} runs" in page


def test_the_rules_are_told_the_attackers_and_share_all_else():
    planned = plan("{name: krum, keep: 2}", attacks=["ipm"], attackers=3, skews=[0.5], seeds=[4, 5])
    rules = planned.study.rules
    assert next(iter(rules.items())) == ("krum(keep=2)", "krum(faulty=3, keep=2)")
    assert rules["arc+nnm+trimmed-mean"] == "arc(faulty=3)+nnm(faulty=3)+trimmed-mean(trim=3)"
    assert len(planned.runs) == len(rules) * 2 * 2
    others = [one.model_dump(exclude={"server": {"aggregator"}, "defenses": True}) for _, one in planned.runs]
    assert others == others[:4] * len(rules)
    assert [(one["seed"], [a["clients"] for a in one["attacks"]]) for one in others[:4]] == [
        (4, []),
        (5, []),
        (4, [3]),
        (5, [3]),
    ]
    assert others[0]["data"]["partition"] == {"name": "dirichlet", "alpha": 0.5}


def test_a_sampled_round_tells_a_rule_its_mean_number_of_attackers():
    sampled = TINY | {"clients": {"count": 40, "per_round": 9}}
    assert plan("krum", sampled, against=["none"], attacks=["ipm"]).study.rules == {"krum": "krum(faulty=2, keep=1)"}


@pytest.mark.parametrize(("attackers", "factor"), [(1, 5), (20, 2)])
def test_model_replacement_scales_by_no_more_than_a_sampled_round_has_clients(attackers, factor):
    study = plan(
        scenario=TINY | {"clients": {"count": 40, "per_round": 5}}, against=["none"], attackers=attackers
    ).study
    assert list(study.attacks)[-1] == f"backdoor+scale(factor={factor})"


def test_what_does_not_fit_is_left_out_by_name(tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 3))
    np.savetxt(tmp_path / "t.csv", rows, delimiter=",", header="a,b,y", comments="")
    data = {"name": "csv", "path": tmp_path / "t.csv", "label": "y"}
    scenario = {"objective": "regression", "data": data, "clients": {"count": 4}, "attacks": ["noise"], "stop_at": 0.1}
    planned = plan("fedavg", scenario, against=["standard"], skews=[], without=["fang"])
    study, left_out = planned.study, {one.attack or one.rule: one.reason for one in planned.study.left_out}
    assert (study.metric, study.higher_is_better, planned.axes["skew"]) == ("rmse", False, ["iid"])
    assert "needs classes" in left_out["label-flip"] and "at least 5 updates" in left_out["krum"]
    assert {"backdoor", "fang(against=krum)"} < left_out.keys() and "ipm" in study.attacks
    assert len(study.attacks) + sum(bool(one.attack) for one in study.left_out) == len(library.default_attacks(4, 1, 4))
    assert study.notes == ["No run uses these keys of the scenario: attacks, stop_at."]
    assert {one.stop_at for _, one in planned.runs} == {None}

    scenario["objective"], data["label"] = "classification", "c"
    write(tmp_path / "t.csv", "a,c\n" + "".join(f"{n},{n % 2}\n" for n in range(100)))
    left_out = plan("fedavg", scenario, against=["none"]).study.left_out
    assert "needs images" in next(one.reason for one in left_out if one.attack == "backdoor")


def test_the_terms_give_each_rules_variant_and_name_a_backdoor_with_few_test_inputs():
    study = plan(against=["krum"], attacks=["fang", "backdoor", "edge-case"]).study
    assert study.attacks["fang"].endswith("trimmed-mean) for median; fang(knowledge=full, against=krum) for krum")
    assert study.attacks["backdoor"] == "backdoor(target=0, rate=0.5, size=4)"
    assert study.notes == ["Backdoor success is coarse where it rests on few test inputs: edge-case has 18."]


def test_a_backdoor_that_needs_clients_is_kept_out_of_the_runs_with_no_attack():
    class Pair(ATTACKS["backdoor"]):
        def check_clients(self, members, clients):
            if len(clients) < 2:
                raise ValueError("it takes two")

    study = plan(against=["none"], attacks=[Pair, "blended"]).study
    assert (list(study.attacks), study.measuring) == (["Pair", "blended"], ["blended"])


def test_under_masks_the_colluders_stay_in_with_partial_knowledge():
    study = plan("fedavg", TINY | {"secure_aggregation": True}, against=["none"]).study
    assert "ipm(epsilon=best, knowledge=partial)" in study.attacks
    assert "evasive-poison" in "".join(one.attack for one in study.left_out)


def test_an_attack_that_needs_torch_is_left_out_for_another_learner():
    study = plan(scenario=TINY | {"model": f"{ROOT}/examples/my_learner.py:Softmax"}, against=["none"]).study
    for_torch = [one.attack for one in study.left_out if one.reason == "it needs a PyTorch module as the model"]
    assert for_torch == ["evasive-poison", "a3fl", "constrain-and-scale", "evasive-backdoor"]
    assert study.measuring == ["backdoor", "dba", "neurotoxin", "blended", "edge-case", "backdoor+scale(factor=5)"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"rule": "medain"}, "RULE medain: .* Did you mean 'median'"),
        ({"rule": "median+nnm"}, "name the defences first"),
        ({"rule": "{name: krum, kept: 2}"}, "kept: unknown key"),
        ({"rule": "{name: signguard, longest: 1e30}"}, "does not fit the ledger: 'longest' is 1e.30"),
        ({"rule": "bulyan"}, "RULE bulyan: bulyan cannot run: it needs at least 11"),
        ({"against": ["bulyan"]}, "--against bulyan: bulyan cannot run"),
        ({"attacks": ["ipn"]}, "--attack ipn: no attack is named"),
        ({"attacks": ["{name: ipm, clients: 1}"]}, "with --attackers"),
        ({"attacks": ["library", "text-backdoor"]}, "--attack text-backdoor: a phrase needs texts"),
        ({"attacks": ["ipm", "{name: edge-case, path: plains.npz}"]}, "--attack edge-case.*plains.npz"),
        ({"attacks": "ipm"}, "give a list"),
        ({"attacks": ["ipm"], "without": ["ipm"]}, "none of the attacks fits"),
        ({"without": ["ipn"]}, "--without ipn: .* Did you mean 'ipm'"),
        ({"attackers": 10}, "leaves an honest client"),
        ({"skews": ["0"]}, "--skew 0: alpha"),
        ({"skews": ["natural"]}, "natural needs writers"),
        ({"seeds": [-1]}, "--seed -1"),
        ({"seeds": range(5001), "attacks": ["ipm"]}, "at most 10000"),
        ({"scenario": TINY | {"sweep": {"seed": [0, 1]}}}, "makes its own sweep"),
    ],
)
def test_bad_input_is_named(options, problem):
    with pytest.raises(fedwitness.InputError, match=problem):
        plan(**{"against": ["none"]} | options)


def test_a_class_is_a_rule_and_is_told_the_attackers():
    @dataclass(frozen=True)
    class Mine(fedwitness.Defense):
        faulty: int = 0

        def before(self, updates, weights, context):
            return updates

    rules = plan([Mine, "median"], against=[Mine(1)], attacks=["ipm"]).study.rules
    assert rules == {"Mine+median": "Mine(faulty=2)+median", "Mine(faulty=1)": "Mine(faulty=1)+fedavg"}


def test_an_edit_of_the_rule_renames_only_its_runs(tmp_path):
    file = write(tmp_path / "r.py", "import fedwitness\nclass R(fedwitness.Aggregator): pass\n")
    planned = plan(f"{file}:R", against=["median"], attacks=["ipm"])

    def names():
        return [JobNamer(tmp_path).job({}, scenario).name for _, scenario in planned.runs]

    before = names()
    file.write_text(file.read_text() + "# Edited.\n")
    assert [old == new for old, new in zip(before, names(), strict=True)] == [False, False, True, True]


def made_up(folder, outcomes, *, higher_is_better=True, left_out=()):
    """Write the results of runs of one rule. `outcomes` gives each attack's runs, as scores or as what differs."""
    rows, attacks = [], [name for name in outcomes if name != "none"]
    for attack, runs in outcomes.items():
        for seed, outcome in enumerate(runs):
            given = outcome if isinstance(outcome, dict) else {"score": outcome}
            summary = {"status": "completed", "metric": "m", "score": 0.99, "loss": 1.0, "privacy": None} | given
            write(folder / (run := f"{attack}{seed}") / "summary.json", json.dumps(summary))
            write(folder / run / "metrics.csv", f"round,loss\n1,{summary['loss'] or 'nan'}\n")
            truth = {"attacks": [{"name": attack, "acted": given.get("acted", True)}]}
            write(folder / run / "truth.json", json.dumps(truth))
            rows.append(read_row(folder, run, {"rule": "<r>", "attack": attack, "skew": "iid", "seed": seed}, None))
    labels = {"rule": ["<r>"], "attack": list(outcomes), "skew": ["iid"], "seed": [0, 1]}
    study = Study(
        metric="m",
        higher_is_better=higher_is_better,
        clients=5,
        attackers=1,
        rounds=1,
        rules={"<r>": "<r>"},
        attacks=dict.fromkeys(attacks, ""),
        measuring=attacks,
        left_out=list(left_out),
        notes=[],
        keeps_runs=False,
    )
    return write_study_results(folder, labels, rows, study), labels


def test_the_worst_is_of_the_means_and_goes_by_the_metrics_direction(tmp_path):
    outcomes = {"none": [0.1, 0.2], "a": [0.2, 1.0], "b": [0.4, 0.6]}
    (worst,) = made_up(tmp_path, outcomes)[0].worst
    assert (worst["worst_attack"], worst["worst"], worst["worst_caveat"]) == ("b", 0.5, False)
    assert (worst["worst_deviation"], worst["no_attack"]) == pytest.approx((statistics.stdev([0.4, 0.6]), 0.15))
    assert made_up(tmp_path, outcomes, higher_is_better=False)[0].worst[0]["worst_attack"] == "a"


@pytest.mark.parametrize(
    ("runs", "shown", "attack", "problem"),
    [
        ([0.9, {"loss": None}], "diverged", "b", "diverged"),
        ([0.9, {"status": "failed", "error": "boom"}], "failed", "b", "failed"),
        ([0.9, {"status": "interrupted"}], "not run", "b", "not run"),
        ([0.3, {"acted": False}], "0.300*", "b", "never acted"),
        ([{"acted": False, "score": 0.1}] * 2, "0.500 ± 0.000*", "a", "never acted"),
        ([0.9, {"warnings": ["Rounds that left the model unchanged: 1."]}], "0.500 ± 0.000*", "a", "warning"),
    ],
)
def test_a_run_that_is_no_measurement_never_passes_for_a_good_one(tmp_path, runs, shown, attack, problem):
    result, _ = made_up(tmp_path, {"none": [0.9, 0.9], "a": [0.5, 0.5], "b": runs})
    assert result.tables[0].rows == [["iid", "<r>", "0.900 ± 0.000", shown, attack]]
    assert result.problems[-1]["run"] == "b1" and result.tables[-1].rows[0][:2] == [problem, "<r>"]


def test_each_backdoor_has_its_own_floor_and_a_refused_pair_shows(tmp_path):
    def runs(**metrics):
        return [{"metrics": metrics}] * 2

    outcomes = {"none": runs(backdoor_success=0.01, backdoor_success_next=0.2), "a": runs(backdoor_success=0.3)}
    outcomes |= {"other": runs(), "b": runs(backdoor_success=0.7), "c": []}
    result, labels = made_up(tmp_path, outcomes, left_out=[LeftOut(rule="<r>", attack="c", reason="why")])
    assert result.tables[1].rows == [["iid", "<r>", "0.200 ± 0.000", "0.700 ± 0.000", "b", "0.990 ± 0.000"]]
    assert result.tables[2].rows == [["c against <r>", "why"]] and result.worst[0]["worst_caveat"]
    maps = {plot.name: plot for plot in page_values(tmp_path, labels, result.rows, (), (), study=result.study)["plots"]}
    assert [row[0].text for row in maps["score-by-attack-1"].squares] == [*["0.990"] * 4, "refused"]
    assert b"no attacker: 0.200" in maps["worst-backdoor"].render("svg")

    # A backdoor that gives no figure without an attacker must not get the floor of the next.
    rows = made_up(tmp_path, outcomes | {"none": runs(backdoor_success=0.2)})[0].by_attack
    assert (rows[1]["attack"], rows[1]["backdoor_floor_state"]) == ("a", "not measured")

    # With no run of the first backdoor, the columns of the floors cannot be told apart.
    (worst,) = made_up(tmp_path, outcomes | {"a": [{"status": "failed"}] * 2})[0].worst
    assert (worst["backdoor"], worst["backdoor_success_state"], worst["backdoor_floor"]) == ("a", "failed", None)
    assert read_json(tmp_path / "worst_case.json")["by_attack"][3]["backdoor_floor_state"] == "not measured"

    plan = StoredPlan(labels, {"x": {"seed": 0, "extra": {1: 2}}, "y": {"seed": 1, "extra": {1: 2}}}, result.study)
    write_plan(tmp_path / "sweep.yaml", plan)
    assert read_plan(tmp_path / "sweep.yaml") == plan


def test_the_scale_of_an_error_that_blew_up_has_plain_numbers(tmp_path):
    result, labels = made_up(tmp_path, {"none": [20, 20], "a": [2000, 2000]}, higher_is_better=False)
    drawing = page_values(tmp_path, labels, result.rows, (), (), study=result.study)["plots"][0].render("svg")
    assert b">1000<" in drawing and b"mathdefault" not in drawing


def test_the_documented_example_runs_and_resumes(tmp_path):
    follow("docs/worst-case.md", tmp_path)
    out = tmp_path / "runs/worst"
    with (out / "worst_case.csv").open() as file:
        mine, mean = csv.DictReader(file)
    assert float(mean["worst"]) < 0.3 < 0.5 < float(mine["worst"])
    scores = [read_json(path)["accuracy"] for path in out.glob("DropLong_ipm_*/summary.json")]
    assert (len(scores), float(mine["worst"])) == (2, statistics.fmean(scores))
    assert {"worst.svg", "worst.png", "worst.pdf"} < {path.name for path in (tmp_path / "figures").iterdir()}
    assert "The worst case of DropLong" in (out / "report.html").read_text() and not list(out.rglob("*.safetensors"))

    times = {path: path.stat().st_mtime_ns for path in out.glob("*/summary.json")}
    assert fedwitness.resume(out).worst == read_json(out / "worst_case.json")["worst"]
    assert times == {path: path.stat().st_mtime_ns for path in out.glob("*/summary.json")}

    def look_and_interrupt(*_):
        seen.extend(row["worst_state"] for row in read_json(out / "worst_case.json")["worst"])
        raise KeyboardInterrupt

    # After an edit, the rule's old figures are gone before any run starts.
    rule, seen = tmp_path / "my_rule.py", []
    rule.write_text(rule.read_text() + "# Edited.\n")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(stored_plan(out), out, None, look_and_interrupt)
    assert seen == ["not run", "measured"] and not (out / "report.html").exists()
