"""Every attack against the default settings, and an inquiry into each: python -m scripts.attack_matrix OUT [--secure]

It goes on where it stopped, and judges the runs in OUT anew. It exits with 1 if, after inquiry, a client's attack on
its update, its data or its figures is neither proved nor traced, a harmful attack is unseen, or an honest node has a
proof, or if two clean runs have a suspicion. `--only NAME...` makes just the rows with those attacks.
"""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedwitness.scenarios.schema import cores
from scripts.matrix.inquiry import inquire
from scripts.matrix.judging import Audited, Inquired, judge, judge_inquiry
from scripts.matrix.rows import Scenario, Table, clean_runs, plain_tables, secure_tables
from scripts.matrix.runs import folder_of, metrics, run


@dataclass(frozen=True)
class Row:
    folder: Path
    audited: Audited
    inquired: Inquired
    refusals: dict[str, str]


def without_attacks(scenario: Scenario) -> Scenario:
    return scenario | {"attacks": []}


def make_row(out: Path, scenario: Scenario) -> Row:
    folder, clean = (run(one, folder_of(one, out)) for one in (scenario, without_attacks(scenario)))
    audited, inquiry = judge(folder, clean), inquire(scenario, folder, clean)
    return Row(folder, audited, judge_inquiry(audited, inquiry), inquiry.refusals)


def harm(row: Row) -> str:
    truth = row.audited.truth
    return ", ".join(truth.harms + [f"{truth.read} models read"] * bool(truth.read)) or "none"


def print_tables(tables: dict[str, dict[str, Row]]) -> None:
    for title, rows in tables.items():
        print(f"\n## {title}\n\n| Attack | Outcome | The audit's findings | After inquiry | Harm |\n{'|---' * 5}|")
        for label, row in rows.items():
            codes, after = ", ".join(f"`{code}`" for code in row.audited.codes), "; ".join(row.inquired.outcomes)
            print(f"| {label} | {row.audited.outcome} | {codes} | {after or row.audited.outcome} | {harm(row)} |")
    print(f"\n## What was prevented\n\n| Attack | Prevented | Not prevented |\n{'|---' * 3}|")
    for label, row in (item for rows in tables.values() for item in rows.items()):
        if row.audited.outcome == "refused":
            print(f"| {label} | {', '.join(sorted(map(str, set(row.audited.truth.prevented))))} | {harm(row)} |")


def print_summary(attacked: list[Row], clean: list[Row]) -> bool:
    """Returns whether the rows meet the aims."""
    print()
    for title, rows in ("attacked", attacked), ("clean", clean):
        counts = Counter[str]()
        for row in rows:
            counts.update(row.inquired.honest)
        print(f"Honest clients in {len(rows)} {title} runs: {', '.join(f'{n} {name}' for name, n in counts.items())}.")
    noisy = sum(bool(row.audited.codes) for row in clean)
    print(f"Clean runs with a finding: {noisy}.")
    for row in attacked + clean:
        honest = row.inquired.honest
        remarks = [f"MISSED: {miss}" for miss in row.inquired.misses]
        remarks += [f"MISSED: the plain audit has a proof against {node}" for node in row.audited.framed]
        remarks += [f"the bystander {node} is suspected" for node in row.audited.bystanders]
        if honest["cleared"] != honest["in all"] or honest["accused by trace"] or honest["blamed by witnesses"]:
            remarks.append(f"honest clients: {dict(+honest)}")
        remarks += [f"{what} was refused: {why}" for what, why in list(row.refusals.items())[:1]]
        for remark in remarks:
            print(f"{row.folder.name}: {remark}")
    return noisy <= 1 and not any(row.inquired.misses or row.audited.framed for row in attacked + clean)


def rows_with(names: list[str], tables: dict[str, Table]) -> dict[str, Table]:
    chosen = {
        title: {label: one for label, one in table.items() if any(entry["name"] in names for entry in one["attacks"])}
        for title, table in tables.items()
    }
    found = {entry["name"] for table in chosen.values() for one in table.values() for entry in one["attacks"]}
    if missing := set(names) - found:
        sys.exit(f"no row has the attack {min(missing)}")
    return {title: table for title, table in chosen.items() if table}


def main(out: Path, secure: bool, jobs: int, only: list[str] | None = None) -> bool:
    tables: dict[str, Table] = secure_tables() if secure else plain_tables()
    tables = rows_with(only, tables) if only else tables
    attacked = [scenario for table in tables.values() for scenario in table.values()]
    every_clean = map(without_attacks, attacked + ([] if secure or only else clean_runs()))
    clean = list({folder_of(scenario, out): scenario for scenario in every_clean}.values())
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        clean_rows = list(pool.map(partial(make_row, out), clean))  # First, as the other rows share these runs.
        rows = list(pool.map(partial(make_row, out), attacked))
    for scenario, row in zip(clean, clean_rows, strict=True):
        if "seed" not in scenario:
            print(f"{row.folder.name} has the accuracy {metrics(row.folder)[-1]['accuracy']:.3f}.")
    in_order = iter(rows)
    print_tables({title: {label: next(in_order) for label in table} for title, table in tables.items()})
    return print_summary(rows, clean_rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--secure", action="store_true", help="make the tables for secure aggregation")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="make only the rows with these attacks")
    parser.add_argument("--jobs", type=int, default=cores())
    sys.exit(not main(**vars(parser.parse_args())))
