"""The readers: on real files where there are some, and else on small ones in the same format."""

import csv
import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from fedwitness.errors import BadSetting
from fedwitness.running.data import load_data
from tests.support.running import DATA, first_scenario, needs_data, write


def load(name, path=None, **settings):
    return load_data(first_scenario({"data": {"name": name, "path": path, **settings}}).data, print)


@needs_data
def test_real_femnist():
    data = load("femnist", DATA / "leaf-femnist")
    assert (len(data.train), len(data.test), len(set(data.train.groups)), data.classes) == (14_708, 1685, 105, 62)
    assert data.input_shape == (1, 28, 28) and np.median(data.train.x) == 0
    assert (data.inputs(data.train).mean(), data.inputs(data.train).std()) == pytest.approx((0, 1), abs=1e-3)


@needs_data
def test_real_synthetic():
    data = load("synthetic", DATA / "leaf-synthetic")
    assert (data.train.x.shape, len(data.test), len(set(data.test.groups)), data.classes) == ((3348, 60), 2266, 50, 5)


@needs_data
def test_real_dbpedia_from_a_folder_or_the_archive_and_with_titles(tmp_path):
    data = load("dbpedia", DATA / "dbpedia")
    assert len(data.train) == 8039 and np.bincount(data.test.y).tolist() == [140] * 14
    assert (data.train.y[0], data.vocabulary[data.train.x[0][data.train.x[0] > 0][2]]) == (10, "grows")
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        for name in "train.csv", "test.csv":
            archive.add(DATA / "dbpedia" / "titled_rows.csv", f"dbpedia_csv/{name}")
    assert load("dbpedia", tmp_path / "set.tar.gz").train.y.tolist() == [0] * 14


@needs_data
def test_real_cifar_pixels_in_the_original_format(tmp_path):
    data = load("cifar10", DATA / "cifar10")
    assert data.train.x.shape == (10_000, 3, 32, 32) and data.mean == pytest.approx([125, 123, 114], abs=2)
    batches = {f"data_batch_{n + 1}": data.train[n * 10 : n * 10 + 10] for n in range(5)} | {
        "test_batch": data.test[:10]
    }
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    for name, (x, y) in batches.items():
        (folder / name).write_bytes(pickle.dumps({"data": x.reshape(10, 3072), "labels": y.tolist()}, 3))
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for path in tmp_path, tmp_path / "set.tar.gz":
        assert (load("cifar10", path).train.x == data.train.x[:50]).all()


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(os.getpid))
    with pytest.raises(BadSetting, match="may hold only arrays"):
        load("cifar10", tmp_path)


def test_emnist_is_turned_upright_and_its_letters_count_from_zero(tmp_path):
    images = np.zeros((2, 28, 28), np.uint8)
    images[:, 3, 20] = 9
    with zipfile.ZipFile(tmp_path / "gzip.zip", "w") as archive:
        for part in "train", "test":
            for kind, array in ("images-idx3", images), ("labels-idx1", np.array([1, 26], np.uint8)):
                header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
                archive.writestr(f"gzip/emnist-letters-{part}-{kind}-ubyte.gz", gzip.compress(header + array.tobytes()))
    data = load("emnist", tmp_path / "gzip.zip", split="letters")
    assert (data.train.x[0, 0, 20, 3], data.train.y.tolist(), data.classes) == (9, [0, 25], 26)


def leaf(folder, x, y):
    for part in "train", "test":
        write(
            folder / part / "0.json",
            json.dumps({"users": ["u"], "num_samples": [99], "user_data": {"u": {"x": x, "y": y}}}),
        )
    return folder


def text_of(data, row):
    return [data.vocabulary[token] for token in data.train.x[row] if token]


def test_leafs_other_four_sets(tmp_path):
    data = load("shakespeare", leaf(tmp_path / "a", ["ab" * 40, "ba" * 40], ["a", "é"]))
    assert ("".join(text_of(data, 1)), data.vocabulary[data.train.y[1]]) == ("ba" * 40, "é")

    data = load(
        "sent140",
        leaf(tmp_path / "b", [["1", "date", "q", "user", t, "training"] for t in ("Good day!", "bad")], [1, 0]),
    )
    assert (text_of(data, 0), data.train.y.tolist()) == (["good", "day"], [1, 0])

    chunk, following = ["<BOS>", "so", "true", "<EOS>", "<PAD>"], ["so", "true", "<EOS>", "<PAD>", "<PAD>"]
    data = load(
        "reddit", leaf(tmp_path / "c", [[chunk]], [{"target_tokens": [following], "count_tokens": [[1, 1, 1, 0, 0]]}])
    )
    assert (text_of(data, 0), data.vocabulary[data.train.y[0]]) == (["<BOS>", "so"], "true")

    folder = leaf(tmp_path / "d", ["1.png", "1.png"], [1.0, 0.0])
    Image.new("RGB", (178, 218), (200, 100, 0)).save(folder / "1.png")
    data = load("celeba", folder, images=".")
    assert (data.input_shape, data.train.x[0, :, 0, 0].tolist(), data.train.y.tolist()) == (
        (3, 84, 84),
        [200, 100, 0],
        [1, 0],
    )


