"""An exported model must answer as the trained one did, and `verify` must notice any change to it."""

import csv
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tarfile
import textwrap
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

import fedwitness
from fedwitness import DamagedLedger, InputError
from fedwitness.chaincode import records
from fedwitness.experiment.data import load_data
from fedwitness.exporting.description import Description
from fedwitness.fl_nodes.data.samples import split_rows
from fedwitness.fl_nodes.events import ignore
from fedwitness.inference.inputs.reading import read_raw
from fedwitness.ledger_gateway.embedded.ledger import EmbeddedLedger
from fedwitness.network.consortium import open_consortium
from tests.support.in_process import DirectGateway, play
from tests.support.running import DATA, ROOT, cli, needs_data, read_json, write

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

NAMES = ["id", "age", "dose", "ward", "grade", "state"]
TABLE = {"name": "csv", "columns": NAMES, "label": "state", "categorical": ["ward", "grade"], "ignore": ["id"]}
TABLE |= {"relabel": {"worse": "=ill"}, "missing": [-9]}
MADE_IN = "/tmp/stored-runs"
NET = """
    from torch import nn


    def build(input_shape):
        shared = nn.Linear(6, 6)
        layers = nn.Linear(input_shape[0], 6), nn.BatchNorm1d(6), shared, nn.ReLU(), shared, nn.Dropout(0.5)
        model = nn.Sequential(*layers, nn.Linear(6, 1), nn.Sigmoid())
        model[0].requires_grad_(False)
        return model
"""


def patients(count=120):
    rng = np.random.default_rng(0)
    for n, age in enumerate(rng.normal(50, 10, count)):
        state = ("=ill", "worse")[n % 2] if age + rng.normal(0, 4) > 50 else "-1"
        dose = rng.choice([f"{rng.uniform(0, 3):.2f}", "-9", "?"], p=[0.8, 0.1, 0.1])
        yield [f"p{n}", f"{age:.1f}", str(dose), ("east", "West, 2", "")[n % 3], str(n % 4 * 2), state]


