"""The page, in a real browser."""

import csv
import json
import shutil
import statistics
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import fedwitness
from fedwitness.fl_nodes.data.sets.mnist import SAMPLE_FOLDER, MnistSample
from fedwitness.reporting.participation import STATES
from fedwitness.reporting.run_page import write_run_page
from fedwitness.reporting.sweep_page import _over_seeds
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics
from fedwitness.runs.spreadsheets import write_csv
from fedwitness.runs.trace_report import Mistake
from tests.support.browser import page as page
from tests.support.history import sql
from tests.support.large_history import digest, made_up
from tests.support.running import SMALL, cli, wait_until

HOSTILE = ["=1+1", "<script>", "$\\frac$ \"'&amp;", "</script><img src=x onerror=document.title='ran'>"]


def texts_of(svg):
    return [text.text for text in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_runs_page(page, run, tmp_path):
    attacks = [
        {"name": "drop", "clients": ["client-1"], "from_round": 2, "to_round": 2, "reset": True},
        {"name": "replace-global", "from_round": 3},
    ]
    result = run(rounds=3, attacks=attacks)
    page.open(result.folder / "report.html")
    assert page.one("#verdict").text == "Verdict: invalid" and f"{result.accuracy:.4f}" in page.one(".figures").text

    assert page.text("#headline") == "The server cheated in round 3"
    assert page.point_at(1, "client-1").startswith("client-1, round 1: Included")
    said = page.point_at(2, "client-1")
    assert "refused or broke (unreachable). suspicion The server says that this client's file did not arrive" in said
    assert [page.cell(number, "client-1")[2] for number in (1, 2)] == [STATES["included"], STATES["transfer failed"]]
    (record,) = fedwitness.ledger(result, 2, "client-1")
    assert [row[3] for row in page.search("client-1 round 2")] == [str(record["block"])]
    assert page.search(f"block:{record['block']}")[0] == page.search(record["weights_file"])[0]

    assert [" ".join(text.split()[:4]) for text in page.go("#/findings").texts("#findings li")] == [
        "proof server, round 3,",
        "suspicion client-1, round 2,",
        "suspicion client-1, round 2,",
    ]
    assert [row[1:3] for row in page.click("#findings li:nth-child(2) a").rows("#evidence-records")] == [
        ["server", "after 2"],
        ["client-1", "2"],
    ]
    assert [row[4] for row in page.search("served")] == ["on the file of client-1: served"] * 2
    page.search("")
    assert page.text("[data-view=ledger] .pager").endswith(f" of {result.audit.checked['blocks'] - 1}")

    page.go("#/training")
    for kind in "svg", "png":
        page.one(f"[data-name=accuracy] [data-save={kind}]").click()
        wait_until((page.downloads / f"accuracy.{kind}").exists)
    assert Image.open(page.downloads / "accuracy.png").width == 1920
    assert "attack: drop, client-1" in texts_of(page.downloads / "accuracy.svg")

    cli("report", result.folder, "--export", tmp_path / "paper")
    assert (tmp_path / "paper/accuracy.svg").read_bytes() == (page.downloads / "accuracy.svg").read_bytes()
    assert Image.open(tmp_path / "paper/grid.png").width == 1920
    traffic = read_csv(tmp_path / "paper/traffic.csv")
    for column in "bytes_download", "bytes_upload":
        assert sum(int(link[column]) for link in traffic) == result.summary["costs"][column]
    shown = page.go("#/traffic").rows("#links")
    assert [link["failed_uploads"] for link in traffic] == [row[6] for row in shown] == ["0", "1", "0"]
    assert [row[2] for row in shown] == [f"{int(link['bytes_download']) / 1e6:.3f}" for link in traffic]


def test_a_trace_and_a_cleared_client(page, run, tmp_path):
    attack = {"name": "backdoor", "clients": ["client-3"], "size": 8, "before_commitment": True}
    result = run(rounds=4, clients={"count": 6, "epochs": 3}, attacks=[attack], report=False)
    x, y = MnistSample().shape(SAMPLE_FOLDER).test[np.arange(5, 2000, 100)]
    x[:, :, :8, :8] = 255
    np.savez(inputs := tmp_path / "mrs-smith.npz", x=x, y=y)
    fedwitness.disclose(result, "client-0", disclosure := tmp_path / "disclosure")
    cli("report", result.folder, "--input", inputs, "--disclosure", disclosure, "--export", tmp_path / "paper")
    page.open(path := result.folder / "report.html")
    assert page.one("#cleared").text.startswith("Cleared by replay: client-0.")
    assert "accuses 1 client" in page.one("#traced").text
    assert page.click("#traced a").one("#accused strong").text == "Accused: client-3."
    assert "not proof" in page.one("#caution").text and "smith" not in path.read_text()

    traced, rows = fedwitness.trace(result, inputs), page.rows("#shares")
    assert rows[0][0] == "client-3 accused" and f"accounts for {traced.accounted:.0%}" in page.one("#accounted").text
    assert {row[0].split()[0]: float(row[2]) for row in rows} == pytest.approx(traced.contributions, abs=0.006)
    assert {int(row[0]): float(row[1]) for row in page.rows("#round-shares")} == pytest.approx(traced.rounds, abs=0.006)
    assert [row["node"] for row in read_csv(tmp_path / "paper/trace.csv") if row["is_accused"] == "True"] == [
        "client-3"
    ]
    assert "the accused" in texts_of(tmp_path / "paper/trace.svg")
    assert "attack: backdoor, client-3" in texts_of(tmp_path / "paper/accuracy.svg")

    names = dict(zip(HOSTILE, traced.contributions.values(), strict=False))
    changes = {"contributions": names, "scores": names, "by_round": {name: {1: 1.0} for name in names}}
    hostile = replace(traced, accused=HOSTILE, notes=HOSTILE, mistakes=[Mistake(*HOSTILE[2:], 1)], **changes)
    page.open(write_run_page(*made_up(tmp_path, HOSTILE, 4), trace=hostile), "#/trace")
    assert page.browser.title != "ran" and all(name in page.one("#accused").text for name in HOSTILE)
    assert "<script>" not in hostile._repr_html_()


def test_public_files_alone_and_a_damaged_ledger_still_give_a_page(page, clean_run, tmp_path):
    for part in "ledger", "nodes":
        shutil.copytree(clean_run.folder / part, tmp_path / part)
    assert page.open(fedwitness.report(tmp_path)).one("#verdict").text == "Verdict: valid"
    for number in 9, 1:
        sql(tmp_path, "DELETE FROM blocks WHERE number = ?", number)
        assert page.open(fedwitness.report(tmp_path)).text("#headline") == "This history was altered or damaged"
        assert "block-missing" in page.click(".charges a").text("[data-view=evidence]")
        assert len(page.search("")) == number - 1
        for view in "clients", "traffic", "findings":
            page.go(f"#/{view}")
    with pytest.raises(fedwitness.InputError, match=r"Name an \.html file"):
        fedwitness.report(tmp_path, tmp_path / "ledger" / "ledger.sqlite")


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    keys = {"rounds": 3, "metrics": ["class-accuracy"], "defenses": [{"name": "client-dp", "noise_multiplier": 0.001}]}
    return fedwitness.run(SMALL | keys, tmp_path_factory.mktemp("private"))


def shown_for(row):
    classes = {f"accuracy_{n}": f"{row[f'accuracy_{n}']:.4f}" for n in range(10)}
    return {"accuracy": f"{row['accuracy']:.4f}", "loss": f"{row['loss']:.4f}", "rounds": str(row["round"])} | classes


def test_the_head_shows_every_class_and_epsilon(page, private_run):
    head = page.open(private_run.folder / "report.html").head()
    assert head.items() >= shown_for(private_run.metrics[2]).items()
    assert head["ε"] == f"{private_run.summary['privacy']['epsilon']:.4f}"


@pytest.mark.parametrize("loss", ["number >= ?", "number = ?"], ids=["cut", "damaged"])
def test_only_figures_that_the_verified_ledger_backs_are_shown(page, private_run, tmp_path, loss):
    folder = shutil.copytree(private_run.folder, tmp_path / "run")
    sql(folder, f"DELETE FROM blocks WHERE {loss}", fedwitness.ledger(folder, 3, "client-1")[0]["block"])
    head = page.open(fedwitness.report(folder, export=tmp_path / "plots")).head()
    assert head.items() >= shown_for(private_run.metrics[1]).items() and "ε" not in head
    assert "1 of the 3 rounds in metrics.csv or the result of round 3" in page.one("#left-out").text
    assert "3" not in texts_of(tmp_path / "plots/accuracy.svg")


def test_figures_of_another_run_and_an_edited_accuracy_are_left_out(page, private_run, clean_run, tmp_path):
    folder = shutil.copytree(clean_run.folder, tmp_path / "run")
    (folder / "summary.json").write_text(json.dumps(clean_run.summary | {"accuracy": 0.99}))
    assert page.open(fedwitness.report(folder)).head()["accuracy"] == f"{clean_run.accuracy:.4f}"
    for name in "summary.json", "metrics.csv":
        shutil.copy(private_run.folder / name, folder)
    assert "accuracy" not in page.open(fedwitness.report(folder)).head()


def test_a_digest_is_found_only_if_every_digit_is_right(page, clean_run):
    page.open(clean_run.folder / "report.html")
    (record,) = fedwitness.ledger(clean_run, 2, "client-1")
    for right in record["sha256"], record["tx_id"]:
        for length in 12, 17, 64:
            assert [row[3] for row in page.search(right[:length])] == [str(record["block"])]
            assert page.search(right[: length - 1] + ("0" if right[length - 1] != "0" else "1")) == []


def test_only_a_client_that_the_audit_suspects_is_marked(page, tmp_path):
    timeline, audit = made_up(tmp_path, ["client-0", "client-1", "client-2"], 2)
    audit.accused["task", 2] = dict.fromkeys(["client-0", "client-2"], "it stands out")
    page.open(write_run_page(timeline, audit))
    assert "suspicion it stands out." in page.point_at(2, "client-0")
    assert (
        page.point_at(2, "client-2")
        == "client-2, round 2: Included in the new global model, says the server. Its records"
    )
    assert page.head()["clients suspected"] == str(len(audit.findings)) == "2"


def test_names_stay_text_in_the_page_the_plots_and_every_csv(page, tmp_path):
    write_csv(tmp_path / "metrics.csv", ["round", *HOSTILE], [{"round": 1} | dict.fromkeys(HOSTILE, 0.5)])
    truth = {"attacks": [{"name": "drop", "acts": [{"round_id": 1, "node_id": n, "action": "drop"}]} for n in HOSTILE]}
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    summary = {"status": "failed", "rounds": 1, "warnings": HOSTILE, "data_notes": HOSTILE}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    page.open(write_run_page(*made_up(tmp_path, HOSTILE, 4), export=tmp_path / "paper"))
    assert page.run("return [document.scripts.length, document.images.length]") == [3, 6]
    assert page.one("#data-notes").get_attribute("textContent") == "".join(HOSTILE)
    assert all(name in page.one("main").text for name in HOSTILE)
    assert page.go("#/findings").texts("#findings b") == HOSTILE
    assert [row[0] for row in page.go("#/traffic").rows("#links")] == HOSTILE
    assert page.point_at(2, "<script>").startswith("<script>, round 2: Left out")
    page.search("block 6")
    assert page.click("#records a").fields()["node_id"] == HOSTILE[3]
    assert page.browser.title != "ran" and page.run("return document.images.length") == 6
    assert {"=1+1", "attack: drop, <script>", f"attack: drop, {HOSTILE[2]}"} <= {
        *texts_of(tmp_path / "paper/metric-1.svg")
    }
    for table in "grid", "traffic":
        assert [row["client"] for row in read_csv(tmp_path / f"paper/{table}.csv")[:4]] == ["'=1+1", *HOSTILE[1:]]


@pytest.mark.slow
def test_a_thousand_clients_in_three_hundred_rounds(page, tmp_path):
    page.open(path := write_run_page(*made_up(tmp_path, [f"client-{n}" for n in range(1000)], 300)))
    assert path.stat().st_size < 80e6 and page.run("return document.querySelectorAll('main *').length") < 2000
    assert page.go("#/ledger").text(".pager span") == "1 to 25 of 300,302"
    assert [row[1:3] for row in page.search(digest(300_300))] == [["client-999", "300"]]
    page.go("#/clients?zoom=1&node=client-250&round=255")
    assert "(unreachable). suspicion" in page.point_at(250, "client-249")
    assert page.cell(250, "client-249")[2] == STATES["transfer failed"]
    assert page.click("#notable").run("return grid.nodes.length") == 1 + 300


def test_a_sweeps_page(page, tmp_path):
    sweep = {"seed": [0, 1], "extra.label": ["<script>", "=1+1"]}
    result = fedwitness.run(SMALL | {"extra": {"label": ""}, "sweep": sweep}, tmp_path / "sweep")
    page.open(result.folder / "report.html")
    assert page.rows("table")[:2] == result.tables[0].rows
    assert [row["extra.label"] for row in read_csv(result.folder / "results.csv")[:2]] == ["<script>", "'=1+1"]
    assert page.click("td a").one("#verdict").text == "Verdict: valid"

    fedwitness.report(result.folder, export=tmp_path / "paper")
    assert {"<script> (n=2)", "=1+1 (n=2)"} <= {*texts_of(tmp_path / "paper/curves-1.svg")}
    seeds = result.rows[::2]
    curve = _over_seeds("", [read_metrics(RunFolder(result.folder / row["run"])) for row in seeds], "accuracy")
    finals = [row["accuracy"] for row in seeds]
    assert (curve.values[2], curve.spread[2]) == (statistics.fmean(finals), statistics.stdev(finals))
