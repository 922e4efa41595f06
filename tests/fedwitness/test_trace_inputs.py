"""However a user saves inputs, `trace` must give the model what training gave it, or name what is wrong."""

import numpy as np
import pytest
import torch

from fedwitness import InputError
from fedwitness.chaincode import records
from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import split_rows
from fedwitness.fl_nodes.events import ignore
from fedwitness.forensics.run_data import task_format
from fedwitness.inference.inputs.reading import read_inputs
from fedwitness.scenarios.schema import Data
from tests.support.running import DATA, needs_data, write

HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


class Task:
    """A data set, as `trace` knows it from a run folder, and from the ledger `alone`."""

    def __init__(self, **keys):
        settings = Data.check(keys | ({"renumber": True} if keys["name"] == "npz" else {}))
        self.data = data = load_data(settings, ignore)
        spec = records.ModelSpec(
            name="mlp",
            input_mean=list(data.mean),
            input_std=list(data.std),
            input_shape=list(data.input_shape),
            encoding=encoding_of(data),
            tensors=[records.Tensor(name="w", shape=[len(data.vocabulary), 2], dtype="float32", buffer=False)],
        )
        self.whole, self.alone = task_format(spec, settings, data), task_format(spec, None, None)

    def check(self, given, rows, formats=None):
        """The inputs must come out as these rows of the test split do."""
        expected = self.data.test[np.array(rows)]
        for known in formats or (self.whole, self.alone):
            x, y = read_inputs(given, known, notes := [])
            assert (x.shape, x.dtype, y.tolist()) == (
                expected.x.shape,
                self.data.inputs(expected).dtype,
                list(expected.y),
            )
            np.testing.assert_allclose(x, self.data.inputs(expected), atol=1e-4)
        return notes

    def refuses(self, given, cause):
        with pytest.raises(InputError, match=cause):
            read_inputs(given, self.whole, [])


def saved(folder, **arrays):
    np.savez(folder / "inputs.npz", **arrays)
    return folder / "inputs.npz"


@pytest.fixture(scope="module")
def digits():
    return Task(name="mnist-sample")


@pytest.mark.parametrize(
    ("form", "says"),
    [
        (lambda x: x, ""),
        (lambda x: x[:, 0], ""),
        (lambda x: x.transpose(0, 2, 3, 1), ""),
        (lambda x: x.reshape(3, 784).astype(np.int64), ""),
        (lambda x: x.astype(np.float16), ""),
        (lambda x: x / 255, "multiplied by 255"),
        (lambda x: (x.astype(np.float32) / 255 - 0.1307) / 0.3081, "standardised already"),
    ],
)
def test_grey_images(digits, form, says, tmp_path):
    x, y = digits.data.test[np.array([0, 700, 1999])]
    assert says in "".join(digits.check(saved(tmp_path, X=form(x), Y=y), [0, 700, 1999]))
    assert bool(says) == bool(digits.check((form(x)[1], y[1]), [700]))


def test_labels_and_containers(digits, tmp_path):
    x, y = digits.data.test[np.array(rows := [0, 700, 1999])]
    for labels in y[:, None], y.astype(float), y.astype(str), y.astype(bytes), np.eye(10)[y], y.tolist():
        digits.check({"x": x, "y": labels}, rows)
    digits.check((torch.tensor(x, dtype=torch.float32, requires_grad=True), torch.tensor(y)), rows)
    digits.check(saved(tmp_path, x_train=x[:1], y_train=y[:1], x_test=x, y_test=y), rows)
    digits.check((x[[1, 1]], y[1]), [700, 700])
    lines = [["label", *(f"pixel{n}" for n in range(784))], [y[1], *x[1].ravel()]]
    digits.check(write(tmp_path / "digits.csv", "\n".join(",".join(map(str, line)) for line in lines)), [700])


def test_what_cannot_be_told_is_refused(digits, tmp_path):
    x, y = digits.data.test[np.arange(3)]
    digits.refuses((x / 127.5 - 1, y), "from -1 to 1, so their scale cannot be told")
    digits.refuses((x * 256.0, y), "scale cannot be told")
    digits.refuses((x[..., :20], y), r"shape \(3, 1, 28, 20\), and one input of the task has the shape \(1, 28, 28\)")
    digits.refuses((x, y[:2]), r"3 inputs, and y has the shape \(2,\)")
    digits.refuses((x, [0, 1, 10]), "no class 10. Its classes are 0, 1, 2")
    digits.refuses((x * np.nan, y), "NaN")
    digits.refuses((x[:0], y[:0]), "no input")
    digits.refuses(x, "a pair")
    digits.refuses(saved(tmp_path, images=x, labels=y), "inputs.npz: it holds 'images', 'labels', and not")
    digits.refuses(saved(tmp_path, x=x, y=y.astype(object)), "Python objects")
    (cut := tmp_path / "cut.npz").write_bytes(saved(tmp_path, x=x, y=y).read_bytes()[:999])
    digits.refuses(cut, "not a whole .npz")
    np.save(tmp_path / "x.npy", x)
    digits.refuses(tmp_path / "x.npy", "one array, with no labels")
    digits.refuses(tmp_path / "none.npz", "No such file")


