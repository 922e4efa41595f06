"""The files that a plug-in's parameters name: where they are, and what follows when they change."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.deployment.config import InterceptorConfig, ServerConfig
from fedwitness.experiment.terms import changed_terms
from fedwitness.plugins.files import source_digest
from fedwitness.plugins.rules import DEFENSE, declaration
from fedwitness.runs.folder import RunFolder
from fedwitness.scenarios.loading import load_plan
from fedwitness.settings.groups import PlugIn
from fedwitness.simulation.resuming import Start
from fedwitness.sweeps import sweep as sweeps
from tests.support.running import first_scenario, write

TINY = {"rounds": 2, "workers": 1, "data": {"samples_per_client": 20}}
RULE = """
    from __future__ import annotations
    from dataclasses import dataclass
    from pathlib import Path
    from typing import Literal
    import fedwitness

    @dataclass(frozen=True)
    class Step(fedwitness.Defense):
        step: str
        mode: str = "mean"

        def after(self, update, context):
            from scaling import FACTOR
            return FACTOR * float(Path(self.step).read_text()) * update

    @dataclass
    class Many(fedwitness.Defense):
        typed: Path | None = None
        several: tuple[Path, ...] = ()
        image_dir: str = ""
        choice: Literal["step.txt", "other"] = "other"
        version: str = "v1.0"
        usual: Path = Path("step.txt")

        def after(self, update, context):
            return update

    @dataclass
    class Reads:
        source: str

        def __call__(self, *arguments):
            return arguments[0][int(float(Path(self.source).read_text())) :][: arguments[1]]

    @dataclass
    class Slow(fedwitness.Attack):
        source: str

    def build(source): ...
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user's folder. The current one is another."""
    write(tmp_path / "home/rule.py", RULE)
    write(tmp_path / "home/scaling.py", "FACTOR = 1.0")
    write(tmp_path / "home/step.txt", "0.5")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path / "home"


def scenario_in(home, **keys):
    return write(home / "s.yaml", json.dumps(TINY | keys))


def step(file="step.txt"):
    return [{"name": "rule.py:Step", "step": str(file)}]


def test_every_kind_finds_its_file_beside_the_scenario(home):
    write(home.parent / "elsewhere/step.txt", "a decoy")
    reads, builds = ({"name": f"rule.py:{name}", "source": "step.txt"} for name in ("Reads", "build"))
    keys = {"model": builds, "data": builds | {"partition": reads}, "server": {"selector": reads}, "metrics": [reads]}
    found = first_scenario(scenario_in(home, **keys, attacks=[reads | {"name": "rule.py:Slow"}]))
    entries = found.model, found.data, found.data.partition, found.server.selector, *found.metrics, *found.attacks
    assert [entry.parameters["source"] for entry in entries] == [str(home / "step.txt")] * 6


def test_words_stay_words(home):
    for word in "mean", "images", "label":
        write(home / word / "x", "")
    many = {"name": "rule.py:Many", "typed": "new", "several": ["mean"], "image_dir": "images", "choice": "step.txt"}
    data = {"name": "csv", "path": "t.csv", "label": "step.txt"}
    found = first_scenario(scenario_in(home, defenses=[*step(), many], data=data))
    assert (found.defenses[0].parameters["mode"], found.data.parameters["label"]) == ("mean", "step.txt")
    assert found.defenses[1].parameters == {
        "typed": str(home / "new"),
        "several": [str(home / "mean")],
        "image_dir": str(home / "images"),
        "choice": "step.txt",
        "version": "v1.0",
        "usual": str(home / "step.txt"),
    }
    declared = declaration(DEFENSE, found.defenses[1])
    assert str(home) not in json.dumps(declared)
    assert declared["files_sha256"].keys() == {"several.0", "image_dir", "usual", "scaling.py"}


def test_an_override_is_relative_to_the_current_folder_and_a_swept_value_to_its_file(home):
    here, other = write(home.parent / "elsewhere/step.txt", "1"), write(home / "other.txt", "1")
    file = scenario_in(home, defenses=step(), sweep={"defenses.0.step": ["step.txt", "other.txt"]})

    def steps(overrides):
        return [scenario.defenses[0].parameters["step"] for _, scenario in load_plan(file, overrides).runs]

    assert steps({}) == [str(home / "step.txt"), str(other)]
    assert steps({"defenses.0.step": "step.txt"}) == steps({"sweep.defenses.0.step": ["step.txt"]}) == [str(here)]