def test_npz_layouts(tmp_path):
    x, y = np.arange(10 * 6 * 6 * 3, dtype=np.uint8).reshape(10, 6, 6, 3), np.arange(10) % 3
    np.savez(tmp_path / "a.npz", x=x, y=y)
    np.savez(tmp_path / "b.npz", X=x.transpose(0, 3, 1, 2), y=np.eye(3)[y])
    a, b = (load("npz", tmp_path / name) for name in ("a.npz", "b.npz"))
    assert a.digest() == b.digest() and (a.input_shape, len(a.test), a.classes) == ((3, 6, 6), 2, 3)
    for arrays, message in [
        ({"x": x, "y": y - 1}, "whole numbers from 0"),
        ({"x": x, "y": y + 0.5}, "whole numbers from 0"),
        ({"x": np.full((10, 2), np.nan), "y": y}, "finite"),
        ({"x": x, "y": y.astype(object)}, "allow_pickle"),
        ({"images": x}, "no x_train"),
    ]:
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(BadSetting, match=message):
            load("npz", tmp_path / "bad.npz")


def test_a_users_downloader_runs_once_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDWITNESS_CACHE", str(tmp_path / "cache"))
    code = f"""
        import numpy as np, fedwitness

        def download(folder):
            (folder / "size").write_text("6")
            open({str(tmp_path / "ran")!r}, "x").close()

        def shape(path):
            size = int((path / "size").read_text())
            samples = fedwitness.Samples(np.zeros((size, 1)), np.arange(size))
            return fedwitness.DataSet(samples, samples, size)
    """
    file = write(tmp_path / "mine.py", code)
    own = {"downloader": f"{file}:download", "shaper": f"{file}:shape"}
    (tmp_path / "ran").touch()
    with pytest.raises(BadSetting, match=r"data\.downloader"):
        load("femnist", **own)
    assert not list(tmp_path.glob("cache/own/*"))
    (tmp_path / "ran").unlink()
    assert [load("femnist", **own).classes for _ in range(2)] == [6, 6]


ROWS = [["dose", "weight", "site", "Label"]] + [
    [f"{n / 8:.3f}" if n else "0.5", str(1000 + 17 * n), "Zürich" if n % 3 else "Oslo, N", "ill" if n % 2 else "well"]
    for n in range(12)
]


def table(rows=ROWS, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def edited(row, column, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = cell
    return table(rows)


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load("csv", tmp_path / "t.csv", **{"categorical": ["site"]} | settings)

    return read


def test_a_table_becomes_standardised_features_and_sorted_classes(read):
    data = read(table(), group="weight", test_fraction=0.25)
    rows = ((data.train.groups - 1000) / 17).astype(int)
    assert data.train.x.shape == (9, 3) and data.train.y.tolist() == (1 - rows % 2).tolist()
    doses = np.where(rows, rows / 8, 0.5)
    np.testing.assert_allclose(data.train.x[:, 0], (doses - doses.mean()) / doses.std(), atol=1e-6)


@pytest.mark.parametrize(
    "variant",
    [
        table().encode("utf-8-sig"),
        table(lineterminator="\r"),
        table(quoting=csv.QUOTE_ALL),
        table(delimiter="\t"),
        table([[cell.replace(".", ",") for cell in row] for row in ROWS], ";"),
        table([ROWS[0], *([r[0], f"{int(r[1]):,}", *r[2:]] for r in ROWS[1:])]),
        table(
            [ROWS[0], *([r[0].replace(".", ","), f"{int(r[1]):,}".replace(",", "."), *r[2:]] for r in ROWS[1:])], ";"
        ),
        table([[f" {cell}\u00a0" for cell in row] for row in ROWS]),
        table([[*row, "", ""] for row in ROWS]) + ",,,,,\r\n\r\n",
        "sep=;\nTrial 7;;;\n\n" + table(delimiter=";"),
        edited(2, 2, "Zu\u0308rich"),
        edited(2, 0, "1.25E-01"),
    ],
    ids=range(12),
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(read, variant):
    assert read(variant).digest() == read(table()).digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edited(4, 0, ""), "line 5, column 'dose': '' is not a number. Fill it in"),
        (edited(4, 0, "nan"), "'nan' is not a number"),
        (edited(4, 0, "12 mg"), "list it as categorical"),
        (edited(4, 0, "1,5"), "has a decimal point, but '1,5' in line 5"),
        (edited(4, 3, "Ill"), "'Ill' is 'ill' elsewhere"),
        (edited(4, 3, "il"), "no other row has the class 'il'"),
        (edited(0, 1, "dose"), "two columns are named 'dose'"),
        (edited(0, 1, ""), "has no name"),
        (edited(0, 3, "outcome"), "no header with a column 'label'"),
        (table([*ROWS, ["9", "13000", "Zürich", "Total"]]), "no other row has the class 'Total'"),
        (table([ROWS[0], *([*r[:3], f"2.1{'0' * (n % 2)}"] for n, r in enumerate(ROWS[1:]))]), "'2.10' is '2.1'"),
        (table() + table(), "is not a number"),
        (table() + "1,2\n", "line 14 has 2 cells"),
        (table() + '1,2,"Oslo\n', "unexpected end of data"),
        (table([ROWS[0], *([f"1,{n}00", *r[1:]] for n, r in enumerate(ROWS[1:9]))]), "data.decimal: '1,000'"),
        (table().encode("cp1252"), "not in UTF-8"),
        (table().encode("utf-16"), "not in UTF-8"),
    ],
    ids=range(17),
)
def test_a_table_that_could_be_misread_is_refused_with_its_cause(read, content, message):
    with pytest.raises(BadSetting) as caught:
        read(content)
    assert message in str(caught.value)