def table(path, rows, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def held_out(rows):
    return [rows[n] for n in split_rows([len(rows)], 0.2)[1]]


def trained(folder, rows=None, data=TABLE, **keys):
    data = data | {"path": str(table(folder / "train.csv", rows or list(patients())))}
    return play(folder / "run", data=data, clients={"count": 2, "epochs": 3}, **keys)


def both_ways(folder, inputs, **options):
    """Predict with the weights, and require the same of the ONNX file."""
    result, other = (fedwitness.predict(folder, inputs, onnx=way, **options) for way in (False, True))
    for name, values in result.columns.items():
        expected = values.tolist() if values.dtype == object else pytest.approx(values, rel=1e-5, abs=1e-6)
        assert other.columns[name].tolist() == expected
    return result


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ward")
    played = trained(folder)
    played.model = fedwitness.export(played.folder, folder / "model", onnx=True).folder
    played.rows = held_out(list(patients()))
    played.result = both_ways(played.model, table(folder / "test.csv", played.rows))
    return played


@pytest.fixture
def copy(ward, tmp_path):
    return shutil.copytree(ward.model, tmp_path / "model")


def test_held_out_rows_become_trainings_inputs_and_get_its_score(ward):
    data, task = load_data(ward.scenario.data, ignore), Description.read(ward.model).task_format()
    inputs = read_raw(ward.model.parent / "test.csv", task, [], needs_labels=False).encoded(task)
    is_filled = np.abs(data.test.x) < 1e-12  # The ledger has a column's mean after filling, which may round otherwise.
    assert (np.where(is_filled, 0, inputs) == np.where(is_filled, 0, data.inputs(data.test))).all()
    assert np.abs(inputs[is_filled]).max() < 1e-12
    scored = ward.rounds[-1]
    assert ward.result.metrics["accuracy"] == ward.finish.accuracy > 0.6
    assert ward.result.metrics["loss"] == pytest.approx(scored.loss)
    assert (ward.result.labelled, ward.result.positive, set(ward.result.predictions)) == (24, "=ill", {"-1", "=ill"})


def test_a_table_as_people_save_it(ward, tmp_path):
    commas = [[cell.replace(".", ",") for cell in row] for row in ward.rows]
    forms = [
        table(tmp_path / "a.csv", [row[:-1] for row in ward.rows]),
        table(tmp_path / "b.csv", [[*row[-2:0:-1], "x"] for row in [NAMES, *ward.rows]]),
        table(tmp_path / "c.csv", [["Age of patients"], [], list(map(str.upper, NAMES)), *commas], ";", "utf-8-sig"),
        table(tmp_path / "d.csv", [NAMES, *([cell.upper() for cell in row[:-1]] + [""] for row in ward.rows)], "\t"),
    ]
    result = fedwitness.predict(ward.model, forms)
    assert result.probabilities == pytest.approx(np.tile(ward.result.probabilities, (4, 1)))
    assert (result.labelled, result.files[::24]) == (24, list(map(str, forms)))
    other = table(
        tmp_path / "e.csv", [["dose", "é", "ward", "grade", "age"], ["none", "", "", "2.0", 50]], ",", "cp1252"
    )
    result = both_ways(ward.model, other, overrides={"data.encoding": "cp1252", "data.missing": ["none"]})
    usual = both_ways(ward.model, table(tmp_path / "f.csv", [["p", "50", "?", "", "2"]]))
    assert result.probabilities.tolist() == usual.probabilities.tolist()


def test_what_would_give_wrong_answers_is_named(ward, tmp_path):
    def given(*rows):
        return table(tmp_path / "in.csv", [NAMES, *rows])

    standardised = [[row[0], n / 9 - 1, 1 - n / 8, *row[3:]] for n, row in enumerate(ward.rows)]
    for inputs, cause in [
        (
            lambda: given(["p", 50, 1, "north", 2, ""]),
            "line 2, column 'ward': the task knows no 'north', only West, 2,",
        ),
        (lambda: given(*standardised), "look standardised already"),
        (lambda: given(["p", 1e300, 1, "east", 2, ""]), "finite"),
        (lambda: np.ones((3, 4)), "10 features of a table's 4 columns. Give the rows as a CSV file"),
        (lambda: table(tmp_path / "in.csv", [[1, 2, 3]]), r"no header with the task's columns \(age, dose"),
        (lambda: tmp_path, "takes no pictures"),
    ]:
        with pytest.raises(InputError, match=cause):
            fedwitness.predict(ward.model, inputs(), tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
    result = fedwitness.predict(ward.model, given(["p", 600, 1, "east", 2, "well"], ["Total", "", "", "", "", ""]))
    assert (len(result), result.metrics) == (2, {})
    for words in "values of age lie over 10", "has a value in 1 row, first in line 3", "has no class 'well'":
        assert words in " ".join(result.notes)


def test_the_commands_and_a_csv_that_holds_no_formula(ward, copy, tmp_path):
    out, rows = tmp_path / "out.csv", ward.model.parent / "test.csv"
    assert f"auc          {ward.result.metrics['auc']:.4f}" in cli("predict", copy, rows, "--onnx", "--out", out).stdout
    assert list(read(out)[0]) == ["prediction", "probability_-1", "probability_=ill"]
    assert [row["prediction"] for row in read(out)] == [p.replace("=", "'=") for p in ward.result.predictions]
    fedwitness.predict(copy, rows, out)
    assert [np.float32(row["probability_-1"]) for row in read(out)] == ward.result.probabilities[:, 0].tolist()
    for precious in rows, copy / "model.json":
        with pytest.raises(InputError, match="Name a new file"):
            fedwitness.predict(copy, rows, precious)
    assert "history valid" in cli("export", ward.folder, "--out", tmp_path / "plain").stdout
    (tmp_path / "plain/README.md").unlink()
    assert "card: README.md is not" in cli("verify", tmp_path / "plain", ward.folder, code=1).stdout


def test_onnx_runtime_alone_takes_raw_values(ward):
    session = onnxruntime.InferenceSession(ward.model / "model.onnx")
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])

    def value(column, cell):
        return np.nan if cell in ("", "?", "-9") else column.get("categories", {}).get(cell, cell)

    x = np.array([[value(column, row[NAMES.index(column["name"])]) for column in columns] for row in ward.rows], float)
    assert session.run(["prediction"], {"x": x})[0].tolist() == ward.result.predictions.tolist()
    onnx.checker.check_model(ward.model / "model.onnx", full_check=True)


