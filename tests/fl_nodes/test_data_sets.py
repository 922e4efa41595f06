"""The readers: on real files where there are some, and else on small ones in the same format."""

import gzip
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
from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.data.samples import split_rows
from fedwitness.fl_nodes.events import ignore
from fedwitness.scenarios.schema import Data
from tests.support.data import load
from tests.support.running import DATA, needs_data, write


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


def test_a_file_that_an_archive_lacks_is_named(tmp_path):
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "train.csv", "1,title,text\n"), "dbpedia_csv/train.csv")
    with pytest.raises(BadSetting, match=r"it holds no dbpedia_csv/test\.csv"):
        load("dbpedia", tmp_path / "set.tar.gz")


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
        ({"x": x, "y": y, "x_test": x, "y_test": y}, "x_test, which would not be read"),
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


def arrays(folder, x, y, **settings):
    np.savez(folder / "a.npz", x=x, y=y)
    return load("npz", folder / "a.npz", **settings)


def windows(*shape):
    """Each place on the last axis has a unit of its own."""
    return np.random.default_rng(0).normal(1, 0.1, (20, *shape)) * 1000.0 ** (np.arange(shape[-1]) % 3 - 1)


@pytest.mark.parametrize(("shape", "layout"), [((16, 3), None), ((128, 9), None), ((4, 20), "sensors")])
def test_each_sensor_is_scaled_on_its_own(tmp_path, shape, layout):
    data = arrays(tmp_path, windows(*shape), np.arange(20) % 2, layout=layout)
    inputs = data.inputs(data.train)
    assert inputs.shape == (16, *shape)
    np.testing.assert_allclose([inputs.mean(axis=(0, 1)) + 1, inputs.std(axis=(0, 1))], 1, atol=1e-4)
    raw = windows(*shape)[split_rows([20], 0.2)[0]]
    np.testing.assert_allclose((raw - data.feature_mean) / data.feature_std, inputs, atol=1e-5)


@pytest.mark.parametrize("x", [windows(3, 128), windows(62, 47), windows(12, 12), np.zeros((20, 16, 3), np.uint8)])
def test_arrays_that_may_be_images_or_sensors_get_a_question(tmp_path, x):
    with pytest.raises(BadSetting, match=r"data\.layout: .* may be grey images, or \d+ steps of \d+ sensors"):
        arrays(tmp_path, x, np.arange(20) % 2)
    assert arrays(tmp_path, x, np.arange(20) % 2, layout="images").input_shape == (1, *x.shape[1:])


@pytest.mark.parametrize("scale", [np.uint8(1), 1 / 255])
def test_grey_images_need_no_channel_axis(tmp_path, scale):
    x, y = load("mnist-sample").train[:50]
    data = arrays(tmp_path, x[:, 0] * scale, y)
    assert data.input_shape == (1, 28, 28) and len(data.mean) == 1


@pytest.mark.parametrize("labels", [[1, 2], [-1, 1], [0, 3, 7], [10**6, 10**7]])
def test_the_labels_that_occur_are_numbered_from_zero(tmp_path, labels):
    x, y = np.arange(12.0)[:, None], np.resize(labels, 12)
    data = arrays(tmp_path, x, y)
    assert (data.classes, data.meaning[0]) == (len(labels), f"the class y = {labels[0]}")
    assert np.take(labels, data.train.y).tolist() == y[split_rows([12], 0.2)[0]].tolist()
    assert load("synthetic", leaf(tmp_path, x.tolist(), y.tolist())).classes == len(labels)


@pytest.mark.parametrize(("labels", "hints"), [(np.arange(50) * 7, True), (np.arange(1, 51), False), ([0, 9], False)])
def test_many_labels_with_gaps_hint_at_regression(tmp_path, labels, hints):
    data = arrays(tmp_path, np.arange(100.0)[:, None], np.resize(labels, 100))
    assert (data.classes, "objective: regression" in data.notes[0]) == (len(labels), hints)


def test_labels_keep_their_numbers_if_asked_or_one_hot(tmp_path):
    x, y = np.arange(12.0)[:, None], np.resize([1, 3], 12)
    for data in arrays(tmp_path, x, y, renumber=False), arrays(tmp_path, x, np.eye(4)[y]):
        assert (data.classes, set(data.train.y)) == (4, {1, 3})


