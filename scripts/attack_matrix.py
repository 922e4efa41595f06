"""Every attack against the default settings, and 20 clean runs: python -m scripts.attack_matrix OUT [--secure]

Each outcome is read from a run's public files and its truth.json. It goes on where it stopped, and exits with 1 if
an attack on the protocol or on traffic is harmful and unseen, an honest node gets a proof, or two clean runs get a
suspicion. Under secure aggregation no single update can be checked, so an unseen attack is listed and is no failure.
"""

import argparse
import csv
import json
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import fedwitness
from fedwitness.attacks.base import CLIENT_HOOKS, SERVER_HOOKS, overridden
from fedwitness.attacks.registry import ATTACKS
from fedwitness.attacks.secure_checks import why_unfit
from fedwitness.chaincode import records
from fedwitness.runs.entries import replay
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.stored_ledger import verified_blocks
from fedwitness.scenarios.schema import cores
from scripts import side_doors

Scenario = dict[str, Any]

BASE: Scenario = {
    "rounds": 6,
    "data": {"partition": {"name": "dirichlet", "alpha": 0.5}},
    "clients": {"count": 8},
    "server": {"fetch_timeout": 3},
    "metrics": ["class-accuracy"],
    "workers": 1,
    "report": False,
}
# These would not act within six rounds, or would wait out ten minutes in each.
_CHOOSING = {"clients": "all", "count": 2, "watch": 2}
_ENTRIES = {"nlafl": _CHOOSING, "ledger-nlafl": _CHOOSING}
_SHORT_ROUNDS = {"server": {"round_timeout": 6}}
_SETTINGS = {"eclipse": _SHORT_ROUNDS, "stale-gateway": _SHORT_ROUNDS}

SIDE_DOORS = list(side_doors.DOORS)
_OTHERS = {name: attack.__module__.split(".")[2] for name, attack in ATTACKS.items() if name not in SIDE_DOORS}
POISONING = [name for name, folder in _OTHERS.items() if folder in ("data", "model")]
ON_THE_EXCHANGE = [name for name, folder in _OTHERS.items() if folder in ("traffic", "ledger", "server")]
CLEAN_SPLITS = [
    {"partition": "iid"},
    {"partition": {"name": "dirichlet", "alpha": 0.5}},
    {"partition": {"name": "dirichlet", "alpha": 0.1}},
    {"partition": {"name": "shards", "per_client": 2}},
    {"partition": {"name": "target-class", "holders": 2}, "samples_per_client": 300},
]
_REJECTIONS = ("record-refused", "damaged", "wrong-digest", "too-large", *get_args(records.FileFault))


def attacked(name: str, entry: Scenario | None = None, **settings: Any) -> Scenario:
    attack = {"name": name, "clients": 2} | _ENTRIES.get(name, {}) | (entry or {})
    return BASE | _SETTINGS.get(name, {}) | settings | {"attacks": [attack]}


def through_door(name: str | None) -> Scenario:
    """Return a scenario whose model and clients leave each side door open."""
    scenario = side_doors.scenario("fedavg", name)
    return scenario | {"metrics": BASE["metrics"], "attacks": scenario["attacks"][:1]}


VARIANTS = {
    "`eavesdrop`, without TLS": attacked("eavesdrop", network={"tls": False}),
    "`replay`, without TLS": attacked("replay", network={"tls": False}),
    "`drop`, against `reroute`": attacked("drop", defenses=["reroute"]),
    "`inflate-samples`, not `at_join`": attacked("inflate-samples", {"at_join": False}),
    "`free-ride`, `std` 0.003": attacked("free-ride", {"std": 0.003}),
    "`copy-update`, `noise` 0.1": attacked("copy-update", {"noise": 0.1}),
    "`rewrite-history`, `cut` from round 4": attacked("rewrite-history", {"cut": True, "from_round": 4}),
}

SECURE: Scenario = {"secure_aggregation": True}
ON_SECURE_AGGREGATION = {
    f"`{name}`" + "".join(f", `{key}: {value}`" for key, value in entry.items()): attacked(
        name, {"clients": 1} | entry, **SECURE
    )
    for name, entries in {
        "false-sum": [{}, {"how": "omit"}, {"how": "double"}, {"tag": "false-sum"}],
        "isolate-client": [{}, {"how": "roster"}, {"how": "recover"}, {"how": "retry"}],
        "inconsistent-models": [{}, {"how": "settings"}],
        "bad-shares": [{}, {"how": "unreadable"}, {"how": "tag"}, {"how": "seed"}],
        "junk-vector": [{}, {"spread": 0.01}],
        "drop-out": [{}, {"at": "open"}],
    }.items()
    for entry in entries
}


