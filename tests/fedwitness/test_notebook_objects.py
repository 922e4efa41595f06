"""Classes, functions, modules and instances as plug-ins, as a notebook gives them."""

import importlib
import shutil
import subprocess
import sys
import textwrap
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import torch

import fedwitness
from fedwitness.fl_nodes.events import RoundScored
from fedwitness.plugins import object_names
from fedwitness.plugins.experiments import ATTACK, DATA, METRIC, MODEL
from fedwitness.plugins.rules import AGGREGATOR, DEFENSE, declaration
from fedwitness.runs.models import load_model
from fedwitness.scenarios.loading import load_plan
from fedwitness.sweeps.labels import labels_of
from fedwitness.sweeps.naming import JobNamer
from tests.support.running import cli, first_scenario, write

CELL = """
    from dataclasses import dataclass
    from typing import Literal

    import numpy as np
    import torch

    import fedwitness

    FACTOR, WORDS = 0.5, {"one", "two", "three", "four"}

    class Damped(fedwitness.Aggregator):
        def __call__(self, updates, weights, context):
            assert "one" in WORDS and np.random.default_rng(0)
            return FACTOR * updates.mean(axis=0)

    @dataclass
    class Clip(fedwitness.Defense):
        bound: float = 1.0
        mode: "Literal['both', 'top']" = "both"

        def after(self, update, context):
            return np.clip(update, -self.bound if self.mode == "both" else None, self.bound)

    class Growing(fedwitness.Attack):
        def attack_after_training(self, update, context):
            context.state.setdefault("clip", Clip(0)).bound += 1
            assert isinstance(context.state["clip"], Clip)
            return {name: context.state["clip"].bound * values for name, values in update.items()}

    class Net(torch.nn.Module):
        def __init__(self, classes=2, width=4):
            super().__init__()
            self.hidden, self.norm = torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width)
            self.out = torch.nn.Linear(width, classes)

        def forward(self, x):
            return self.out(self.norm(self.hidden(x)).relu())

    torch.manual_seed(0)
    net = Net()
    x = np.random.default_rng(0).normal(size=(240, 3)).astype("float32")
    samples = fedwitness.Samples(x, (x[:, 0] > 0).astype("int64"))
    data = fedwitness.DataSet(samples[:180], samples[180:], 2)
"""


@pytest.fixture
def notebook(monkeypatch):
    """Starts a new `__main__`, runs a cell in it, and returns it."""

    def start(cell=CELL):
        monkeypatch.setitem(sys.modules, "__main__", module := ModuleType("__main__"))
        exec(compile(textwrap.dedent(cell), f"<cell {id(module)}>", "exec"), vars(module))
        return module

    return start


def name_of(rule):
    return first_scenario({"server": {"aggregator": rule}}).server.aggregator.name


def test_a_run_of_objects_audits_restarts_and_resumes(notebook, tmp_path):
    own = notebook()
    scenario = {"rounds": 3, "data": own.data, "model": own.net, "clients": {"count": 3}, "workers": 1}
    scenario |= {"defenses": [own.Clip(bound=2)], "attacks": [{"name": own.Growing, "clients": 1}]}
    result = fedwitness.run(scenario, run := tmp_path / "run", {"server.aggregator": own.Damped})
    assert result.audit.verdict == "valid" and not result.summary["warnings"]
    assert torch.equal(torch.tensor(load_model(run, 0)["out.weight"]), own.net.out.weight)
    assert len(fedwitness.localize(run, 1, method="feddebug", faults=1, model=own.Net)[0].scores) == 3

    own = notebook("\n\n" + CELL)
    object_names.KNOWN.clear()
    assert fedwitness.audit(run).verdict == "incomplete"
    with fedwitness.debug(run) as debugger, pytest.raises(fedwitness.InputError, match="If you trust it"):
        debugger.goto(1), debugger.evaluate()
    assert not object_names.KNOWN
    assert fedwitness.audit(run, rules=[own.Damped, own.Clip]).verdict == "valid"
    own.FACTOR = 0.25
    assert fedwitness.audit(run, rules=[own.Damped, own.Clip]).verdict == "incomplete"

    # The folder has all that it needs, wherever it is, and whatever has become of the notebook.
    object_names.KNOWN.clear()
    run = shutil.move(run, tmp_path / "moved")
    files = [file for name in ("Damped", "Clip") for file in (run / "private/objects").glob(f"{name}@*")]
    cli("audit", run, *(f"--rule={file}" for file in files))

    def stop_in_round_3(event):
        if isinstance(event, RoundScored) and event.round == 2:
            raise KeyboardInterrupt

    with fedwitness.debug(run, run / "scenario.yaml") as debugger, pytest.raises(KeyboardInterrupt):
        assert debugger.goto(2).closing["sha256"] == debugger.evaluate()["sha256"]
        debugger.restart(out=tmp_path / "again", watch=stop_in_round_3)
    object_names.KNOWN.clear()
    again = fedwitness.resume(tmp_path / "again")
    assert (again.final_model, again.audit.verdict) == (result.final_model, "valid")


def test_another_interpreter_gives_the_same_digests(notebook, tmp_path):
    names = """
    from fedwitness.scenarios.objects import entry_for
    NAMES = [entry_for(one) for one in (Damped, Clip, Growing, Net, net, data)]
    """
    script = write(tmp_path / "script.py", f"{CELL}{names}print(NAMES)")
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(notebook(CELL + names).NAMES)


