"""From events to the journal, metrics.csv, summary.json and what is shown. No run is started here."""

import json
import tarfile
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness.chaincode import records
from fedwitness.deployment.logging import log_event
from fedwitness.errors import InputError
from fedwitness.experiment.recorder import Recorder
from fedwitness.fl_nodes import events
from fedwitness.runs.events import FolderOpened, RunStarted
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.journal import Journal, parse_events
from fedwitness.runs.repair import Repair
from fedwitness.runs.results import COSTS, METRICS, Summary, read_metrics
from fedwitness.scenarios.resolving import resolve
from fedwitness.simulation.disk import estimate
from fedwitness.simulation.run_result import RunResult
from fedwitness.terminal.live import RunDisplay
from tests.support.running import ROOT

STARTED = RunStarted(data_sha256=None, ledger="embedded")


def scored(number, **fields):
    fields = {"loss": 1.0} | ({"included": ["client-0"], "seconds": 1.0} if number else {}) | fields
    return events.RoundScored(round=number, sha256=str(number % 10) * 64, **fields)


def recorded(path, *happened, repair=None, **keys):
    path.mkdir(exist_ok=True)
    recorder = Recorder(RunFolder(path), resolve(keys))
    if repair:
        recorder.inherit(repair)
    recorder.catch_up([STARTED, *happened])
    result = RunResult(path, recorder.write_summary("completed", 0.0), recorder.metrics, None)
    assert list(read_metrics(RunFolder(path)).values()) == result.metrics
    return result


def header(result):
    return (result.folder / "metrics.csv").read_text().splitlines()[0].split(",")


def test_events_come_back_from_the_journal_as_they_were_written(tmp_path):
    model = {"node_id": "server", "round_id": 1, "role": "global", "sha256": "a", "size": 3}
    written = [
        events.GlobalModelPublished(cohort=0, **model),
        events.LocalModelPublished(**model),
        events.CostMeasured(round_id=0, bytes_upload=7),
        scored(1, scores={"rmse": np.float32(0.5)}),
    ]
    with closing(Journal(tmp_path / "journal")) as journal:
        for event in written:
            journal.write(event)
        assert list(journal.news()) == written


def test_every_line_of_the_first_releases_journals_is_read_with_all_its_fields():
    with tarfile.open(ROOT / "tests/fixtures/release-1/runs.tar.xz") as archive:
        files = [archive.extractfile(name) for name in archive.getnames() if name.endswith("journal.jsonl")]
        lines = [line for file in files for line in file if line.strip()]
    assert len(files) == 2
    for line, event in zip(lines, parse_events(lines, "journal"), strict=True):
        assert json.loads(line).items() <= {"kind": event.kind, **vars(event)}.items()


def test_a_cut_line_is_skipped_and_a_whole_one_that_lacks_a_field_is_damage():
    lines = [b'{"kind": "resumed", "rou\n', b'{"kind": "resumed", "round_id": 2, "later": 1}\n']
    assert list(parse_events(lines, "journal")) == [events.Resumed(round_id=2)]
    with pytest.raises(InputError, match="journal is damaged"):
        list(parse_events([b'{"kind": "resumed"}\n'], "journal"))


def test_a_regression_goes_by_its_own_metric(tmp_path):
    last = scored(2, scores={"rmse": 52.5, "mae": 40.0}, metrics={"rmse": 1.0})
    result = recorded(tmp_path, scored(1, loss=None), last, objective="regression")
    assert (result.metric, result.score, result.accuracy) == ("rmse", 52.5, None)
    assert result.summary["higher_is_better"] is False
    assert result.summary["metrics"] == {"rmse": 52.5, "mae": 40.0, "own_rmse": 1.0}
    assert header(result) == [*METRICS, "own_rmse", *COSTS, "rmse", "mae"]
    assert [row["rmse"] for row in result.metrics] == [None, 52.5]


def test_a_plug_ins_column_keeps_its_name_even_if_it_appears_late_and_in_a_repair(tmp_path):
    first = scored(1, accuracy=0.5, scores={"auc": 0.6, "f1": 0.1})
    second = scored(2, accuracy=0.7, scores={"auc": 0.8, "f1": 0.2}, metrics={"auc": 0.25})
    third = scored(3, accuracy=0.9, scores={"auc": 0.9, "f1": 0.3})
    parent = recorded(tmp_path / "parent", first, second, third)
    assert header(parent) == [*METRICS, "auc", *COSTS, "objective_auc", "f1"]
    assert [(row["auc"], row["objective_auc"]) for row in parent.metrics] == [(None, 0.6), (0.25, 0.8), (None, 0.9)]
    assert (parent.metric, parent.score) == ("accuracy", 0.9)

    restart = records.Parent(task_id="task-1", round_id=3, sha256="0" * 64, reason="test", without=[])
    repair = recorded(tmp_path / "repair", third, repair=Repair(run=str(parent.folder), parent=restart, barred=[]))
    assert (repair.folder / "metrics.csv").read_text() == (parent.folder / "metrics.csv").read_text()