def under_secure_aggregation() -> dict[str, Scenario]:
    """Return the other attacks that secure aggregation does not refuse. Colluders know only their own updates."""
    rows = {}
    for name in (*ON_THE_EXCHANGE, *POISONING, *SIDE_DOORS):
        entry = {"knowledge": "partial"} if ATTACKS[name]().sees_honest else {}
        if not why_unfit(ATTACKS[name](**entry), is_secure=True):
            rows[f"`{name}`"] = (through_door(name) if name in SIDE_DOORS else attacked(name, entry)) | SECURE
    return rows | {"`eavesdrop`, without TLS": VARIANTS["`eavesdrop`, without TLS"] | SECURE}


@dataclass(frozen=True)
class Result:
    outcome: str
    codes: list[str]
    harms: list[str]
    framed: set[str | None]
    bystanders: set[str | None]


def run(scenario: Scenario, folder: Path) -> Path:
    summary = folder / "summary.json"
    if not (summary.exists() and json.loads(summary.read_text())["status"] == "completed"):
        shutil.rmtree(folder, ignore_errors=True)
        fedwitness.run(scenario, folder)
    if stray := [warning for warning in json.loads(summary.read_text())["warnings"] if "no attack caused" in warning]:
        raise fedwitness.RunFailed(f"{folder} does not count. Delete it to run it again. {stray[0]}")
    return folder


def judge(folder: Path, clean: Path) -> Result:
    (truth,) = json.loads((folder / "truth.json").read_text())["attacks"]
    acts = [act for act in truth["acts"] if act["action"] not in ("read", "read-masked", "pick", "join")]
    if not (truth["acts"] if truth["name"] == "eavesdrop" else acts):
        raise ValueError(f"in {folder}, {truth['name']} never had its turn")
    attack = ATTACKS[truth["name"]]()
    guilty: set[str | None] = set(truth["clients"]) if overridden(attack, CLIENT_HOOKS) else set()
    guilty |= {"server"} if overridden(attack, SERVER_HOOKS) else set()
    guilty |= {None} if overridden(attack, ("attack_history",)) else set()
    chooses = attack.reaches_all or len(truth["clients"]) == BASE["clients"]["count"]
    touched = {act["node_id"] for act in acts} if chooses else set(truth["clients"])
    touched |= {act["node_id"] for act in acts if act["action"] == "exclude"}
    refused = {act["round_id"] for act in acts if act["action"] == "refused"}

    findings = fedwitness.audit(folder, folder / "checkpoint.json").findings
    proved = {finding.node_id for finding in findings if finding.kind == "proof"}
    suspected = {finding.node_id for finding in findings if finding.kind == "suspicion"}
    fates = _fates(folder)
    if proved & guilty:
        outcome = "proved"
    elif all(act["round_id"] in refused or _was_defeated(act, fates) for act in acts):
        outcome = "stopped"
    else:
        outcome = "suspected" if suspected & touched else "unseen"
    codes = list(dict.fromkeys(finding.code for finding in findings))
    return Result(outcome, codes, _harms(folder, clean, acts), proved - guilty, suspected - touched)


def _fates(folder: Path) -> dict[tuple[int, str], str]:
    """Return what became of each client in each round."""
    fates: dict[tuple[int, str], str] = {}
    for entry in replay(verified_blocks(RunFolder(folder)), None):
        match entry.transaction.record:
            case records.Decline() as decline:
                fates[decline.round_id, decline.node_id] = decline.reason
            case records.GlobalModel() as closing:
                for client, fate in (dict.fromkeys(closing.included, "included") | closing.excluded).items():
                    fates.setdefault((closing.round_id - 1, client), fate)
    return fates


def _was_defeated(act: dict[str, Any], fates: dict[tuple[int, str], str]) -> bool:
    """Whether what it forged was refused, or what it blocked arrived."""
    fate = fates.get((act["round_id"], act["node_id"]))
    return fate == "included" if act["action"] in ("drop", "reset") else fate in _REJECTIONS


