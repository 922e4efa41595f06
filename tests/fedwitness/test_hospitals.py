"""The example of docs/data.md: UCI's four heart disease files, as they come."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fedwitness
from fedwitness.fl_nodes.data.samples import split_rows
from fedwitness.fl_nodes.events import DataRead
from fedwitness.terminal.live import RunDisplay
from tests.support.running import DATA, ROOT, cli, needs_data, read_json, write

PAGE = (ROOT / "docs" / "data.md").read_text()


@needs_data
@pytest.mark.parametrize("has_categories", [True, False])
def test_each_hospital_is_a_client_and_the_model_scores_raw_rows(tmp_path, has_categories):
    shutil.copytree(DATA / "heart", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    scenario = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    write(tmp_path / "s.yaml", scenario if has_categories else re.sub(r".*categorical.*\n", "", scenario))
    said = cli("run", "s.yaml", "--out", "run", cwd=tmp_path).stderr
    summary = read_json(tmp_path / "run" / "summary.json")
    assert summary["accuracy"] >= 0.75
    assert said.count("611 in ca") == 1 and "611 in ca" in summary["data_notes"][0]
    trained = {r["node_id"]: r["num_samples"] for r in fedwitness.ledger(tmp_path / "run", 1) if r["role"] == "local"}
    assert [trained[f"client-{n}"] for n in range(4)] == [242, 236, 98, 160]  # 736 of 303 + 294 + 123 + 200

    pytest.importorskip("onnx")
    model = fedwitness.export(tmp_path / "run", tmp_path / "model", onnx=True)
    patient = "63,1,4,145,233,?,?,108,1,2.3,?,?,?"
    expected = fedwitness.predict(model, write(tmp_path / "new.csv", patient)).probabilities[0]
    (recipe,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL)
    done = subprocess.run([sys.executable, "-c", recipe], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert list(map(float, re.findall(r"0\.\d+", done.stdout))) == pytest.approx(expected, abs=1e-5)


def test_the_notes_are_shown_once_though_a_replaced_worker_has_the_data_read_again(capsys):
    display = RunDisplay()
    for _ in range(2):
        display(DataRead(notes=["Left out 1 row with no label."]))
    assert capsys.readouterr().err == "data: Left out 1 row with no label.\n"


def test_a_test_row_of_several_files_is_one_of_its_own_file_too():
    counts = [303, 294, 123, 200, 7, 2]
    starts = np.cumsum([0, *counts])
    alone = {start + row for start, count in zip(starts, counts, strict=False) for row in split_rows([count], 0.2)[1]}
    together = split_rows(counts, 0.2)[1]
    assert set(together) <= alone and len(together) in (185, 186)
