"""How the cost of fedwitness grows with the clients of a round, the runs of a sweep, and the size of the model."""

import resource
import shutil
from pathlib import Path

from measuring import FEDWITNESS, peak_memory, run_command, seconds_of, spread, time_run
from tables import Tables
from workloads import mlp_with, wide_model

OPEN_FILES, TEN_TIMES_THE_CLIENTS = 1024, 11
# By the clients of a round. The shorter rounds are timed more often, to be as exact.
ROUNDS = {100: 8, 1000: 3}

SHORT_RUN = {"rounds": 3, "data": {"samples_per_client": 300}, "clients": {"count": 5}}
SWEPT, SWEEP_OF_ONE_RUN = {"server.aggregator": ["fedavg", "median", "krum"], "seed": list(range(8))}, 4

LARGE_RUN = {"rounds": 2, "data": {"samples_per_client": 64}, "clients": {"count": 4}, "report": False}
LARGE_UNITS, EMPTY_UNITS, MEMORY_BARS = 63_000, 16, {"run": 10, "audit": 4}
MODEL_MEBIBYTES = 4 * (795 * LARGE_UNITS + 10) / 2**20
# A copy of the model lasts for much longer than this.
_MEMORY_PAUSE = 0.02


def clients(data: str, repeats: int, tables: Tables, scratch: Path, *, may_raise_limit: bool) -> None:
    """With `may_raise_limit`, the hard limit on open files stays as it is, and only the soft one is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1] if may_raise_limit else OPEN_FILES
    limited, seconds = ["prlimit", f"--nofile={OPEN_FILES}:{hard}"], {count: [] for count in ROUNDS}
    for _ in range(repeats):
        for count, rounds in ROUNDS.items():
            settings = mlp_with(data, rounds=rounds, count=count, per_round=count, samples=60)
            seconds[count].append(time_run(settings, scratch / "run", limited).round.wall)
            shutil.rmtree(scratch / "run")
    few, many = seconds.values()
    columns = {f"A round of {count:,} clients, s": spread(values) for count, values in seconds.items()}
    tables.add({"Hard limit on open files": f"{hard:,}", **columns})
    name = f"A round of 1,000 clients ÷ one of 100, with {hard:,} open files"
    tables.add_ratio(name, _ratios(many, few), None if may_raise_limit else TEN_TIMES_THE_CLIENTS)


def sweep(repeats: int, tables: Tables, scratch: Path) -> None:
    one, all_runs = [], []
    for _ in range(repeats):
        for seconds, settings in (one, SHORT_RUN), (all_runs, SHORT_RUN | {"sweep": SWEPT}):
            seconds.append(seconds_of(run_command(settings, scratch / "run")))
            shutil.rmtree(scratch / "run")
    tables.add({"One short run, s": spread(one), "A sweep of 24, s": spread(all_runs)})
    tables.add_ratio("A sweep of 24 short runs ÷ one of them", _ratios(all_runs, one), SWEEP_OF_ONE_RUN)


def memory(repeats: int, tables: Tables, scratch: Path) -> None:
    def peaks(units: int) -> list[float]:
        commands = run_command(LARGE_RUN | {"model": wide_model(units)}, run), [*FEDWITNESS, "audit", run]
        found = [peak_memory(command, _MEMORY_PAUSE) for command in commands]
        shutil.rmtree(run)
        return found

    run = scratch / "run"
    empty_peaks, large_peaks = peaks(EMPTY_UNITS), zip(*(peaks(LARGE_UNITS) for _ in range(repeats)), strict=True)
    for (command, bar), empty, large in zip(MEMORY_BARS.items(), empty_peaks, large_peaks, strict=True):
        tables.add({"Peak memory, MiB": f"`{command}`", "Large model": spread(large, 0), "Tiny model": f"{empty:.0f}"})
        name = f"Peak memory of `{command}` ÷ the model"
        tables.add_ratio(name, [peak / MODEL_MEBIBYTES for peak in large], bar)
        tables.add_ratio(
            f"{name}, less that with a tiny model", [(peak - empty) / MODEL_MEBIBYTES for peak in large], bar
        )


def _ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]