def test_the_card_tells_the_history(ward):
    card = (ward.model / "README.md").read_text()
    for words in "after 3 rounds", "| `client-1` | 48 | 3 | 0 |", "`West, 2`", "**valid**", "on its own test data":
        assert words in card
    assert f"| `accuracy` | {ward.finish.accuracy:.4g} |" in card


def replace(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def forge(folder, name, change):
    """Change a file, and its digest wherever the folder names it."""
    before = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    change(folder / name)
    for file in "model.json", "README.md":
        replace(folder / file, before, hashlib.sha256((folder / name).read_bytes()).hexdigest())


def other_weights(path):
    save_file({name: -values for name, values in load_file(path).items()}, path)


def other_graph(path):
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "ArgMax").op_type = "ArgMin"
    onnx.save(model, path)


def other_scaling(folder):
    values = read_json(folder / "model.json")
    values["model"]["encoding"]["feature_mean"][0] += 1e-9
    (folder / "model.json").write_text(json.dumps(values))


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        (lambda folder: None, ""),
        (lambda folder: other_weights(folder / "model.safetensors"), "weights"),
        (lambda folder: forge(folder, "model.safetensors", other_weights), "history weights card"),
        (other_scaling, "preprocessing"),
        (lambda folder: replace(folder / "model.json", "the class state = -1", "the class state = ok"), "classes"),
        (lambda folder: replace(folder / "model.json", '"worse"', '"better"'), "preprocessing"),
        (lambda folder: replace(folder / "model.json", '"mlp"', '"cnn"'), "model"),
        (lambda folder: replace(folder / "model.json", "{", "["), "model"),
        (lambda folder: replace(folder / "README.md", "no secure", "secure"), "card"),
        (lambda folder: other_graph(folder / "model.onnx"), "onnx"),
        (lambda folder: forge(folder, "model.onnx", other_graph), "onnx"),
        (lambda folder: (folder / "model.onnx").unlink(), "onnx"),
    ],
)
def test_verify_names_what_was_changed(ward, copy, change, parts):
    change(copy)
    found = fedwitness.verify(copy, ward.folder)
    assert (set(found.problems), bool(found)) == (set(parts.split()), not parts)


def test_predict_refuses_a_damaged_folder_or_a_later_format(ward, copy):
    other_weights(copy / "model.safetensors")
    with pytest.raises(InputError, match=r"model.safetensors is missing or has changed"):
        fedwitness.predict(copy, ward.model.parent / "test.csv")
    replace(copy / "model.json", '"format": 1', '"format": 2')
    with pytest.raises(InputError, match="has format 2"):
        fedwitness.verify(copy, ward.folder)


