"""Replays each client of 100 varied clean runs: python -m scripts.honest_replays OUT --heart DIR --dbpedia DIR

Each client discloses. The audit replays them all twice: with this machine's CPU kernels, and with the plainest ones.
The script goes on where it stopped. It exits with 1 if either audit has a proof, or the first does not clear a client.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import fedwitness
from fedwitness.scenarios.schema import cores
from scripts.replays.scenarios import PLUG_INS, Scenario, Sources, cut_images, drawn_scenarios, history_of, task_of

OTHER_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
_MOST_DRAWS = 1000


def train(scenario: Scenario, history: str, folder: Path) -> fedwitness.RunResult:
    if history == "resumed":
        crash = {"name": f"{PLUG_INS}:CrashOnce", "marker": str(folder / "crashed")}
        with suppress(fedwitness.RunFailed):
            fedwitness.run(scenario | {"metrics": [crash]}, folder / "run")
        return fedwitness.resume(folder / "run")
    result = fedwitness.run(scenario, folder / "run")
    if history == "unbroken":
        return result
    with fedwitness.debug(result, result.folder / "scenario.yaml") as debugger:
        debugger.goto(2)
        debugger.remove(*[f"client-{n}" for n in range(3, scenario["clients"]["count"])][:1])
        return debugger.restart(out=folder / "repair")


def make_run(sources: Sources, folder: Path) -> dict[str, Any]:
    """Run the first scenario of the folder's seed that is not refused, and have each client disclose."""
    seed, refusal = int(folder.name), None
    for scenario in islice(drawn_scenarios(seed, sources), _MOST_DRAWS):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            result = train(scenario, history_of(seed), folder)
        except fedwitness.InputError as error:
            if (folder / "run" / "ledger").exists():
                raise
            refusal = error
            continue
        files = {f"client-{n}": str(folder / f"client-{n}.disclosure") for n in range(scenario["clients"]["count"])}
        for client, file in files.items():
            fedwitness.disclose(result.folder, client, file)
        history = {"resumed": "resumed_in" in result.summary, "repaired": "parent" in result.summary}
        return {"scenario": scenario, "run": str(result.folder), "disclosures": files} | history
    raise RuntimeError(f"every scenario of seed {seed} was refused") from refusal


def replay(folder: Path) -> dict[str, Any]:
    made = json.loads((folder / "made.json").read_text())
    files, model = list(made["disclosures"].values()), made["scenario"].get("model")
    return fedwitness.audit(made["run"], disclosures=files, model=model).as_json()


def once(step: Callable[[Path], dict[str, Any]], name: str, folder: Path) -> dict[str, Any]:
    """Return the step's result, which is kept in the folder under that name."""
    if not (file := folder / f"{name}.json").exists():
        file.write_text(json.dumps(step(folder)))
    return dict(json.loads(file.read_text()))


def traits(made: dict[str, Any]) -> Iterable[str]:
    """Name what a run has, so that the counts show what was covered."""
    scenario = made["scenario"]
    clients, seed = scenario["clients"], scenario["seed"]
    yield from (task_of(seed), scenario["algorithm"], clients.get("optimizer", "sgd"))
    yield from (entry if isinstance(entry, str) else entry["name"] for entry in scenario["defenses"])
    yield from (key for key in ("momentum", "steps", "weight_decay", "augment") if clients.get(key))
    has = {
        "a schedule": clients["schedule"] != "constant",
        "partial cohorts": (clients["per_round"] or clients["count"]) < clients["count"],
        "unavailable clients": clients["availability"] < 1,
        "secure aggregation": scenario["secure_aggregation"],
        "several workers": scenario["workers"] > 1,
        "resumed": made["resumed"],
        "repaired": made["repaired"],
    }
    yield from (name for name, has_it in has.items() if has_it)


def show(title: str, runs: list[dict[str, Any]], reports: list[dict[str, Any]], must_clear: bool) -> bool:
    """Print the counts of one audit of all runs, and each failure. Returns whether there is none."""
    failures, clients, cleared, proofs = [], 0, 0, 0
    for made, report in zip(runs, reports, strict=True):
        clients, cleared = clients + len(made["disclosures"]), cleared + len(report["cleared"])
        found = [finding for finding in report["findings"] if finding["kind"] == "proof"]
        proofs += len(found)
        failures += [f"{made['run']}: {finding['code']}: {finding['message']}" for finding in found]
        for client in sorted(made["disclosures"].keys() - report["cleared"]) if must_clear else ():
            why = (entry["message"] for entry in report["unchecked"] if entry["node_id"] in (client, None))
            failures.append(f"{made['run']}: {client} is not cleared. {next(why, '')}")
    print(*failures, f"{title}: {cleared} of {clients} clients are cleared, and there are {proofs} proofs.", sep="\n")
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--heart", type=Path, required=True, help="the folder of UCI's four processed.*.data files")
    parser.add_argument("--dbpedia", type=Path, required=True, help="a folder with train.csv and test.csv")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100], metavar=("FIRST", "END"))
    parser.add_argument("--jobs", type=int, default=cores())
    options = parser.parse_args()
    (out := options.out.absolute()).mkdir(parents=True, exist_ok=True)
    sources = Sources(cut_images(out / "images.npz"), options.heart.absolute(), options.dbpedia.absolute())
    folders = [out / str(seed) for seed in range(*options.seeds)]

    def for_each(step: Callable[[Path], dict[str, Any]], name: str) -> list[dict[str, Any]]:
        # New interpreters, since the libraries choose their kernels as they load.
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            return list(pool.map(partial(once, step, name), folders))

    runs = for_each(partial(make_run, sources), "made")
    counts = Counter(trait for made in runs for trait in traits(made))
    print(f"{len(runs)} runs: {', '.join(f'{count} {trait}' for trait, count in sorted(counts.items()))}.")
    is_sound = show("With the same kernels", runs, for_each(replay, "same-kernels"), must_clear=True)
    os.environ.update(OTHER_KERNELS)
    is_sound &= show("With other kernels", runs, for_each(replay, "other-kernels"), must_clear=False)
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
