"""What `explore` costs a run, and how it copes with a large history: python -m scripts.benchmark_explore

Run it on an idle machine, from the repository's root. It needs the extra `test`, and Chromium for `size`.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import requests

import fedwitness
from fedwitness.reporting.run_page import write_run_page
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics
from scripts.benchmarks.measuring import FEDWITNESS, Job, run_command
from tests.support.browser import DESKTOP, PHONE, Page, chromium
from tests.support.large_history import as_the_ledger_of, digest, made_up


@contextmanager
def exploring(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    """Start the command in a session of its own, as from another terminal."""
    command = [*FEDWITNESS, "explore", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True, cwd=folder) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[1], psutil.Process(process.pid).children()[0]
        finally:
            process.terminate()


def watch(url: str, run: Job, folder: RunFolder) -> list[int]:
    """Ask for news as an open page does, until the run ends. Returns how many rounds it was behind each time."""
    asked: dict[str, Any] = {}
    shown, behind = 0, []
    with requests.Session() as session:
        session.trust_env = False
        while run.is_running:
            news = session.get(f"{url}news", params=asked).json()
            asked = {"edition": news["edition"], "after": news["version"]}
            shown = max([shown, *(item["rounds"] for key, item in news["items"].items() if key.startswith("task/"))])
            if folder.metrics.exists():
                behind.append(max(0, folder.metrics.read_bytes().count(b"\n") - 1 - shown))
            time.sleep(news["wait"] / 1000)
    return behind


def timed_run(scenario: dict[str, Any], is_watched: bool) -> tuple[float, str]:
    """Return the seconds of a run's rounds, and what watching it took. `explore` starts once there is a folder."""
    with tempfile.TemporaryDirectory() as place, Job(run_command(scenario, out := Path(place, "run"))) as run:
        folder, said = RunFolder(out), ""
        while is_watched and run.is_running and not folder.scenario.exists():
            time.sleep(0.02)
        if is_watched:
            with exploring(out) as (url, process):
                started, at_start = time.monotonic(), sum(process.cpu_times()[:2])
                behind = watch(url, run, folder) or [0]
                share = (sum(process.cpu_times()[:2]) - at_start) / (time.monotonic() - started)
            said = f"explore took {at_start:.1f} s of CPU to start and then {share:.1%} of a core; "
            said += f"the page was {statistics.median(behind):g} rounds behind, and at most {max(behind)}"
        run.wait()
        return sum(row["seconds"] or 0 for row in read_metrics(folder).values()), said


def slowdown(options: argparse.Namespace) -> None:
    clients = {"count": 100, "per_round": 10, "epochs": options.epochs}
    data = {"name": "fashion-mnist", "path": options.fashion_mnist, "samples_per_client": 600}
    scenario = {"rounds": options.run_rounds, "data": data, "clients": clients, "report": False}
    print(f"Slowdown of {json.dumps(scenario)}")
    ratios = []
    for pair in range(options.pairs):
        timed = {is_watched: timed_run(scenario, is_watched) for is_watched in (bool(pair % 2), not pair % 2)}
        ratios.append(timed[True][0] / timed[False][0] - 1)
        print(f"  alone {timed[False][0]:.2f} s, watched {timed[True][0]:.2f} s: {ratios[-1]:+.1%}. {timed[True][1]}")
    print(f"  median {statistics.median(ratios):+.1%}, from {min(ratios):+.1%} to {max(ratios):+.1%}. The bar is +2%.")


def seconds(job: Callable[[], object]) -> str:
    started = time.perf_counter()
    job()
    return f"{time.perf_counter() - started:.2f} s"


def use(page: Page, where: str | Path, clients: int, rounds: int) -> None:
    """Time what a reader does, from the action until the page has drawn its result."""
    last = digest(rounds * (clients + 1))
    actions: dict[str, Callable[[], object]] = {
        "open": lambda: page.open(where),
        "grid": lambda: page.go("#/clients"),
        "a cell": lambda: page.go(f"#/clients?zoom=1&node=client-{clients - 1}&round={rounds}"),
        "ledger": lambda: page.go("#/ledger"),
        "search by name": lambda: page.search(f"client-{clients - 1} round {rounds}")[0],
        "a record": lambda: page.click("#records a").fields()["sha256"],
        "search by digest": lambda: page.search(last)[0],
    }
    for name, size in ("desktop", DESKTOP), ("phone", PHONE):
        page.resize(size)
        print(f"  {name}: " + ", ".join(f"{action} {seconds(job)}" for action, job in actions.items()))


def size(options: argparse.Namespace) -> None:
    names = [f"client-{n}" for n in range(options.clients)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        page = Page(stack.enter_context(chromium(folder)), folder)
        page.browser.set_script_timeout(600)
        print(f"explore, on a made-up history of {options.clients:,} clients in {options.rounds} rounds, with no audit")
        with as_the_ledger_of(folder, names, options.rounds), fedwitness.explore(folder) as explorer:
            started = time.process_time()
            print(f"  the first view takes {seconds(lambda: page.open(explorer.url))}")
            while "Checking" in page.text("#progress"):
                time.sleep(0.5)
            memory = psutil.Process().memory_info().rss / 1e6
            print(f"  reading it all takes {time.process_time() - started:.0f} s of CPU, and {memory:,.0f} MB")
            use(page, explorer.url, options.clients, options.rounds)
            page.browser.get("about:blank")
        history = made_up(folder, names, options.rounds)
        print(f"report.html: written in {seconds(lambda: write_run_page(*history))}", end="")
        print(f", {RunFolder(folder).report.stat().st_size / 1e6:.0f} MB")
        use(page, RunFolder(folder).report, options.clients, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["slowdown", "size"])
    parser.add_argument("--fashion-mnist", default="/usr/share/datasets/fashion-mnist", metavar="FOLDER")
    for name, default in {"pairs": 5, "run-rounds": 200, "epochs": 1, "clients": 1000, "rounds": 300}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    for part in slowdown, size:
        if options.only in (None, part.__name__):
            part(options)


if __name__ == "__main__":
    main()