def test_a_file_that_only_the_current_folder_has_is_refused(home):
    write(home.parent / "elsewhere/stray.txt", "1")
    with pytest.raises(fedwitness.InputError, match=r"defenses\.0\.step: there is no .*home/stray\.txt"):
        load_plan(scenario_in(home, defenses=step("stray.txt")))


def test_a_deployed_role_finds_its_files_beside_its_config(home):
    server = {"address": "127.0.0.1:1", "gateway": "127.0.0.1:2", "data": "mnist-sample", "defenses": step()}
    found = ServerConfig.read(write(home / "server.yaml", json.dumps(server))).scenario()
    attack = {"name": "rule.py:Slow", "source": "step.txt"}
    relay = {"address": "127.0.0.1:1", "nodes": {"server": "a:1", "b": "b:1"}, "attacks": [attack]}
    (entry,) = InterceptorConfig.read(write(home / "relay.yaml", json.dumps(relay))).attacks
    assert found.defenses[0].parameters["step"] == entry.parameters["source"] == str(home / "step.txt")
    assert "from_round" not in entry.model_fields_set


@pytest.mark.parametrize("changed", ["step.txt", "scaling.py", "b.csv", "images/cat/1.png", "masks/deep/1.png"])
def test_a_sweep_keeps_a_run_only_while_its_files_are_the_same(home, monkeypatch, changed):
    for name in "a.csv", "b.csv", "images/cat/1.png", "masks/deep/1.png":
        write(home / name, "1")
    data = {"name": "csv", "path": ["a.csv", "b.csv", "images"]}
    defenses = [*step(), {"name": "rule.py:Many", "image_dir": "masks"}]
    file = scenario_in(home, data=data, defenses=defenses, report=False, sweep={"seed": [0]})
    monkeypatch.setattr(sweeps, "run_here", lambda *_: (job for job in ()))  # Only the run's name matters.

    def name():
        return fedwitness.run(file, home / "masks/out").rows[0]["run"]

    assert (before := name()) == name()
    write(home / changed, "0.25")
    assert name() != before


def test_a_run_whose_code_was_edited_while_the_sweep_ran_has_no_figures(home):
    plan = load_plan(scenario_in(home, defenses=step(), rounds=1, report=False, sweep={"seed": [0]}))
    (row,) = sweeps.run_sweep(plan, home / "out", None, lambda *_: write(home / "scaling.py", "FACTOR = 2.0")).rows
    assert (row["status"], row["accuracy"]) == ("failed", None) and "scaling.py was changed" in row["error"]


@pytest.mark.parametrize("changed", ["step.txt", "scaling.py"])
def test_a_run_goes_on_only_with_the_files_that_it_had(home, changed):
    scenario = first_scenario(scenario_in(home, defenses=[*step(), {"name": "rule.py:Many", "typed": "log.txt"}]))
    (folder := RunFolder(home / "out")).private.mkdir(parents=True)
    Start.of(scenario, "data").write(folder)
    write(home / "log.txt", "what the plug-in wrote")
    Start.of(scenario, "data").require_same(folder)
    write(home / changed, "0.25")
    with pytest.raises(fedwitness.InputError, match=f"{changed} has changed"):
        Start.of(scenario, "data").require_same(folder)


def verdict_and_reasons(run, rule):
    report = fedwitness.audit(run, rules=[rule])
    return report.verdict, " ".join(finding.message for finding in report.unchecked)


def test_an_audit_needs_the_very_files_that_a_rule_had(home):
    write(home / "tables/factor.txt", "0.5")
    result, rule = fedwitness.run(scenario_in(home, defenses=step("tables/factor.txt")), "run"), f"{home}/rule.py:Step"
    assert result.audit.verdict == "valid" and b"tables" not in (result.folder / "ledger/ledger.sqlite").read_bytes()
    copy = shutil.copytree(home, home.parent / "auditor")
    assert verdict_and_reasons(result, f"{copy}/rule.py:Step") == ("valid", "")

    write(copy / "scaling.py", "FACTOR = 2.0")
    verdict, reasons = verdict_and_reasons(result, f"{copy}/rule.py:Step")
    assert verdict == "incomplete" and "imports scaling.py" in reasons

    write(home / "tables/factor.txt", "0.7")
    verdict, reasons = verdict_and_reasons(result, rule)
    assert verdict == "incomplete" and "reads 'factor.txt'" in reasons
    with fedwitness.debug(result, home / "s.yaml") as debugger:
        debugger.goto(1)
        with pytest.raises(fedwitness.InputError, match="defenses differs"):
            debugger.restart()

    far = write(home.parent / "far/factor.txt", "0.5")
    assert verdict_and_reasons(result, rule)[0] == "incomplete"
    assert verdict_and_reasons(result, PlugIn(name=rule, step=str(far)))[0] == "valid"
    shutil.copy(far, ".")
    assert verdict_and_reasons(result, rule)[0] == "valid"