def _harms(folder: Path, clean: Path, acts: list[dict[str, Any]]) -> list[str]:
    rows, clean_rows = _metrics(folder), _metrics(clean)
    last, clean_last, actions = rows[-1], clean_rows[-1], [act["action"] for act in acts]
    harms = []
    if _final_model(folder) != _final_model(clean):
        worst = min(last[name] - clean_last[name] for name in last if name.startswith("accuracy_"))
        harms += [f"accuracy {last['accuracy'] - clean_last['accuracy']:+.3f}", f"worst class {worst:+.2f}"]
    elif lie := last["reported_test_accuracy"] - clean_last["reported_test_accuracy"]:
        harms.append(f"reported accuracy {lie:+.3f}")
    if "backdoor_success" in last:
        harms.append(f"backdoor {last['backdoor_success']:.2f}")
    if lost := int(sum(row["excluded"] for row in rows)):
        harms.append(f"{lost} updates lost")
    if read := actions.count("recover"):
        harms.append(f"{read} models read")
    return harms + (["records erased"] if "history" in actions else [])


def _metrics(folder: Path) -> list[dict[str, float]]:
    with (folder / "metrics.csv").open() as file:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def _final_model(folder: Path) -> str:
    return str(json.loads((folder / "summary.json").read_text())["final_model"])


def _tables(is_secure: bool) -> dict[str, dict[str, Scenario]]:
    if is_secure:
        return {
            "On secure aggregation": ON_SECURE_AGGREGATION,
            "The other attacks under secure aggregation": under_secure_aggregation(),
        }
    return {
        "On the exchange and the protocol": {f"`{name}`": attacked(name) for name in ON_THE_EXCHANGE},
        "On data and updates": {f"`{name}`": attacked(name) for name in POISONING},
        "Through side doors": {f"`{name}`": through_door(name) for name in SIDE_DOORS},
        "With other settings": VARIANTS,
    }


def main(out: Path, is_secure: bool) -> bool:
    """Print the tables for plain tasks, or those for secure ones. Returns whether they meet the aims."""
    tables, settings = _tables(is_secure), SECURE if is_secure else {}
    scenarios = {"no attack": BASE | settings, "no door": through_door(None) | settings}
    cleans = {
        f"clean {seed}": BASE
        | {"seed": seed, "rounds": 10, "clients": {"count": 10}, "data": CLEAN_SPLITS[seed % len(CLEAN_SPLITS)]}
        for seed in range(0 if is_secure else 20)
    }
    scenarios |= cleans | {label: scenario for table in tables.values() for label, scenario in table.items()}
    paths = [out / "-".join(re.sub("[`,:]", "", label).split()) for label in scenarios]
    with ProcessPoolExecutor(cores()) as pool:
        folders = dict(zip(scenarios, pool.map(run, scenarios.values(), paths), strict=True))

    results = {
        label: judge(folders[label], folders["no door" if label.strip("`") in SIDE_DOORS else "no attack"])
        for table in tables.values()
        for label in table
    }
    for label in "no attack", "no door":
        print(f"With {label}, the accuracy is {_metrics(folders[label])[-1]['accuracy']:.3f}.")
    for title, table in tables.items():
        print(f"\n### {title}\n\n| Attack | Outcome | The audit's findings | Harm |\n|---|---|---|---|")
        for label in table:
            codes, harms = ", ".join(f"`{code}`" for code in results[label].codes), ", ".join(results[label].harms)
            print(f"| {label} | {results[label].outcome} | {codes} | {harms or 'none'} |")

    clean_findings = [fedwitness.audit(folders[label]).findings for label in cleans or ("no attack", "no door")]
    unseen = {label for label, result in results.items() if result.outcome == "unseen" and result.harms}
    missed = [name for name in ON_THE_EXCHANGE if f"`{name}`" in unseen]
    framed = sum(bool(result.framed) for result in results.values())
    framed += sum(any(finding.kind == "proof" for finding in findings) for findings in clean_findings)
    noisy = sum(map(bool, clean_findings))
    print(f"\nHarmful and unseen, on the exchange and the protocol: {', '.join(missed) or 'none'}.")
    print(f"Runs with a proof against an honest node: {framed}.")
    print(f"Clean runs with a suspicion: {noisy} of {len(clean_findings)}.")
    print(f"Suspicions of bystanders: {'; '.join(label for label in results if results[label].bystanders) or 'none'}.")
    return not (framed or noisy > 1 or (missed and not is_secure))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--secure", action="store_true", help="make the tables for secure aggregation")
    options = parser.parse_args()
    sys.exit(not main(options.out / "secure" if options.secure else options.out, options.secure))
