"""What scripts/benchmark runs: fedwitness against its peers, and against itself at other sizes."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import growth
from contest import OURS, simulated
from peers import IN_FLIGHT, NAMES, Peers
from silos import deployed
from tables import Tables
from workloads import DATA_SETS, scenario

#: Each part, with the data set that it needs.
PARTS = DATA_SETS | dict.fromkeys(["deployed", "clients", "clients-more-files"], "fashion-mnist")
PARTS |= dict.fromkeys(["sweep", "memory"])


def run_part(part: str, options: argparse.Namespace, tables: Tables, scratch: Path) -> None:
    peers, data = Peers(options.environment), PARTS[part] and getattr(options, PARTS[part])
    repeats = 1 if part in options.once else options.repeats

    def repeats_of(candidates: Iterable[str]) -> dict[str, int]:
        """Return how often each of these peers runs, if it was asked for and can."""
        found = {}
        for peer in (peer for peer in candidates if peer in (options.peer or NAMES) and not options.alone):
            if why := peers.why_not(peer, part):
                tables.note(f"Skipped `{part}` on {NAMES[peer]}: {why}.")
            else:
                found[peer] = 1 if peer in options.once else repeats
        return found

    if PARTS[part] and not data:
        tables.note(f"Skipped `{part}`: give --{PARTS[part]}.")
    elif part in DATA_SETS:
        settings = scenario(part, data) | ({"rounds": options.rounds} if options.rounds else {})
        is_crowded = settings["clients"].get("per_round", 0) > IN_FLIGHT
        candidates = [peer for peer in NAMES if is_crowded or peer != "flower-at-once"]
        simulated(part, settings, peers, {OURS: repeats} | repeats_of(candidates), options.memory, tables, scratch)
    elif part == "deployed":
        deployed(data, peers, repeats, repeats_of(["flower"]).get("flower", 0), tables, scratch)
    elif part == "sweep":
        growth.sweep(repeats, tables, scratch)
    elif part == "memory":
        growth.memory(repeats, tables, scratch)
    else:
        growth.clients(data, repeats, tables, scratch, may_raise_limit=part == "clients-more-files")


def existing(path: str) -> str:
    if not Path(path).exists():
        raise argparse.ArgumentTypeError(f"there is no {path}")
    return str(Path(path).absolute())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description="docs/speed.md gives the method.")
    add = parser.add_argument
    add("--environment", type=Path, help=argparse.SUPPRESS)
    add("fashion-mnist", type=existing, help="a folder with the files of Fashion-MNIST")
    add("--cifar10", type=existing, metavar="PATH", help="CIFAR-10, as `data.path` takes it, for resnet")
    add("--dbpedia", type=existing, metavar="PATH", help="a folder with DBPedia's train.csv and test.csv, for lora")
    add("--part", choices=PARTS, nargs="+", action="extend", help="what to measure (all)")
    add("--peer", choices=NAMES, nargs="+", action="extend", help="whom to compare with (all)")
    add("--alone", action="store_true", help="run no peer")
    add("--repeats", type=int, default=3, help="how often each contender runs (3)")
    add("--once", choices=[*PARTS, *NAMES], nargs="+", action="extend", default=[], help="parts and peers to run once")
    add("--rounds", type=int, help="another number of rounds for the workloads, from 2")
    add("--memory", action="store_true", help="also take each contender's memory, in a further run")
    options = parser.parse_args()
    if options.repeats < 1 or (options.rounds is not None and options.rounds < 2):
        parser.error("it takes at least 1 repeat, and at least 2 rounds")
    return options


def main() -> None:
    options, tables = parse_options(), Tables()
    try:
        for part in options.part or PARTS:
            started = time.monotonic()
            with tables.attempt(f"`{part}`"), tempfile.TemporaryDirectory() as scratch:
                run_part(part, options, tables, Path(scratch))
            print(f"{part} took {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    finally:
        tables.print()
    sys.exit(tables.has_failed)


if __name__ == "__main__":
    main()