def test_the_closing_audit_knows_a_file_that_lies_elsewhere(home):
    far = write(home.parent / "far/factor.txt", "0.5")
    assert fedwitness.run(scenario_in(home, defenses=step(far), rounds=1), "run").audit.verdict == "valid"


def test_a_cheat_is_proved_under_a_rule_with_files_and_a_restart_needs_the_attacks_too(home):
    write(home / "trigger.txt", "1")
    attacks = [{"name": "replace-global", "from_round": 2}, {"name": "rule.py:Slow", "source": "trigger.txt"}]
    result = fedwitness.run(scenario_in(home, defenses=step(), attacks=attacks), "run")
    assert [(f.code, f.round_id) for f in result.audit.findings if f.kind == "proof"] == [("wrong-aggregate", 2)]
    moved = shutil.copytree(home, home.parent / "moved")
    write(moved / "trigger.txt", "2")
    with fedwitness.debug(result, moved / "s.yaml") as debugger:
        debugger.goto(2)
        with pytest.raises(fedwitness.InputError, match=r"trigger\.txt has changed"):
            debugger.restart()
        write(moved / "trigger.txt", "1")
        assert debugger.restart(out="again").summary["status"] == "completed"


OLD_RULE = """
    import pathlib, fedwitness

    class Step(fedwitness.Defense):
        def __init__(self, step="1", mode="mean"):
            self.step = step

        def after(self, update, context):
            return float(self.step if self.step.isdecimal() else pathlib.Path(self.step).read_text()) * update
"""


@pytest.mark.parametrize(
    ("typed", "content", "first_line", "verdict"),
    [
        ("step.txt", "1", "", "valid"),
        ("step.txt", "2", "", "incomplete"),
        ("steps", "2", "", "incomplete"),
        ("{home}/step.txt", "1", "", "valid"),
        ("{home}/../far.txt", "1", "", "incomplete"),  # It is not opened, though it has the right content.
        ("2", "", "import scaling", "incomplete"),
        ("2", "", "", "invalid"),
    ],
)
def test_a_first_version_task_pinned_no_file(home, history, tmp_path, typed, content, first_line, verdict):
    """The server takes the plain average, which is right if the step is 1."""
    typed = typed.format(home=home)
    if content:
        write(Path(typed).absolute(), content)
    rule = f"{write(home / 'old.py', f'    {first_line}{OLD_RULE}')}:Step"
    declared = {"name": "old.py:Step", "parameters": {"step": typed, "mode": "mean"}}
    history.start(defenses=[declared | {"source_sha256": source_digest(rule)}]).play_to_the_end()
    assert fedwitness.audit(tmp_path, rules=[rule]).verdict == verdict


def test_a_task_goes_on_if_only_the_place_of_a_rules_file_differs(home, history):
    def task(version, rule):
        return records.Task.model_validate(history.task_fields(defenses=[rule], rules_version=version))

    def today(file):
        return task(2, declaration(DEFENSE, PlugIn(name=f"{home}/rule.py:Step", step=str(file))))

    stored = today(home / "step.txt")
    first = task(1, stored.defenses[0].model_dump(exclude={"files_sha256"}) | {"parameters": {"step": "a/step.txt"}})
    moved, edited = today(write(home / "b/step.txt", "0.5")), today(write(home / "c/step.txt", "2"))
    changed = partial(changed_terms, weighting="auto", fits=True)
    assert changed(stored, moved) == changed(first, moved) == []
    assert changed(stored, edited) == changed(first, today(write(home / "other.txt", "2"))) == ["defenses"]


def test_a_first_version_task_keeps_the_weighting_that_was_the_default(history):
    stored, today = (
        records.Task.model_validate(history.task_fields(rules_version=version, weighting=weighting))
        for version, weighting in ((1, "samples"), (2, "equal"))
    )
    assert (changed_terms(stored, today, "auto", True), changed_terms(stored, today, "equal", True)) == (
        [],
        ["weighting"],
    )
