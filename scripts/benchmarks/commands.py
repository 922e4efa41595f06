"""Times the commands that read a run, as shares of the run that made their input: python scripts/benchmarks/commands.py

Times are CPU seconds, of all processes. Each run has no closing audit and no page. Each command has a new process, and
so pays for its imports. The same work is then timed through the Python API, with the imports done.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from measuring import FEDWITNESS, run_command, seconds_of
from workloads import wide_model

import fedwitness


def scenario(rounds: int, units: int, clients: dict[str, int], **more: Any) -> dict[str, Any]:
    """Return a run that trains on few samples, so that the records and files decide its cost."""
    data = {"name": "mnist-sample", "samples_per_client": 16}
    return {"rounds": rounds, "data": data, "model": wide_model(units), "clients": clients, "report": False, **more}


RUNS = {
    "2 rounds of 2 clients": {"rounds": 2, "report": False},
    "200 rounds of 5 clients": scenario(200, 8, {"count": 20, "per_round": 5}, server={"evaluate_every": 10}),
    "3 rounds of 300 clients": scenario(3, 8, {"count": 300}),
    "Krum, 3 rounds of 60 clients": scenario(3, 128, {"count": 60}, server={"aggregator": "krum"}),
    "Secure, 3 rounds of 40 clients": scenario(3, 8, {"count": 40}, secure_aggregation=True),
    "10 million parameters, 2 rounds of 4 clients": scenario(2, 12_600, {"count": 4}),
}


def step_through(run: Path) -> None:
    """Do what `debug -c continue` does: visit every round, and get the last one's findings."""
    with fedwitness.debug(run) as debugger:
        debugger.cont()
        debugger.here.findings  # noqa: B018


def jobs(run: Path, evidence: Path) -> dict[str, tuple[list[object], Callable[[], object]]]:
    """Return each command's options, and the call that does the same."""
    return {
        "audit": ([], partial(fedwitness.audit, run)),
        "ledger": ([], partial(fedwitness.ledger, run)),
        "localize": ([], partial(fedwitness.localize, run)),
        "report": ([], partial(fedwitness.report, run)),
        "debug": (["-c", "continue"], partial(step_through, run)),
        "evidence": (["--out", evidence], partial(fedwitness.evidence, run, evidence)),
    }


def cpu_seconds(work: Callable[[], object]) -> float:
    start = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - start


def time_commands(settings: dict[str, Any], folder: Path) -> list[str]:
    """Make a run in the folder, and return its row of the table."""
    run, evidence = folder / "run", folder / "evidence"
    whole = cpu_seconds(partial(seconds_of, run_command(settings, run)))
    row = [f"{whole:.1f} s"]
    for command, (options, call) in jobs(run, evidence).items():
        if command == "localize" and settings.get("secure_aggregation"):
            row.append("-")  # It needs the updates that the run hides.
            continue
        seconds = []
        for work in partial(seconds_of, [*FEDWITNESS, command, run, *options]), call, call:  # The first call imports.
            seconds.append(cpu_seconds(work))
            shutil.rmtree(evidence, ignore_errors=True)
        row.append(f"{seconds[0] / whole:.3f} ({seconds[-1] / whole:.3f})")
    return row


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # As the commands have it. NumPy reads it when the first call imports it.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="append", choices=RUNS, help="Only this input.")
    names, columns = parser.parse_args().run or RUNS, [f"`{command}`" for command in jobs(Path(), Path())]
    print("The command's CPU time ÷ the run's, and in brackets the Python function's.\n")
    print(f"| Input | The run | {' | '.join(columns)} |\n|---|---|{'---|' * len(columns)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {' | '.join(time_commands(RUNS[name], Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
