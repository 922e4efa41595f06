"""Follows docs/tutorial-pilot.md in a shell, on UCI's four heart disease files."""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

import fedwitness
from fedwitness.network.fabric.plan import free_port
from tests.support.fabric import programs_or_skip
from tests.support.running import COMMAND, DATA, needs_data, read_json
from tests.test_docs import examples, save_named_examples, without_numbers

PAGE = "docs/tutorial-pilot.md"
WAIT = 600
pytestmark = needs_data


def follow(folder, *, on_fabric=False, swiss=lambda rows: rows, last_step=None):
    """Returns what the commands printed. Only the ports are not the page's."""
    pytest.importorskip("onnxruntime")
    shutil.copytree(DATA / "heart", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    file = folder / "processed.switzerland.data"
    file.write_text("".join(",".join(row) + "\n" for row in swiss(list(csv.reader(file.read_text().splitlines())))))
    save_named_examples(PAGE, folder)
    configs, *steps, fabric = examples(PAGE, "sh")
    subprocess.run(["bash", "-ec", configs], cwd=folder, check=True)
    ports = defaultdict(free_port)
    for config in folder.glob("*.yaml"):
        config.write_text(re.sub(r"(?<=127.0.0.1:)\d+", lambda port: str(ports[port[0]]), config.read_text()))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with (folder / "shell.log").open("w") as printed:
        script, keys = "".join([fabric] * on_fabric + steps[:last_step]), {"stdout": printed, "stderr": printed}
        shell = subprocess.Popen(["bash", "-ec", script], cwd=folder, env=os.environ | path, process_group=0, **keys)
    try:
        assert shell.wait(WAIT) == 0, "".join(log.read_text()[-2000:] for log in folder.glob("*.log"))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        if on_fabric:
            subprocess.run([*COMMAND, "network", "down"], cwd=folder, check=True, capture_output=True)
    return (folder / "shell.log").read_text()


def final_model(folder):
    return read_json(folder / "server" / "summary.json")["final_model"]


def column(file, name):
    with file.open() as stream:
        return [row[name] for row in csv.DictReader(stream)]


def check(folder, printed):
    shown = [line for block in examples(PAGE, "text") for line in block.splitlines() if line != "..."]
    assert [line for line in shown if without_numbers(line) not in without_numbers(printed)] == []
    tables = [folder / f"{name}-held-out.csv" for name in ("cleveland", "hungarian", "va")]
    is_ill = [label != "0" for table in tables for label in column(table, "num")]
    chances = list(map(float, column(folder / "predictions.csv", "probability_1")))
    ill, well = ([p for p, y in zip(chances, is_ill, strict=True) if y == side] for side in (True, False))
    assert sum((a > b) + (a == b) / 2 for a in ill for b in well) / (len(ill) * len(well)) >= 0.85
    assert column(folder / "onnx.csv", "prediction") == column(folder / "predictions.csv", "prediction")
    assert list(map(float, column(folder / "onnx.csv", "probability_1"))) == pytest.approx(chances, abs=1e-5)
    report = fedwitness.audit(folder / "va")
    first, second = report.tasks
    notes = {(note.task_id, note.code, note.node_id) for note in report.notes}
    assert {
        (first, "key-changed", "cleveland"),
        (first, "withdrawal", "switzerland"),
        (second, "withdrawn", None),
    } <= notes
    assert (report.verdict, report.findings) == ("valid", [])


def other_patients(rows):
    """Fewer and older, with the opposite diagnoses and a kind of chest pain that no other hospital knows."""
    return [[str(int(r[0]) + 9), r[1], "7", *r[3:-1], str(int(r[-1] == "0"))] for r in rows[:90]]


@pytest.mark.parametrize("ledger", ["embedded", "fabric"])
def test_the_pilot_ends_on_one_good_model_whatever_the_hospital_that_withdrew_had(ledger, tmp_path):
    if ledger == "fabric":
        programs_or_skip()
    real, other = tmp_path / "real", tmp_path / "other"
    check(real, follow(real, on_fabric=ledger == "fabric"))
    follow(other, swiss=other_patients, last_step=4)
    before = (read_json(folder / "server/private/tasks/1/task.json")["model"] for folder in (real, other))
    assert len({tuple(model["input_shape"]) for model in before}) == 2
    assert final_model(other) == final_model(real)