def test_a_scenario_that_the_first_release_stored_is_read_as_it_was(tmp_path):
    np.savez(tmp_path / "a.npz", x=windows(16, 3), y=np.resize([1, 2], 20))
    data = load_data(Data(name="npz", path=str(tmp_path / "a.npz"), test_fraction=0.2), ignore)
    assert (data.input_shape, data.classes) == ((1, 16, 3), 3)


def test_only_tables_come_as_a_list(tmp_path):
    with pytest.raises(BadSetting, match="npz reads one file or folder"):
        load("npz", [str(tmp_path / "a.npz"), str(tmp_path / "b.npz")])


def pictures(folder, classes=("pear", "apple"), count=5, size=(8, 6), mode="RGB"):
    for shade, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for n in range(count):
            Image.new("RGB", size, (200 * shade, n, 0)).convert(mode).save(folder / name / f"{n}.PNG")
    return folder


def test_a_folder_of_pictures_has_a_class_for_each_folder(tmp_path):
    pictures(tmp_path)
    for litter in ".DS_Store", "apple/Thumbs.db", "apple/._0.png", ".ipynb_checkpoints/0.png", "pear/notes.txt":
        write(tmp_path / litter, "")
    data = load("image-folder", tmp_path)
    assert (len(data.train), len(data.test), data.input_shape) == (8, 2, (3, 6, 8))
    assert data.meaning == ["the class folder = apple", "the class folder = pear"]
    assert data.train.x[:, 0, 0, 0].tolist() == (200 - 200 * data.train.y).tolist()
    assert data.notes == ["Left out what is not a picture in a class's folder: pear/notes.txt."]


def test_large_pictures_keep_their_order_and_grey_ones_join_those_in_colour(tmp_path):
    pictures(tmp_path / "train", "a", count=20, size=(256, 256), mode="L")
    pictures(tmp_path / "train", "b", count=20, size=(256, 256))
    pictures(tmp_path / "test", "a", count=1)
    files = sorted((tmp_path / "train").glob("*/*"))
    expected = [list(Image.open(file).convert("RGB").getpixel((0, 0))) for file in files]
    assert load("image-folder", tmp_path, size=4).train.x[:, :, 0, 0].tolist() == expected


def test_train_and_test_folders_are_splits_and_not_classes(tmp_path):
    for split, count in ("train", 3), ("val", 2), ("Test", 1):
        pictures(tmp_path / split, count=count, mode="L")
    data = load("image-folder", tmp_path)
    assert (data.train.y.tolist(), data.test.y.tolist(), data.input_shape) == ([0, 0, 0, 1, 1, 1], [0, 1], (1, 6, 8))
    (tmp_path / "train").rename(tmp_path / "training_set")
    with pytest.raises(BadSetting, match="looks like a split, not a class"):
        load("image-folder", tmp_path)


def test_scans_of_12_bits_are_not_cut_to_16_greys(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((6, 8), 4095, np.uint16)).save(tmp_path / name / "0.png")
    with pytest.raises(BadSetting, match="use only the low ones"):
        load("image-folder", tmp_path)


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    pictures(tmp_path / "train", "ab"), (folder := tmp_path / "test" / "a").mkdir(parents=True)
    Image.fromarray(np.full((6, 8), 100 * 257, np.uint16)).save(folder / "0.png")
    Image.new("RGBA", (8, 6), (0, 0, 0, 0)).save(folder / "1.png")
    (turned := Image.Exif())[0x0112] = 6
    Image.new("L", (6, 8), 50).save(folder / "2.jpg", exif=turned)
    assert load("image-folder", tmp_path).test.x[:, 0, 0, 0].tolist() == [100, 255, 50]
    Image.new("L", (20, 20)).save(folder / "3.png")
    with pytest.raises(BadSetting, match=r"data\.size: .*3\.png is 20x20"):
        load("image-folder", tmp_path)
    assert load("image-folder", tmp_path, size=4).input_shape == (3, 4, 4)
    write(folder / "4.png", "<html>")
    with pytest.raises(BadSetting, match=r"cannot read the picture .*4\.png"):
        load("image-folder", tmp_path, size=4)