def test_a_name_changes_with_the_code_and_its_globals_alone(notebook, tmp_path):
    own = notebook()
    scenario = first_scenario({"server": {"aggregator": own.Damped}})
    first, live = scenario.server.aggregator.name, own.Damped()
    copy = AGGREGATOR.build(scenario.server.aggregator, fedwitness.Aggregator)
    assert name_of(own.Damped) == first
    assert declaration(AGGREGATOR, scenario.server.aggregator)["name"] == "object:Damped"

    own.FACTOR = 2.0
    assert [rule(np.ones((1, 1)), None, None) for rule in (copy, live)] == [0.5, 2.0]
    changed = [name_of(own.Damped), name_of(notebook(CELL.replace(".mean(", ".sum(")).Damped)]
    assert len({first, *changed}) == 3
    runs = {JobNamer(tmp_path).job({}, first_scenario({"server": {"aggregator": n}})).name for n in (first, *changed)}
    assert len(runs) == 3


def test_a_module_beside_the_notebook_is_stored_as_it_was_imported(notebook, tmp_path, monkeypatch):
    write(tmp_path / "my_helper.py", "BY = 3\ndef attack_after_training(update): return {'w': BY * update['w']}")
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("my_helper")
    try:
        rule = "import fedwitness\n{}\nclass Rule(fedwitness.Aggregator):\n  def __call__(self): {}"
        own = notebook(rule.format("import my_helper", "return my_helper.BY"))
        before, helper.BY = name_of(own.Rule), 4
        assert name_of(own.Rule) != before and AGGREGATOR.find(before)()() == 3
        for given in helper, helper.attack_after_training:
            attack = ATTACK.build(first_scenario({"attacks": [given]}).attacks[0], fedwitness.Attack)
            assert attack.attack_after_training({"w": 1}, None) == {"w": 4}
        with pytest.raises(fedwitness.InputError, match="imports your module 'my_helper'"):
            name_of(notebook(rule.format("", "import my_helper")).Rule)
    finally:
        del sys.modules["my_helper"]


def test_a_package_whose_modules_import_each_other_is_stored_whole(notebook, tmp_path, monkeypatch):
    write(tmp_path / "my_package/__init__.py", "import my_package.inner\nBY = 3")
    write(tmp_path / "my_package/inner.py", "import my_package\ndef by(): return my_package.BY")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        own = notebook("import my_package\ndef build(): return my_package.inner.by()")
        entry = first_scenario({"model": own.build}).model
    finally:
        del sys.modules["my_package"], sys.modules["my_package.inner"]
    shutil.rmtree(tmp_path / "my_package")
    assert MODEL.bind(entry)() == 3


def test_each_form_in_a_sweep_and_in_overrides(notebook):
    own = notebook()
    tampered = own.Clip(3)
    tampered.extra = "kept"
    sweep = {"model": [own.Net, partial(own.Net, width=9)], "defenses": [[own.Clip(2, "top")], [tampered]]}
    plan = load_plan({"sweep": sweep, "metrics": [lambda context: {"n": context}]}, {"data": own.data})
    assert [label[:4] for label in set(labels_of(plan.axes["model"]))] == ["Net@", "Net@"]
    (_, first), *_, (_, last) = plan.runs
    assert first.model.parameters == {"width": 4} and MODEL.bind(last.model)().hidden.out_features == 9
    assert first.defenses[0].parameters == {"bound": 2, "mode": "top"}
    assert DEFENSE.build(last.defenses[0], fedwitness.Defense).extra == "kept"
    assert METRIC.build(first.metrics[0])(7) == {"n": 7} and DATA.bind(first.data)().digest() == own.data.digest()
    assert name_of(AGGREGATOR.find("median")) == "median" != name_of(type("median", (own.Damped,), {}))
    with pytest.raises(fedwitness.InputError, match=r"defenses\.0\.mode: should be 'both' or 'top'"):
        load_plan({"defenses": [own.Clip(mode="neither")]})


def test_a_stored_model_keeps_its_dtypes_and_its_ties():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    net[1].weight = net[0].weight.requires_grad_(False)
    copy = MODEL.bind(first_scenario({"model": net}).model)()
    assert copy[0].weight is copy[1].weight and not copy[0].weight.requires_grad and copy[0].bias.requires_grad
    torch.testing.assert_close(copy.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cell", "key", "problem"),
    [
        ("import threading; LOCK = threading.Lock(); it = lambda: LOCK", "model", "reads the global 'LOCK'"),
        ("it = lambda: globals()['x']", "model", r"calls globals\(\)"),
        ("import math as it", "server.aggregator", "math is a module"),
        ("it = object()", "data", "give a fedwitness.DataSet"),
        ("it = [lambda update: update]", "attacks", "must be one of attack_data"),
    ],
)
def test_what_cannot_be_stored_gets_one_error(notebook, tmp_path, cell, key, problem):
    with pytest.raises(fedwitness.InputError, match=f"{key}.*{problem}"):
        fedwitness.run({}, tmp_path / "run", {key: notebook(cell).it})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b"FACTOR", b"FACTOS", "is damaged"),
        (b'"format": 1', b'"format": 2', "later"),
        (b'"3.', b'"2.', "only in Python"),
    ],
)
def test_a_changed_file_is_never_unpickled(notebook, clean_run, tmp_path, old, new, problem):
    source = object_names.KNOWN[name_of(notebook().Damped)].path
    (file := tmp_path / source.name).write_bytes(source.read_bytes().replace(old, new))
    with pytest.raises(fedwitness.InputError, match=problem):
        fedwitness.audit(clean_run, rules=[file])
