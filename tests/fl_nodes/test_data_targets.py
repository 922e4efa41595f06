"""Data for regression, multi-label and next-token: users' own arrays, the readers, shares and silos."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from fedwitness.errors import BadSetting
from fedwitness.experiment.data import load_data
from fedwitness.experiment.encoding import as_the_task_reads_it
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.partitions import Dirichlet, Iid, Natural, Shards, TargetClass
from fedwitness.fl_nodes.data.samples import DataError, DataSet, Samples, split_rows
from fedwitness.fl_nodes.data.sharing import share_out
from fedwitness.fl_nodes.data.targets import UNSCORED
from fedwitness.fl_nodes.events import ignore
from tests.support.running import first_scenario, write

X = np.arange(12.0).reshape(4, 3)
TOKENS = np.array([[0, 5, 2, 7], [3, 1, 9, 9], [4, 9, 9, 9]])


def load(targets, name, path=None, **settings):
    return load_data(first_scenario({"data": {"name": name, "path": path, **settings}}).data, ignore, targets)


def own(y, **keys):
    return DataSet(Samples(X, np.array(y)), Samples(X, np.array(y)), **keys)


def in_file_order(data, counts=None):
    order = np.concatenate(split_rows(counts or [len(data.train) + len(data.test)], 0.2))
    return np.concatenate([data.train.y, data.test.y])[np.argsort(order)].tolist()


def task_of(data):
    return SimpleNamespace(encoding=encoding_of(data), input_shape=[*data.input_shape], input_mean=[0], input_std=[1])


def texts(data, tokens):
    return ["".join(data.vocabulary[token] for token in row if token > 0) for row in tokens]


@pytest.fixture
def table(tmp_path):
    def table(targets, lines, **settings):
        return load(targets, "csv", write(tmp_path / "t.csv", "\n".join(lines)), **settings)

    return table


@pytest.mark.parametrize(
    ("y", "wanted", "shape", "width"),
    [
        ([0, 2, 1, 2], "classes", (4,), 3),
        ([0.0, 2.0, 1.0, 2.0], "classes", (4,), 3),
        ([0, 2, 1, 2], "numbers", (4, 1), 1),
        ([-5, 250_000, 1, 2], "numbers", (4, 1), 1),
        ([[0.5, 1]] * 4, "numbers", (4, 2), 2),
        ([[0, 1]] * 4, "numbers", (4, 2), 2),
        ([[False, True]] * 4, "labels", (4, 2), 2),
        ([0, 1, 1, 0], "labels", (4, 1), 1),
    ],
)
def test_own_arrays_are_read_as_the_objective_needs(y, wanted, shape, width):
    data = own(y).with_targets(wanted)
    assert (data.targets, data.test.y.shape, data.classes) == (wanted, shape, width)
    assert data.train.y.ravel().tolist() == np.ravel(y).tolist()


def test_numbers_are_scaled_by_the_training_rows_alone():
    data = DataSet(Samples(X, np.array([1.0, 1, 5, 5])), Samples(X, np.full(4, 1e6)))
    assert (data.target_mean, data.target_std) == ([3], [2])
    assert own([1.5, 2, 3, 4], target_mean=[7], target_std=[9]).target_std == [9]


@pytest.mark.parametrize(
    ("y", "keys", "wanted", "message"),
    [
        ([0.5, 1, 2, 3], {}, "classes", "one is 0.5. To predict a number, set objective: regression"),
        ([0.5, 1, 2, 3], {"classes": 4}, "classes", "set objective: regression"),
        ([[0, 1]] * 4, {}, "classes", "would suit objective: multi-label"),
        ([0, 1, 2, 3], {"classes": 4}, "numbers", "the data has one class for each sample"),
        ([0, 1, 2, 3], {"targets": "numbers"}, "classes", "Set this to regression"),
        ([0, 1, 2, 3], {}, "labels", "must be 0 or 1.*one is 2"),
        ([0, 1, 2, 3], {}, "tokens", "Samples.next_token"),
        ([0, 1, 2, np.nan], {}, "numbers", "must all be finite"),
        ([0.5, 1, 2, 3], {"target_std": [0]}, "numbers", "target_std must be 1 finite numbers above 0"),
        ([0, 1, 2, 3], {"targets": "regression"}, "numbers", "targets must be one of classes, numbers"),
    ],
)
def test_data_that_disagrees_with_the_objective_is_refused(y, keys, wanted, message):
    with pytest.raises((ValueError, DataError), match=message):
        own(y, **keys).with_targets(wanted)


def test_a_tokenizers_ids_need_no_list_of_words():
    samples = Samples.next_token(TOKENS, mask=TOKENS != 9, groups=["a", "b", "c"])
    assert samples.x.tolist() == [[0, 5, 2], [3, 1, 9]] and samples.groups.tolist() == ["a", "b"]
    assert samples.y.tolist() == [[5, 2, 7], [1, UNSCORED, UNSCORED]]
    data = DataSet(samples, samples, vocabulary=150_000)
    assert (data.targets, data.classes, data.inputs(samples).dtype) == ("tokens", 150_000, np.int64)
    labelled = Samples(TOKENS, np.array([0, 1, 0]))
    assert DataSet(labelled, labelled, vocabulary=10).inputs(labelled).dtype == np.int64
    with pytest.raises(ValueError, match="whole numbers from 0 to 8"):
        DataSet(labelled, labelled, vocabulary=9)
    with pytest.raises(ValueError, match="are the inputs themselves"):
        DataSet(Samples(TOKENS, TOKENS), Samples(TOKENS, TOKENS))


@pytest.mark.parametrize(
    "lines",
    [
        ["size,Price", "1,1250.5", "2,", "3,-3", "4,?", "5,-9.0", ",", "6,20", "7,8", "8,1"],
        ["size;Price", "1;1.250,5", "2; ", "3;-3", "4;n/a", "5;-9,0", ";", "6;20", "7;8", "8;1"],
    ],
)
def test_a_table_gives_numbers_in_their_own_units(table, lines):
    data = table("numbers", lines, label="price", missing=[-9])
    assert in_file_order(data) == [[1250.5], [-3], [20], [8], [1]]
    assert data.target_mean == [data.train.y.mean()] and data.notes == ["Left out 3 rows with no label."]
    assert encoding_of(data).meaning[:2] == ["the column size", "the target price"]


def test_several_files_give_several_numbers(tmp_path):
    first = write(tmp_path / "1.csv", "a,low,high\n1,1,10\n2,2,\n3,7,30\n4,5,50")
    second = write(tmp_path / "2.csv", "high;low;a\n60,5;6;1\n70;7;2")
    data = load("numbers", "csv", [first, second], label=["high", "low"])
    assert in_file_order(data, [3, 2]) == [[10, 1], [30, 7], [50, 5], [60.5, 6], [70, 7]]
    assert set(data.train.groups) == {0, 1} and data.notes == ["Left out 1 row with a gap in a label column."]


def test_a_table_gives_labels_from_columns_or_from_tags(table):
    lines = ["a,cough,fever", "1,Yes,0", "2,no,TRUE", "3,?,1", "4,yes,1.0", "5,x,", "6,N,false"]
    data = table("labels", lines, label=["fever", "cough"], relabel={"x": 1, "": 0})
    assert in_file_order(data) == [[0, 1], [1, 0], [1, 1], [0, 1], [0, 0]]
    lines = ["a,label", "1,fever", "2,cough | fever", "3,?", "4,", "5,Cough|", "6,rash"]
    data = table("labels", lines, separator="|", relabel={"Cough": "cough"})
    assert in_file_order(data) == [[0, 1, 0], [1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1]]
    assert data.meaning[-1] == "the tag label = rash" and "Kept 1 row with no tag." in data.notes


@pytest.mark.parametrize(
    ("targets", "labels", "settings", "message"),
    [
        ("numbers", "1 2 high 4", {}, "line 4, column 'label': 'high' is not a number. If the column holds classes"),
        ("numbers", "2 2 2 2", {}, "the target label is 2 in every training row"),
        ("numbers", "? ? ? ?", {}, "no row of .* has a value in the column 'label'"),
        ("numbers", "1 2.5 4 7.5", {}, "line 5, .* a line of totals"),
        ("numbers", "1e20 2 3 4", {}, "the mean or deviation of the label is over"),
        ("numbers", "1 2 3 4", {"relabel": {1: 2}}, "no classes to rename"),
        ("numbers", "1 2 3 4", {"values": {"label": [1, 2]}}, "has no classes under regression"),
        ("numbers", "1 2 3 4", {"label": ["label", "Label"]}, "named under data.label already"),
        ("labels", "1 0 2 1", {}, "line 4, column 'label': '2' is not 0 or 1"),
        ("labels", "1 ? 1 1", {}, "If an empty cell means no"),
        ("labels", "a b|A a b", {"separator": "|"}, "line 3, column 'label': 'A' is 'a' elsewhere"),
        ("classes", "a b a b", {"separator": "|"}, "under objective: multi-label"),
        ("classes", "1 0 1 0", {"label": ["label", "a"]}, "classification predicts one column"),
        ("classes", "2.1 2.10 3.5 4.2", {}, "set objective: regression"),
        ("tokens", "1 2 3 4", {}, "the data set csv cannot give. Set this to classification or regression or"),
    ],
)
def test_labels_that_could_be_misread_are_refused(table, targets, labels, settings, message):
    with pytest.raises(BadSetting, match=message):
        table(targets, ["a,label", *(f"{n},{label}" for n, label in enumerate(labels.split()))], **settings)


def test_measurements_under_classification_hint_at_regression(table):
    lines = ["a,label", *(f"1,{n + 0.5}" for n in range(1200))]
    assert "set objective: regression" in table("classes", lines[:30]).notes[0]
    with pytest.raises(BadSetting, match=r"1200 different values.*set objective: regression"):
        table("classes", lines)


def test_arrays_and_leafs_format_give_every_kind_of_target(tmp_path):
    def arrays(targets, x, y, **settings):
        np.savez(tmp_path / "a.npz", x=x, y=y)
        return load(targets, "npz", tmp_path / "a.npz", **settings)

    numbers, labels = [[0.5], [1], [-2], [3]], [[1, 1], [0, 1], [0, 0], [1, 0]]
    assert in_file_order(arrays("numbers", np.zeros((4, 8, 8), np.uint8), np.ravel(numbers))) == numbers
    assert in_file_order(arrays("labels", X, labels)) == labels
    assert arrays("tokens", TOKENS[:, :-1], TOKENS[:, 1:], vocabulary=50).classes == 50
    assert len(arrays("classes", TOKENS, [0, 1, 0], vocabulary=50).vocabulary) == 50
    for y, objective in (numbers, "regression"), (labels, "multi-label"):
        with pytest.raises(BadSetting, match=f"set objective: {objective}"):
            arrays("classes", X, y)
    folder = leaf(tmp_path, X.tolist(), [0.5, 1, -2, 3])
    assert load("numbers", "synthetic", folder).train.y.tolist() == numbers
    with pytest.raises(BadSetting, match="set objective: regression"):
        load("classes", "synthetic", folder)
    with pytest.raises(BadSetting, match="the data set mnist-sample cannot give"):
        load("numbers", "mnist-sample")


def leaf(folder, x, y):
    for part in "train", "test":
        write(folder / part / "0.json", json.dumps({"user_data": {"u": {"x": x, "y": y}}}))
    return folder


def test_text_is_cut_into_windows_that_share_nothing_with_the_test_part(tmp_path):
    data = load("tokens", "text", write(tmp_path / "a.txt", "abcdefgh" + "hZgf"), length=3, test_fraction=1 / 3)
    assert (texts(data, data.train.x), texts(data, data.train.y)) == (["a", "bcd", "efg"], ["b", "cde", "fgh"])
    assert (texts(data, data.test.x), texts(data, data.test.y)) == (["h<unk>g"], ["gf"])
    assert "Z" not in data.vocabulary and "0% of the training text and 33% of the test text" in data.notes[0]
    with pytest.raises(BadSetting, match=r"the data set text cannot give\. Set this to next-token"):
        load("classes", "text", tmp_path / "a.txt")


def test_each_file_of_a_folder_and_each_entry_of_a_list_is_a_group(tmp_path):
    for name in "in/a.txt", "in/deep/b.TXT", "in/.hidden/c.txt", "in/d.png", "e.md":
        write(tmp_path / name, "To be, or not to be. " * 5)
    data = load("tokens", "text", tmp_path / "in", tokens="words", length=23)
    assert data.vocabulary[2:] == ["be", "to", "not", "or"] and data.train.groups.tolist() == [0, 1]
    data = load("tokens", "text", [tmp_path / "in", tmp_path / "e.md"], tokens="words", length=23)
    assert data.train.groups.tolist() == data.test.groups.tolist() == [0, 0, 1]


def test_the_text_sets_score_every_place(tmp_path):
    text = "".join(map(chr, range(200, 450)))
    data = load("tokens", "shakespeare", leaf(tmp_path, [text[n : n + 80] for n in range(170)], list(text[80:])))
    assert "".join(texts(data, data.train.x)) == text[:240] and "".join(texts(data, data.train.y)) == text[1:241]

    chunk, following = ["<BOS>", "so", "true", "<EOS>", "<PAD>"], ["so", "true", "<EOS>", "<PAD>", "<PAD>"]
    data = load("tokens", "reddit", leaf(tmp_path, [[chunk]], [{"target_tokens": [following]}]))
    assert texts(data, [*data.train.x, *data.train.y]) == ["<BOS>sotrue", "sotrue<EOS>"]

    data = load("tokens", "sent140", leaf(tmp_path, [[*"1234", tweet] for tweet in ("A b c", "bad")], [1, 0]))
    assert texts(data, [*data.train.x, *data.train.y]) == ["ab", "bc"]

    for part in "train", "test":
        write(tmp_path / f"{part}.csv", '3,"Title","A b c d"')
    data = load("tokens", "dbpedia", tmp_path, length=2)
    assert texts(data, [*data.train.x, *data.train.y]) == ["ab", "bc"] and data.train.groups.tolist() == [2]


def test_shares_without_classes():
    samples = Samples(np.zeros((30, 1)), np.arange(30.0), np.arange(30) % 3)
    data, rng = DataSet(samples, samples.only(np.arange(9))), np.random.default_rng(0)
    shares = share_out(data, lambda *_: [np.arange(10), np.arange(10, 30)], 2, None, rng)
    assert [len(share.test) for share in shares] == [3, 6]
    assert sorted(np.concatenate([share.test for share in share_out(data, Iid(), 4, 5, rng)])) == list(range(9))
    assert share_out(data, Natural(), 3, None, rng)[1].test.tolist() == [1, 4, 7]
    for partition in Dirichlet(), Shards(), TargetClass():
        with pytest.raises(DataError, match="goes by class, and the data has numbers"):
            share_out(data, partition, 2, 4, rng)


def test_a_silo_takes_the_tasks_label_order_and_scaling(table):
    def silo(rows, label, **settings):
        return as_the_task_reads_it(table("numbers", ["a,u,v", *rows * 3], label=label, **settings), task)

    task = task_of(table("numbers", ["a,u,v", *["1,1,10", "2,3,30"] * 5], label=["u", "v"]))
    data = silo(["1,5,70", "2,6,90"], ["v", "u"])
    assert in_file_order(data)[:2] == [[5, 70], [6, 90]] and encoding_of(data) == task.encoding
    with pytest.raises(BadSetting, match="the task has 'the target v', and this silo has not"):
        silo(["1,5,70", "2,6,90"], "u", ignore=["v"])
    with pytest.raises(BadSetting, match="it has 'the target a', and the task has the target u, the target v"):
        silo(["1,5,70", "2,6,90"], ["a", "v"])
    with pytest.raises(BadSetting, match=r"the target v lies over 100 .* another unit"):
        silo(["1,5,70000", "2,6,90000"], ["u", "v"])
    with pytest.raises(BadSetting, match="the task predicts numbers, and this silo does not"):
        as_the_task_reads_it(table("labels", ["a,u,v", *["1,1,0", "2,0,1"] * 5], label=["u", "v"]), task)


def test_a_silo_may_lack_a_tag_but_not_add_one(table):
    def tagged(*cells):
        return table("labels", ["a,label", *(f"{n},{cell}" for n, cell in enumerate(cells * 3))], separator="|")

    task = task_of(tagged("x|y", "z"))
    assert in_file_order(as_the_task_reads_it(tagged("y|z", "z"), task))[:2] == [[0, 1, 1], [0, 0, 1]]
    with pytest.raises(BadSetting, match="'the tag label = w', which the task does not know"):
        as_the_task_reads_it(tagged("w", "z"), task)


def test_silos_share_a_vocabulary_or_are_refused(tmp_path):
    def read(text, tokens):
        return load("tokens", "text", write(tmp_path / "a.txt", text * 9), tokens=tokens, length=4)

    task = task_of(read("Zürich ", "bytes"))
    data = as_the_task_reads_it(read("Oslo ", "bytes"), task)
    assert "".join(texts(data, data.train.y)).startswith("slo Oslo")
    assert encoding_of(data) == task.encoding
    with pytest.raises(BadSetting, match="its vocabulary is not the task's"):
        as_the_task_reads_it(read("aab", "characters"), task_of(read("abb", "characters")))
