"""fedwitness and its peers take turns at one workload."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import agreement
from measuring import FEDWITNESS, Timing, emptied, peak_memory, run_command, seconds_of, spread, time_run
from peers import NAMES, Peers, Runner, export_plan
from plan import Plan, Results
from tables import Tables
from workloads import CHAOTIC, Settings

OURS = "fedwitness"
# The most that ours may take of a peer's time, by workload and peer.
ROUND_BARS = {
    "crowd": {"flower": 0.5, "flower-at-once": 0.5},
    "mlp": {"flower": 0.65},
    "cnn": {"flower": 0.85, "bare": 1.1},
    "resnet": {"flower": 0.85, "bare": 1.1},
    "wide": {"flower": 0.85},
    "deployed": {"flower": 0.5},
}
WHOLE_RUN_BARS = {"cnn": {"bare": 1.3, "flower": 0.4}, "mlp": {"bare": 2.5, "flower": 0.5}}
OF_FLOWERS_MEMORY, AUDIT_OF_CNN = 0.6, 0.2


class Contest:
    """Collects the timings of one workload. A peer's timing counts only if it has reached fedwitness's model."""

    def __init__(self, name: str, tables: Tables, scratch: Path, times_whole_run: bool = True) -> None:
        self.name, self._tables, self._scratch, self._times_whole_run = name, tables, scratch, times_whole_run
        self._timings: dict[str, list[Timing]] = {OURS: []}
        self._distances: dict[str, list[list[float]]] = {}

    def take_turns(
        self, ours: Callable[[], Timing], plan: Callable[[], Plan], peers: dict[str, tuple[Runner, int]], repeats: int
    ) -> None:
        """Run ours and then each peer, which has its own number of repeats. A peer that fails is not run again."""
        try:
            for repeat in range(repeats):
                os.sync()  # Or fedwitness's syncs would wait for the plan and the peers' models too.
                self._add(OURS, ours())
                for peer, (runner, most) in peers.items():
                    if len(self._timings.get(peer, ())) == repeat < most:
                        with self._tables.attempt(f"`{self.name}` on {NAMES[peer]}"):
                            timing = runner(plan(), results := self.new_results(plan()))
                            distances = agreement.check(plan(), results, is_chaotic=self.name in CHAOTIC)
                            self._distances.setdefault(peer, []).append(distances)
                            self._add(peer, timing)
        finally:
            self._report()

    def new_results(self, plan: Plan) -> Results:
        return Results(emptied(self._scratch / "results"), len(plan.rounds))

    def _add(self, who: str, timing: Timing) -> None:
        self._timings.setdefault(who, []).append(timing)
        figures = f"{timing.round.wall:.3f} s and {timing.round.cpu:.3f} CPU s a round, {timing.whole:.1f} s in all"
        print(f"{self.name}, {NAMES.get(who, who)}: {figures}", file=sys.stderr, flush=True)

    def _report(self) -> None:
        for who, timings in filter(lambda entry: entry[1], self._timings.items()):
            distances = map(max, zip(*self._distances.get(who, ()), strict=True))
            self._tables.add(
                {
                    "Workload": f"`{self.name}`",
                    "": NAMES.get(who, who),
                    "A round, s": spread([timing.round.wall for timing in timings], 3),
                    "Its CPU time, s": spread([timing.round.cpu for timing in timings], 2),
                    "Whole run, s": spread([timing.whole for timing in timings], 1) * self._times_whole_run,
                    "Distance, first and last round": ", ".join(f"{distance:.0e}" for distance in distances),
                }
            )
        self._compare("a round", ROUND_BARS, lambda timing: timing.round.wall)
        if self._times_whole_run:
            self._compare("whole run", WHOLE_RUN_BARS, lambda timing: timing.whole)

    def _compare(self, what: str, bars: dict[str, dict[str, float]], seconds: Callable[[Timing], float]) -> None:
        for peer in filter(self._timings.get, NAMES):
            pairs = zip(self._timings[OURS], self._timings[peer], strict=False)
            ratios = [seconds(ours) / seconds(theirs) for ours, theirs in pairs]
            self._tables.add_ratio(f"`{self.name}`, {what} ÷ {NAMES[peer]}", ratios, bars.get(self.name, {}).get(peer))


def simulated(
    name: str,
    settings: Settings,
    peers: Peers,
    repeats: dict[str, int],
    with_memory: bool,
    tables: Tables,
    scratch: Path,
) -> None:
    """Compare a workload's simulations. `repeats` has a number for `OURS` and for each peer that takes part."""
    contest, run, audits = Contest(name, tables, scratch), scratch / "run", []

    def ours() -> Timing:
        shutil.rmtree(run, ignore_errors=True)
        timing = time_run(settings, run)
        if name == "cnn":
            audits.append(seconds_of([*FEDWITNESS, "audit", run]) / timing.whole)
        return timing

    plan = cache(lambda: export_plan(run, scratch / "plan"))
    runners = {peer: (peers.runner(peer), count) for peer, count in repeats.items() if peer != OURS}
    contest.take_turns(ours, plan, runners, repeats[OURS])
    if audits:
        tables.add_ratio("`fedwitness audit` ÷ the `cnn` run", audits, AUDIT_OF_CNN)
    if with_memory:
        memory = {OURS: peak_memory(run_command(settings, scratch / "memory"))}
        memory |= {peer: peak_memory(peers.command(peer, plan(), contest.new_results(plan()))) for peer in runners}
        for who, mebibytes in memory.items():
            tables.add({"Workload": f"`{name}`", "": NAMES.get(who, who), "Memory, MiB": f"{mebibytes:.0f}"})
        if "flower" in memory:
            bar = OF_FLOWERS_MEMORY if name in WHOLE_RUN_BARS else None
            tables.add_ratio(f"`{name}`, memory ÷ Flower", [memory[OURS] / memory["flower"]], bar)
