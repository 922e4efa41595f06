"""The report, the commands and the debugger under an objective that is not judged by accuracy."""

import csv
import json
import re

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fedwitness
from fedwitness.terminal.cli import app
from tests.support.in_process import play


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    """A regression that starts from an earlier run, with clients that are sometimes unavailable."""
    folder = tmp_path_factory.mktemp("prices")
    x = np.random.default_rng(0).normal(size=(400, 2))
    np.savetxt(folder / "t.csv", np.c_[x, x @ [900, -400]], delimiter=",", header="a,b,label", comments="")
    keys = {"objective": "regression", "data": {"name": "csv", "path": folder / "t.csv"}}
    (first := folder / "first").mkdir()
    play(first, **keys, rounds=1)
    keys |= {"rounds": 3, "start_from": first, "workers": 1, "clients": {"count": 5, "availability": 0.7}}
    return fedwitness.run(keys | {"algorithm": "scaffold"}, folder / "run")


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_report(prices, tmp_path):
    page = fedwitness.report(prices, tmp_path / "page.html", tmp_path).read_text()
    head = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page))
    assert next(iter(head.items())) == ("rmse", f"{prices.score:.4f}") and "accuracy" not in head
    assert (head["Algorithm"], head["Started from"][:5], head["Availability"]) == (
        "scaffold",
        "first",
        "0.7, by scenario.yaml",
    )
    excluded = sum(row["excluded"] for row in prices.metrics)
    assert excluded and head["excluded"] == head["of which unavailable"] == str(excluded)
    assert 'id="left-out"' not in page and not (tmp_path / "accuracy.svg").exists()
    assert {"rmse (lower is better)", "0", "3"} <= set(
        re.findall(">([^<>]*)</text>", (tmp_path / "score.svg").read_text())
    )
    cells, links = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines())) for name in ("grid.csv", "traffic.csv")
    )
    assert {cell["state"] for cell in cells} == {"included", "unavailable"}
    for column in "bytes_download", "bytes_upload":
        assert sum(int(link[column]) for link in links) == prices.summary["costs"][column]


def test_the_commands(prices):
    assert f"rmse {prices.score:.4f} after 3 rounds" in printed("resume", prices.folder)
    record = next(record for record in fedwitness.ledger(prices) if record["role"] == "local")
    listed = printed("ledger", prices.folder)
    assert "rmse after" in listed and f"{record['test_score']:.4f}" in listed
    assert "not classes" in json.loads(printed("localize", prices.folder, "--json"))["rounds"][0]["note"]
    with pytest.raises(fedwitness.InputError, match="feddebug needs a classifier"):
        fedwitness.localize(prices, method="feddebug", faults=1)


def test_the_debugger_compares_round_1_with_round_0(prices):
    start, first = (row["rmse"] for row in prices.metrics[:2])
    shown = printed("debug", prices.folder, "-c", "break if rmse falls", "-c", "continue", "-c", "ls", "-c", "evaluate")
    assert f"round 1/3  rmse {first:.4f} ({first - start:+.4f})" in shown and f"models: rmse {first:.4f}" in shown
    assert "accuracy" not in shown
    with fedwitness.debug(prices) as debugger, pytest.raises(fedwitness.InputError, match="Its metric is rmse"):
        debugger.break_at(condition="accuracy < 0.5")


def test_feddebug_fills_in_a_frozen_backbone(tmp_path):
    def build():
        backbone = torch.nn.Linear(784, 8).requires_grad_(False)
        return torch.nn.Sequential(torch.nn.Flatten(), backbone, torch.nn.ReLU(), torch.nn.Linear(8, 10))

    play(tmp_path, model=build, rounds=1, clients={"count": 4})
    found = (fedwitness.localize(tmp_path, method="feddebug", faults=1, model=build)[0] for _ in range(2))
    assert (first := next(found)) == next(found) and len(first.scores) == 4