def test_evidence_serves_as_the_run_and_no_other_history_does(ward, tmp_path):
    evidence = fedwitness.evidence(ward.folder, tmp_path / "evidence")
    assert fedwitness.verify(ward.model, evidence)
    assert fedwitness.verify(fedwitness.export(evidence, tmp_path / "model"), ward.folder)
    shutil.copytree(ward.folder / "ledger", tmp_path / "bare/ledger")
    found = fedwitness.verify(ward.model, tmp_path / "bare")
    assert (found.problems, found.verdict) == ({}, "incomplete")
    twin = trained(tmp_path)
    assert twin.finish.sha256 == ward.finish.sha256
    assert list(fedwitness.verify(ward.model, twin.folder).problems) == ["history"]
    other_weights(evidence.folder / f"nodes/server/models/{ward.finish.sha256}.safetensors")
    assert list(fedwitness.verify(ward.model, evidence).problems) == ["ledger"]
    with pytest.raises(DamagedLedger):
        fedwitness.export(evidence, tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_a_cheating_servers_model_is_not_verified_and_its_card_says_why(tmp_path):
    played = trained(tmp_path, attacks=[{"name": "replace-global", "from_round": 2, "to_round": 2}])
    model = fedwitness.export(played.folder, tmp_path / "model")
    assert model.verdict == "invalid"
    assert "| proof | `wrong-aggregate` | `server` | 1 |" in (model.folder / "README.md").read_text()
    assert "the server broke" in fedwitness.verify(model, played.folder).problems["ledger"]
    values = read_json(model.folder / "model.json") | {"audit": {"verdict": "valid", "findings": []}}
    (model.folder / "model.json").write_text(json.dumps(values))
    assert "card" in fedwitness.verify(model, played.folder).problems


def test_the_card_gives_the_privacy_that_was_spent(tmp_path):
    played = trained(tmp_path, defenses=[{"name": "client-dp", "epsilon": 3}], secure_aggregation=True)
    card = (fedwitness.export(played.folder, tmp_path / "model").folder / "README.md").read_text()
    assert "ε = 3 at δ = 1e-05" in card and "The task uses secure aggregation" in card


def test_a_model_that_holds_a_withdrawn_silo_is_exported_only_by_name(ward, tmp_path):
    run = shutil.copytree(ward.folder, tmp_path / "run")
    consortium = open_consortium(run / "keys", ["client-0", "client-1"])
    with closing(EmbeddedLedger(run / "ledger", run / "addresses", consortium.gateway)) as ledger:
        record = records.Withdrawal(task_id="task", node_id="client-1", member_id="client-1", sequence=1)
        DirectGateway(ledger, consortium.clients["client-1"]).submit("nodeWithdraw", record)
    with pytest.raises(InputError, match="still holds the contribution of client-1, which withdrew"):
        fedwitness.export(run, tmp_path / "model")
    for result in fedwitness.export(run, tmp_path / "model", task="task"), fedwitness.verify(ward.model, run):
        assert result.notes == ["This model still holds the contribution of client-1, which withdrew."]


def test_an_own_model_runs_only_if_it_is_named_and_is_the_tasks(tmp_path):
    net, rows = f"{write(tmp_path / 'net.py', NET)}:build", table(tmp_path / "t.csv", held_out(list(patients())))
    played = trained(tmp_path, model=net)
    plain = fedwitness.export(played.folder, tmp_path / "plain")
    assert fedwitness.verify(plain, played.folder)
    with pytest.raises(InputError, match=r"not built in. Name it with --model"):
        fedwitness.predict(plain, rows)
    other = write(tmp_path / "other.py", NET.replace("ReLU", "Tanh"))
    with pytest.raises(InputError, match="another structure"):
        fedwitness.predict(plain, rows, model=f"{other}:build")

    model = fedwitness.export(played.folder, tmp_path / "model", onnx=True, model=net)
    result = both_ways(model, rows, model=net)
    exec((tmp_path / "net.py").read_text(), own := {})
    module, weights = own["build"]((10,)).eval(), load_file(model.folder / "model.safetensors")
    module.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    expected = module(torch.tensor(load_data(played.scenario.data, ignore).test.x)).detach().numpy()
    assert result.probabilities[:, 1:] == pytest.approx(expected, abs=1e-6)
    assert fedwitness.verify(model, played.folder, model=net)
    for name in "0.weight", "4.weight":  # A frozen and a tied one, which the final model's digest does not cover.
        changed = shutil.copytree(plain, tmp_path / name)
        forge(changed, "model.safetensors", partial(save_file, weights | {name: -weights[name]}))
        assert "weights" in fedwitness.verify(changed, played.folder).problems
    with pytest.raises(InputError, match=r"model.onnx must be made again to be checked: .* --model"):
        fedwitness.verify(model, played.folder)


def measurements():
    rng = np.random.default_rng(1)
    rows = [[a, 5000 + 300 * a, b, int(a > 0), "yes" if b > 0 else "no"] for a, b in rng.normal(size=(100, 2)).round(2)]
    rows = [[*row, "|".join(["big"] * row[3] + ["red"] * (row[4] == "yes"))] for row in rows]
    return ["a", "price", "b", "big", "red", "tags"], rows


@pytest.mark.parametrize(
    ("objective", "keys", "columns"),
    [
        ("regression", {"label": "price"}, "prediction"),
        ("regression", {"label": ["price", "big"]}, "prediction_price prediction_big"),
        ("multi-label", {"label": ["big", "red"]}, "prediction probability_big probability_red"),
        ("multi-label", {"label": "tags", "separator": "|"}, "prediction probability_big probability_red"),
    ],
)
def test_numbers_and_several_labels(objective, keys, columns, tmp_path):
    names, rows = measurements()
    ignored = sorted({"price", "big", "red", "tags"}.difference(np.ravel(keys["label"])))
    played = trained(tmp_path, [names, *rows], {"name": "csv", "ignore": ignored, **keys}, objective=objective)
    model = fedwitness.export(played.folder, tmp_path / "model", onnx=True)
    result = both_ways(model, table(tmp_path / "test.csv", [names, *held_out(rows)]), out=tmp_path / "out.csv")
    assert list(read(tmp_path / "out.csv")[0]) == columns.split()
    assert result.metrics["rmse" if objective == "regression" else "f1"] == pytest.approx(played.finish.score)
    if objective == "regression":
        assert np.abs(result.predictions.reshape(20, -1)[:, 0] - [row[1] for row in held_out(rows)]).mean() < 100
    else:
        assert set(result.predictions) == {"", "big", "red", f"big{keys.get('separator', ';')}red"}


def test_an_own_objective_decodes_numbers_only_if_it_is_named(tmp_path):
    code = """
        import numpy as np
        from fedwitness import Regression

        class InThousands(Regression):
            def encode(self, y, data):
                return (y / 1000 - 5).astype(np.float32)

            def decode(self, outputs, data):
                return (outputs.astype(float) + 5) * 1000
    """
    objective, (names, rows) = f"{write(tmp_path / 'own.py', code)}:InThousands", measurements()
    data = {"name": "csv", "label": "price", "ignore": names[3:]}
    played = trained(tmp_path, [names, *rows], data, objective=objective)
    model, test = fedwitness.export(played.folder, tmp_path / "m"), table(tmp_path / "t.csv", [names, *held_out(rows)])
    with pytest.raises(InputError, match="may decode the outputs in its own way"):
        fedwitness.predict(model, test)
    assert fedwitness.predict(model, test, objective=objective).metrics["rmse"] == pytest.approx(played.finish.score)
    with pytest.raises(InputError, match="ONNX: the graph gives other outputs"):
        fedwitness.export(played.folder, tmp_path / "onnx", onnx=True, objective=objective)


def test_pictures_and_arrays(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in ("train", 12), ("test", 3):
        for name, light in ("dark", 0), ("light", 120):
            (folder := tmp_path / "pictures" / split / name).mkdir(parents=True)
            for n in range(count):
                pixels = rng.integers(light, light + 130, (10 + n, 14, 3), np.uint8)
                Image.fromarray(pixels).save(folder / f"{n}.png")
    data = {"name": "image-folder", "path": str(tmp_path / "pictures"), "size": 8}
    played = play(tmp_path / "run", data=data, model="resnet", rounds=1, clients={"count": 2})
    model = fedwitness.export(played.folder, tmp_path / "model", onnx=True)
    write(tmp_path / "pictures/test/notes.txt", "")
    result = both_ways(model, tmp_path / "pictures/test")
    assert (result.metrics["loss"], result.outputs) == (pytest.approx(played.rounds[-1].loss), ["dark", "light"])
    assert result.notes == ["Left out what is not a picture: notes.txt."]
    assert both_ways(model, result.files[4]).probabilities[0] == pytest.approx(result.probabilities[4], abs=1e-6)
    x = load_data(played.scenario.data, ignore).test.x
    np.savez(tmp_path / "x.npz", x.transpose(0, 2, 3, 1) / 255)
    np.save(tmp_path / "x.npy", x)
    for inputs in tmp_path / "x.npz", tmp_path / "x.npy", x:
        assert both_ways(model, inputs).probabilities == pytest.approx(result.probabilities, abs=1e-6)


def test_a_grey_model_takes_colour_files_and_resizes_only_if_asked(tmp_path):
    played = play(tmp_path / "run", rounds=1, clients={"count": 1})
    model, digit = (
        fedwitness.export(played.folder, tmp_path / "model"),
        load_data(played.scenario.data, ignore).test.x[0],
    )
    Image.fromarray(digit[0]).convert("RGB").save(tmp_path / "same.png")
    result = fedwitness.predict(model, tmp_path / "same.png")
    assert (result.probabilities.tolist(), result.notes) == (
        fedwitness.predict(model, digit).probabilities.tolist(),
        [],
    )
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.jpg")
    with pytest.raises(InputError, match=r"is 40x30, and the task's pictures are 28x28. .* --set data.size=28"):
        fedwitness.predict(model, tmp_path / "red.jpg")
    assert "to grey" in fedwitness.predict(model, tmp_path / "red.jpg", overrides={"data.size": 28}).notes[0]


def test_runs_of_the_first_release(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/release-1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    header, *rows = csv.reader((tmp_path / "table.csv").read_text().splitlines())
    test = table(tmp_path / "test.csv", [header, *held_out(rows)])
    for name, net in ("repair", None), ("median-batchnorm", f"{tmp_path}/net.py:build"):
        with pytest.raises(InputError, match=r"early ledger .* is not at hand"):
            fedwitness.export(tmp_path / name, tmp_path / "none")
        replace(tmp_path / name / "scenario.yaml", MADE_IN, str(tmp_path))
        model = fedwitness.export(tmp_path / name, tmp_path / f"{name}-model", onnx=True, model=net)
        accuracy = read_json(tmp_path / name / "summary.json")["accuracy"]
        assert both_ways(model, test, model=net).metrics["accuracy"] == pytest.approx(accuracy)
        assert fedwitness.verify(model, tmp_path / name, model=net)
    stored = ROOT / "tests/fixtures/export-1"
    assert fedwitness.verify(stored, tmp_path / "repair")
    assert fedwitness.predict(stored, test).metrics == fedwitness.predict(tmp_path / "repair-model", test).metrics
    with pytest.raises(InputError, match=r"no task .* has finished"):
        fedwitness.export(tmp_path / "interrupted", tmp_path / "none")


def test_a_keras_model(tmp_path):
    """In a process of its own, since a process with TensorFlow cannot fork."""
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs the extra keras")
    script = f"""
        import fedwitness
        from pathlib import Path
        from tests.fedwitness.test_export import both_ways, ignore, load_data, play

        folder, net = Path({str(tmp_path)!r}), {f"{ROOT}/examples/my_keras_model.py:build"!r}
        played = play(folder / "run", model=net, rounds=1, clients={{"count": 1}})
        model = fedwitness.export(played.folder, folder / "model", onnx=True, model=net)
        result = both_ways(model, load_data(played.scenario.data, ignore).test, model=net)
        assert result.metrics["accuracy"] == played.finish.accuracy
        assert fedwitness.verify(model, played.folder, model=net)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@needs_data
def test_held_out_heart_patients(tmp_path):
    files = sorted((DATA / "heart").glob("processed.*"))
    names = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
    data = {"name": "csv", "path": list(map(str, files)), "columns": names.split(","), "label": "num"}
    data |= {"relabel": {2: 1, 3: 1, 4: 1}, "categorical": ["cp", "slope", "thal"], "partition": "natural"}
    played = play(tmp_path / "run", data=data, rounds=5, clients={"count": 4, "epochs": 2})
    lines = [file.read_text().splitlines() for file in files]
    rows = np.concatenate(lines)[split_rows(list(map(len, lines)), 0.2)[1]]
    model = fedwitness.export(played.folder, tmp_path / "model", onnx=True)
    metrics = both_ways(model, write(tmp_path / "new.data", "\n".join(rows))).metrics
    assert metrics["accuracy"] == played.finish.accuracy
    assert metrics["auc"] >= 0.85
