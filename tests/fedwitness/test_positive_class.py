"""Choosing the positive class by its label, and naming it wherever its figures are shown."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import fedwitness
from fedwitness.deployment.agreement import agree_with_task
from fedwitness.errors import BadSetting
from fedwitness.experiment.data import load_data
from fedwitness.experiment.encoding import as_the_task_reads_it
from fedwitness.experiment.positive_class import positive_class_of
from fedwitness.experiment.training import objective_of
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.learning.scoring import Scorer
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from fedwitness.terminal.reports import print_result
from tests.support.in_process import play
from tests.support.running import first_scenario


@dataclass(frozen=True)
class Own(fedwitness.Classification):
    positive: str = "ill"


def table(path, labels=("ill", "well"), **more):
    rng = np.random.default_rng(0)
    classes = np.minimum(np.arange(300) % 4, len(labels) - 1)
    rows = (f"{rng.normal(n):.3f},{rng.normal():.3f},{labels[n]}\n" for n in classes)
    path.write_text("a,b,label\n" + "".join(rows))
    return {"name": "csv", "path": path, **more}


def loaded(data, name="classification", **objective):
    scenario = first_scenario({"data": data, "objective": {"name": name, **objective}})
    return scenario, load_data(scenario.data, ignore, "classes")


def sensitivity_if_always(number, scenario, data):
    scorer = Scorer(objective_of(scenario), data, "loss", None)
    return scorer.score(data.test, lambda some: [np.eye(2)[[number] * len(some)]], True).metrics["sensitivity"]


@pytest.mark.parametrize(
    ("labels", "positive", "named", "number"),
    [
        (("ill", "well"), None, "well", 1),
        (("ill", "well"), "ill", "ill", 0),
        (("1", "2"), 1, "1", 0),
        (("0.0", "1.0"), 0, "0.0", 0),
        (("1.5", "2.50"), 2.5, "2.50", 1),
        (("False", "True"), False, "False", 0),
        (("<=50K", ">50K"), "<=50K", "<=50K", 0),
    ],
)
def test_a_class_is_found_by_its_label(tmp_path, labels, positive, named, number):
    scenario, data = loaded(table(tmp_path / "t.csv", labels), positive=positive)
    assert positive_class_of(scenario, data) == named
    assert [sensitivity_if_always(n, scenario, data) for n in (number, 1 - number)] == [1, 0]


def test_an_own_objective_takes_it_as_a_field(tmp_path):
    assert sensitivity_if_always(0, *loaded(table(tmp_path / "t.csv"), f"{__file__}:Own")) == 1


def test_an_unknown_label_and_a_third_class_are_refused(tmp_path):
    with pytest.raises(BadSetting, match="'ill' or 'well', not 'sick'"):
        positive_class_of(*loaded(table(tmp_path / "t.csv"), positive="sick"))
    three = table(tmp_path / "t.csv", ("ill", "unsure", "well"))
    with pytest.raises(BadSetting, match="positive needs two classes, and the data has 3"):
        positive_class_of(*loaded(three, positive="ill"))
    assert positive_class_of(*loaded(three)) is None


def test_a_run_names_it_everywhere_and_trains_the_same_model(tmp_path, capsys):
    keys = {"data": table(tmp_path / "t.csv"), "rounds": 2, "clients": {"count": 2}, "workers": 1}
    (plain := tmp_path / "plain").mkdir()
    before = play(plain, **keys).rounds[-1]
    objective = {"name": "classification", "metric": "sensitivity", "positive": "ill"}
    result = fedwitness.run(keys | {"objective": objective}, tmp_path / "run")
    assert result.final_model == before.sha256 and result.summary["positive_class"] == "ill"
    assert result.score == before.scores["specificity"] != before.scores["sensitivity"]
    assert result.summary["metrics"]["auc"] == pytest.approx(before.scores["auc"])
    assert "<dt>positive class</dt><dd>ill</dd>" in (result.folder / "report.html").read_text()
    assert re.search("positive class</t.><t.[^>]*>ill<", result._repr_html_())
    print_result(result)
    assert "Positive class: ill" in capsys.readouterr().out

    # A silo that numbers the classes the other way round, and whose config does not name one.
    task = Timeline.read(RunFolder(result.folder)).task
    scenario, data = loaded(table(tmp_path / "silo.csv", values={"label": ["well", "ill"]}))
    agreed = agree_with_task(scenario, task, [])[0]
    assert sensitivity_if_always(0, agreed, as_the_task_reads_it(data, task.model)) == 1