def test_colour_images_from_0_to_1_with_labels_from_1(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 8, 6, 3), dtype=np.uint8)
    x, y = pixels / 255, np.arange(20) % 2 + 1
    task = Task(name="npz", path=str(saved(tmp_path, x_train=x, y_train=y, x_test=x, y_test=y)))
    assert task.check((x[:2], [1, 2]), [0, 1]) == task.check((x[3].transpose(2, 0, 1), 2), [3]) == []
    assert "divided by 255" in task.check((pixels[3], 2), [3])[0]
    task.refuses((x[0], 0), "no class 0. Its classes are 1, 2")
    task.refuses((x.reshape(20, -1), y), "order of the axes")


@pytest.mark.parametrize("shape", [(3,), (16, 3)])
def test_features_and_sensors_are_in_their_own_units(shape, tmp_path):
    x, y = np.random.default_rng(0).normal([50, 120, 0], [10, 15, 1], (40, *shape)), np.arange(40) % 2
    task = Task(name="npz", path=str(saved(tmp_path, x_train=x, y_train=y, x_test=x, y_test=y)))
    for row in range(40):
        task.check((x[row], y[row] == 1), [row])
    task.refuses(task.data.test, "look standardised already")


@needs_data
def test_each_row_of_a_hospitals_table_alone(tmp_path):
    files, names = sorted((DATA / "heart").glob("processed.*")), HEART.split(",")
    keys = {"columns": names, "label": "num", "relabel": {2: 1, 3: 1, 4: 1}, "categorical": ["cp", "slope", "thal"]}
    task = Task(name="csv", path=list(map(str, files)), **keys)
    lines = [file.read_text().splitlines() for file in files]
    held_out = np.concatenate(lines)[split_rows(list(map(len, lines)), 0.2)[1]].tolist()
    task.check(write(tmp_path / "all.data", "\n".join(held_out)), range(184), [task.whole])
    for row in range(0, 184, 9):
        *cells, label = held_out[row].split(",")
        cells = [cell.replace(".", ",") for cell in (str(min(1, int(label))), *reversed(cells))]
        table = f"Complaints\n\nID;{';'.join(reversed(names)).upper()}\np-17;{';'.join(cells)}\n"
        task.check(write(tmp_path / "row.csv", table), [row])


def test_a_table_with_words(tmp_path):
    rows = [f"{20 + n},{('red', 'blue', '')[n % 3]},{('ill', 'well')[n % 2]}" for n in range(30)]
    rows[::4] = [row.replace(row[:2], "-9") for row in rows[::4]]
    path = write(tmp_path / "train.csv", "\n".join(["age,colour,state", *rows]))
    task = Task(name="csv", path=str(path), label="state", categorical=["colour"], missing=[-9])

    def table(*lines, header="age,colour,state"):
        return write(tmp_path / "bad.csv", "\n".join([header, *lines]))

    held_out = [rows[n] for n in split_rows([30], 0.2)[1]]
    assert task.check(table(*held_out, "Exported today,,"), range(6))[0].startswith("Left out 1 row with no label.")
    task.refuses(
        table("30,red,ill", "30,green,ill"), "line 3, column 'colour': the task knows no 'green', only blue, red"
    )
    task.refuses(
        table("30,red,sick"), "line 2, column 'state': the task has no class 'sick'. Its classes are ill, well"
    )
    task.refuses(table("thirty,red,ill"), r"line 2, column 'age': 'thirty' is not a number\.$")
    task.refuses(table("red,ill", header="colour,state"), "lacks 1 column of the task: age")
    task.refuses(table("30,red", header="age,colour"), "no header with a column 'state'")
    task.refuses(table("30,31,red,ill", header="age,age,colour,state"), "two columns are named 'age'")
    task.refuses(table(), "no rows")


def test_a_table_that_differs_from_training_files_with_no_header(tmp_path):
    rows = [f"{20 + n},{n or '?'},{('red', 'blue')[n % 2]},{n % 2}" for n in range(30)]
    path, names = write(tmp_path / "train.csv", "\n".join(rows * 5)), ["age", "dose", "colour", "state"]
    task = Task(name="csv", path=str(path), columns=names, label="state", categorical=["colour"])
    read_inputs(write(tmp_path / "usual.csv", "30,?,red,1"), task.whole, notes := [])
    assert not notes
    read_inputs(write(tmp_path / "gaps.csv", "?,?,,1"), task.whole, notes)
    assert notes[0].startswith("Cells are missing in age, colour, where the training rows had none")
    task.refuses(write(tmp_path / "other.csv", "age,dose,colour,target\n30,1,red,1"), "no header with a column 'state'")


def test_texts_need_the_vocabulary(tmp_path):
    for part in "train", "test":
        write(tmp_path / f"{part}.csv", f'1,,"A red, red rose"\n14,,"The {part} of a long rose garden"\n')
    task = Task(name="dbpedia", path=str(tmp_path), length=5)
    table = write(tmp_path / "bad.csv", 'id,text,label\n7,"The test of a long rose garden",14\n8,a RED red rose,1')
    task.check(table, [1, 0], [task.whole])
    task.check(tmp_path / "test.csv", [0, 1], [task.whole])
    task.check(("A red, red rose", 0), [0], [task.whole])
    task.check(task.data.test, [0, 1])
    task.refuses((task.data.test.x + 99, [0, 13]), "token numbers below")
    with pytest.raises(InputError, match="only a digest of the vocabulary"):
        read_inputs(table, task.alone, [])
