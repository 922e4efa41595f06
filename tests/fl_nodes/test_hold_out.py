"""A silo chooses how many rows it holds out, and can get them as a table."""

import csv
import io

import numpy as np
import pytest

from fedwitness.errors import BadSetting, InputError
from fedwitness.experiment.data import load_data, load_with_digest
from fedwitness.experiment.learner import Learner
from fedwitness.fl_nodes.events import ignore
from fedwitness.scenarios.resolving import as_written, resolve
from tests.support.running import first_scenario


def table(path, count=50, line="{n},{half},{label}", header="id,x,label"):
    rows = (line.format(n=n, half=n / 2, label=n % 2) for n in range(count))
    path.write_text("\n".join([header, *rows]) + "\n")
    return str(path)


def read(path, targets="classes", name="csv", **keys):
    return load_data(first_scenario({"data": {"name": name, "path": path, **keys}}).data, ignore, targets)


def written(data, delimiter=",", samples=None):
    data.held_out_rows.write(out := io.StringIO(), samples)
    return list(csv.reader(io.StringIO(out.getvalue()), delimiter=delimiter))


def ids_of(data, samples):
    return np.rint(samples.x[:, 0] * data.feature_std[0] + data.feature_mean[0]).astype(int).tolist()


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({}, 10),
        ({"test_fraction": 0.5}, 25),
        ({"test_samples": 7}, 7),
        ({"test_fraction": 0}, 0),
        ({"test_samples": 0}, 0),
    ],
)
def test_a_fraction_a_count_or_nothing(tmp_path, keys, count):
    data = read(table(tmp_path / "a.csv"), **keys)
    assert (len(data.train), len(data.test)) == (50 - count, count)
    assert [int(row[0]) for row in written(data)[1:]] == ids_of(data, data.test)
    assert not set(ids_of(data, data.train)) & set(ids_of(data, data.test))


@pytest.mark.parametrize(("targets", "objective"), [("classes", "classification"), ("numbers", "regression")])
@pytest.mark.parametrize("shape", [(4,), (1, 8, 8)])
def test_a_model_is_built_with_nothing_held_out(tmp_path, targets, objective, shape):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(12, *shape)), y=np.arange(12) % 3)
    keys = {"name": "npz", "path": str(tmp_path / "a.npz"), "test_samples": 0}
    scenario = first_scenario({"data": keys, "objective": objective})
    data = load_data(scenario.data, ignore, targets)
    assert len(data.train) == 12 and data.test.y.shape[1:] == data.train.y.shape[1:]
    assert Learner(scenario, data, will_fork=False).engine.evaluate(data.test).loss is None
    with pytest.raises(BadSetting, match="there are none"):
        load_with_digest(scenario.data, ignore, targets)


def test_a_count_survives_in_the_stored_settings(tmp_path):
    scenario = first_scenario({"data": {"name": "csv", "path": table(tmp_path / "a.csv"), "test_samples": 7}})
    assert len(load_data(resolve(as_written(scenario)).data, ignore).test) == 7


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"test_samples": 50}, "test_samples.*none to train on"),
        ({"test_samples": 5, "test_fraction": 0.1}, "not both"),
        ({"test_samples": 0.2}, "test_samples"),
        ({"test_fraction": 20}, "test_fraction"),
    ],
)
def test_a_hold_out_that_cannot_be_is_refused(tmp_path, keys, problem):
    with pytest.raises((BadSetting, InputError), match=problem):
        read(table(tmp_path / "a.csv"), **keys)


def test_a_count_is_refused_for_data_with_its_own_test_split(tmp_path):
    x, y = np.eye(4), np.arange(4) % 2
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    with pytest.raises(BadSetting, match="test split of its own"):
        read(str(tmp_path / "a.npz"), name="npz", test_samples=2)


def test_the_rows_are_written_as_the_file_spells_them(tmp_path):
    """With no header, decimal commas, a quoted cell, blank lines, and rows that lack a label."""
    lines = [f'{n};{n},50;"a;{n}";?;{"" if n % 5 == 0 else n % 3}\r\n' + "\r\n" * (n % 7 == 0) for n in range(60)]
    (tmp_path / "a.data").write_text("".join(lines), newline="")
    keys = {"columns": ["id", "x", "note", "gap", "label"], "ignore": ["note"], "relabel": {"2": "1"}}
    data = read(str(tmp_path / "a.data"), **keys)
    header, *rows = written(data, ";")
    assert header == keys["columns"] and len(rows) == 10
    assert rows == [[str(n), f"{n},50", f"a;{n}", "?", str(n % 3)] for n in ids_of(data, data.test)]


def test_several_files_are_lined_up_by_their_columns(tmp_path):
    first, other = table(tmp_path / "a.csv", 21), table(tmp_path / "b.csv", 9, "{label};{half};10{n}", "label;x;id")
    data = read([first, other], test_samples=11)
    ids = ids_of(data, data.test)
    assert len(ids) == 11 and max(ids) >= 100
    assert written(data)[1:] == [[str(n), str(n % 100 / 2), str(n % 2)] for n in ids]
    assert [int(row[0]) for row in written(data, samples=np.array([0, 10]))[1:]] == [ids[0], ids[10]]