def test_round_0_is_one_row_and_counts_as_no_round(tmp_path):
    act = {"attack": 0, "node_id": "client-0", "action": "update"}
    rule = events.RuleApplied(round_id=1, label="krum", seen=["client-0"], rejected=["client-0"], filters=True)
    result = recorded(
        tmp_path,
        scored(0, accuracy=0.5),
        events.Resumed(round_id=1),
        scored(0, accuracy=0.5),
        rule,
        scored(1, accuracy=0.6),
        events.AttackActed(round_id=2, **act),  # Made ready, but the task stops first.
        events.TaskFinished(node_id="server", reason="score"),
        attacks=[{"name": "sign-flip", "clients": ["client-0"]}],
    )
    assert [(row["round"], row["included"], row["krum_true_positive_rate"]) for row in result.metrics] == [
        (0, 0, None),
        (1, 1, 1.0),
    ]
    assert (result.summary["rounds"], result.summary["stop_reason"], result.final_model) == (1, "score", "1" * 64)
    assert "never acted" in result.summary["warnings"][0]


def test_an_unavailable_client_is_no_lost_transfer(tmp_path):
    declines = [
        events.ClientDeclined(node_id=f"client-{n}", round_id=1, reason=reason, detail="")
        for n, reason in enumerate(["unavailable", "unreachable"])
    ]
    (warning,) = recorded(tmp_path, *declines, scored(1)).summary["warnings"]
    assert "client-1 in round 1" in warning and "client-0" not in warning


def test_a_summary_of_an_earlier_release_goes_by_accuracy():
    summary = Summary.model_validate({"status": "completed", "accuracy": 0.75})
    assert (summary.metric, summary.score, summary.higher_is_better) == ("accuracy", 0.75, True)
    assert Summary.model_validate({"status": "completed", "accuracy": 0.75, "score": None}).score is None


def test_the_terminal_and_the_log_show_the_objectives_own_metric(capsys):
    display, logged = RunDisplay(), []
    display(FolderOpened(path="run", rounds=1, cohort_size=1, metric="rmse"))
    for event in scored(0, scores={"rmse": 52.5}), scored(1, scores={"rmse": 2e-5}):
        display(event)
        log_event(event, SimpleNamespace(log=logged.append, metrics=SimpleNamespace(observe=events.ignore)), "rmse")
    assert capsys.readouterr().err.splitlines() == [
        "round 0/1  rmse 52.5000  loss 1",
        "round 1/1  rmse 2.000e-05  loss 1  included 1  [0:00:00 left]",
    ]
    assert logged[1] == "round 1: closed with 1 models, rmse 2.000e-05"


def test_a_notebook_gets_a_short_table_in_which_names_stay_text(tmp_path):
    rounds = [scored(number, accuracy=0.5, metrics={"<script>": 1.0}) for number in range(1, 101)]
    html = recorded(tmp_path / "<b>", *rounds)._repr_html_()
    assert "<script>" not in html and "<b>" not in html and "&lt;script&gt;" in html
    assert ">100</td>" in html and ">50</td>" not in html


def test_the_disk_estimate_counts_payloads_in_every_round_and_the_frozen_file_once():
    scenario = resolve({"rounds": 10, "clients": {"count": 4}})
    tensors = [records.Tensor(name="w", shape=[10**6], dtype="float32", buffer=False)]
    model = records.ModelSpec(name="m", input_mean=[], input_std=[], tensors=tensors)
    frozen = model.model_copy(update={"frozen": records.FrozenFile(sha256="0" * 64, size=10**8, tensors=tensors)})
    plain = estimate(scenario, model, None, 0)
    assert estimate(scenario, frozen, None, 0) - plain == 10**8
    assert estimate(scenario, frozen, None, 3) == estimate(scenario, model, None, 3)
    # Five files in each round, and five under way.
    more = estimate(scenario, model, records.Payloads(server=tensors, client=tensors), 0) - plain
    assert more == pytest.approx(55 * 4 * 10**6, rel=0.01)
    more = estimate(scenario, model, None, 0, has_client_state=True) - plain
    assert more == pytest.approx(80 * 4 * 10**6, rel=0.01)


def test_a_rounds_line_tells_an_unavailable_client_from_one_that_declined(capsys):
    display = RunDisplay()
    display(FolderOpened(path="", rounds=1, cohort_size=3, metric="accuracy"))
    for node, reason in ("client-1", "unavailable"), ("client-2", "by-choice"):
        display(events.ClientDeclined(node_id=node, round_id=1, reason=reason, detail=""))
    display(scored(1, excluded={"client-1": "declined", "client-2": "declined"}))
    assert "excluded client-1 (unavailable), client-2 (declined)" in " ".join(capsys.readouterr().err.split())
