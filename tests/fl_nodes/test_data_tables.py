"""Tables as people have them: with gaps, with no header, and in several files."""

import csv
import io
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from fedwitness.errors import BadSetting
from fedwitness.experiment.data import load_data, share_data
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import split_rows
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.data.tables import blocks
from fedwitness.fl_nodes.events import ignore
from tests.support.data import load, unscaled
from tests.support.running import first_scenario, write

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
        table().replace(",", ", ").replace(",  N", ", N"),
        table([["dose", "weight\n", "site", "Label"], *ROWS[1:]]),
        table([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
        table() + ",,,\r\n",
    ],
    ids=range(16),
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(read, variant, monkeypatch):
    clean = read(table()).digest()
    assert read(variant).digest() == clean
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 30)
    assert read(variant).digest() == clean


def test_blocks_end_outside_quotes_and_keep_every_digit(read, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 5)
    doses, sites = [1, 2, 3, 2**24 + 1, 0.1, 6], ['a "b"\nc,\nd', "e"]
    data = read(table([["dose", "site", "label"], *([dose, sites[n % 2], n % 2] for n, dose in enumerate(doses))]))
    assert data.meaning[1:3] == [f"site = {site}" for site in sites]
    assert data.feature_mean[0] == np.array(doses)[split_rows([6], 0.2)[0]].mean()


@pytest.fixture
def with_doses(read):
    def with_doses(*doses, delimiter=";", last_rows=(), **settings):
        rows = [["dose", "label"], *([dose, n % 2] for n, dose in enumerate(doses)), *last_rows]
        return read(table(rows, delimiter), categorical=[], **settings).digest()

    return with_doses


@pytest.mark.parametrize("characters", [5, blocks.BLOCK_CHARACTERS])
@pytest.mark.parametrize("mark, other", [("-99,9", ""), ("-99,9", "3"), ("9.999", "3")])
def test_a_missing_mark_is_no_number_under_a_decimal_comma(with_doses, monkeypatch, characters, mark, other):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", characters)
    marked, empty = (with_doses("0,5", gap, "2,5", other, "4,5", "5,5", missing=[mark]) for gap in (mark, ""))
    assert marked == empty


def test_a_row_with_no_label_makes_no_thousands_of_the_others_fractions(with_doses):
    doses = "1.125", "2.250", "3.375", "4.500", "5.625"
    assert with_doses(*doses, delimiter=",", last_rows=[["1,5", ""]]) == with_doses(*doses, delimiter=",")


def test_thousands_marks_are_read_only_between_thousands(with_doses):
    plain = with_doses(1000.5, 2.5, "", 2000, -1234567.25)
    assert with_doses("1,000.5", "2.5", "", "2,000", "-1,234,567.25") == plain
    assert with_doses("1.000,5", "2,5", "", "2.000", "-1.234.567,25") == plain
    with pytest.raises(BadSetting, match=r"'10,00\.5' is not a number"):
        with_doses("1,000.5", "2.5", "3", "10,00.5", "4")


def test_one_block_settles_the_decimal_mark_of_the_others(with_doses, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 5)
    assert with_doses("1,250", "2", "3", "4", "0,5") == with_doses(1.25, 2, 3, 4, 0.5)
    assert with_doses("1,250", "2", "3", "4", "0.5") == with_doses(1250, 2, 3, 4, 0.5)
    with pytest.raises(BadSetting, match="line 6, column 'dose' has a decimal point, but '1,5' in line 2"):
        with_doses("1,5", "2", "3", "4", "0.5")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edited(4, 0, "-"), "line 5, column 'dose': '-' is not a number"),
        (edited(4, 0, "Infinity"), "list it under data.missing"),
        (edited(4, 3, "NULL"), "'NULL' may be a missing value"),
        (edited(4, 0, "12 mg"), "list it as categorical"),
        (edited(4, 0, "1,5"), "has a decimal point, but '1,5' in line 5"),
        (edited(4, 3, "Ill"), "'Ill' is 'ill' elsewhere"),
        (edited(0, 1, "dose"), "two columns are named 'dose'"),
        (edited(0, 1, ""), "has no name"),
        (edited(0, 3, "outcome"), "name all its columns under data.columns"),
        (table([*ROWS, ["9", "13000", "Zürich", "Total"]]), "no other row has the class 'Total'"),
        (table([ROWS[0], *([*r[:3], f"2.1{'0' * (n % 2)}"] for n, r in enumerate(ROWS[1:]))]), "'2.10' is '2.1'"),
        (table() + table(), "Remove the repeated header"),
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


def test_a_table_gives_the_arrays_and_names_that_it_gave_in_the_first_release(read):
    data = read(table())
    assert data.digest() == "2dccf6331a3ef52089fee746543022b6bf743c92288b9a8169eaef54ff15c279"
    assert encoding_of(data).meaning == [
        *("the column dose", "the column weight", "site = Oslo, N", "site = Zürich"),
        *("the class label = ill", "the class label = well"),
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_it_is_named(read, encoding):
    assert read(table().encode(encoding), encoding=encoding).meaning == read(table()).meaning
    with pytest.raises(BadSetting, match="no encoding is named 'ansii'"):
        read(table(), encoding="ansii")


TRAIN, TEST = split_rows([12], 0.2)


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("mark", ["", "?", " ? ", "NA", "N/A", "NaN", "nan", "#N/A", "-9", "-9.0", "n.d."])
def test_a_missing_number_is_filled_from_the_training_rows_and_marked(read, mark, delimiter):
    rows = [list(row) for row in ROWS]
    for row in TRAIN[0], TEST[0]:
        rows[1 + row][1] = mark
    data = read(table(rows, delimiter), missing=[-9, "n.d."])
    known = 1000 + 17 * TRAIN[1:]
    fill, train, test = round(known.mean(), 3), unscaled(data, data.train), unscaled(data, data.test)
    assert (train["the column weight"], test["the column weight"][0]) == ([fill, *known], fill)
    assert (train["weight is missing"], test["weight is missing"]) == ([1] + [0] * 9, [1, 0])
    assert data.feature_mean[1] == pytest.approx(known.mean())
    assert data.notes == ["Filled 2 missing cells with the mean of the training rows, and marked each: 2 in weight."]
    assert encoding_of(data).meaning[-2:] == ["a missing value is written -9", "a missing value is written n.d."]


def test_a_missing_category_is_a_value_of_its_own(read):
    data = read(edited(1 + TRAIN[0], 2, "?"))
    assert [values[0] for name, values in unscaled(data, data.train).items() if "site" in name] == [0, 0, 1]
    assert data.meaning[4] == "site is missing" and "1 in site" in data.notes[0]
    listed = read(edited(1, 2, "?"), values={"site": ["Zürich", "Oslo, N", "?"]})
    assert (listed.meaning[2], listed.notes) == ("site = ?", [])


def test_a_row_with_no_label_is_left_out_and_later_lines_keep_their_numbers(read):
    rows = [ROWS[0], ["Total", "1", "Bern", ""], ["?", "?", "", ""], *ROWS[1:]]
    data = read(table(rows))
    assert (data.digest(), data.notes) == (read(table()).digest(), ["Left out 2 rows with no label."])
    with pytest.raises(BadSetting, match="line 17, column 'dose'"):
        read(table([*rows, [], ["x", "1", "Bern", "ill"]]))


def test_gaps_neither_blow_up_a_constant_nor_let_in_an_unscaled_column(read):
    rows = [["0.1" if n % 4 else "", "250" if n in TEST else "", *row[2:]] for n, row in enumerate(ROWS[1:])]
    data = read(table([ROWS[0], *rows]))
    assert "the column weight" not in data.meaning and "no value in the training rows: weight" in data.notes[1]
    assert data.feature_std[0] == 1 and np.abs(data.test.x).max() < 3


@pytest.mark.parametrize(
    "content",
    [
        table(ROWS[1:]) + "\r\n",
        table(ROWS[1:]).encode("utf-8-sig"),
        table([[cell.replace(".", ",") for cell in row] for row in ROWS[1:]], ";"),
        "|1x3 Cross validator\n" + table(ROWS[1:]),
        "Trial 7,,,\n\n" + table(ROWS[1:]),
        table(),
    ],
    ids=range(6),
)
def test_columns_names_those_of_a_file_with_no_header(read, content):
    assert read(content, columns=ROWS[0]).digest() == read(table()).digest()


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (table(ROWS[1:]), {"columns": ROWS[0][1:]}, "has 4 cells, and this names 3 columns"),
        ("1,2\n" + table(ROWS[1:]), {"columns": ROWS[0]}, "has 2 cells, and this names 4 columns"),
        (table(), {"columns": ROWS[0][::-1]}, "is a header with other names"),
        (table(), {"columns": ["a", "b", "site", "d"]}, "data.columns has no 'label'"),
        (table(), {"relabel": {"ill": "well"}}, "every row has the class 'well'"),
        (table(), {"relabel": {"ill": "?"}}, "marks a missing value"),
        (edited(3, 2, ""), {"categorical": [], "group": "site"}, "line 4, column 'site': the group is missing"),
    ],
    ids=range(7),
)
def test_settings_that_do_not_fit_the_table_are_named(read, content, settings, message):
    with pytest.raises(BadSetting) as caught:
        read(content, **settings)
    assert message in str(caught.value)


def test_relabel_merges_labels_however_a_number_is_spelled(read):
    rows = [ROWS[0], *([*row[:3], ["0", "1", "2.0", "3"][n % 4]] for n, row in enumerate(ROWS[1:]))]
    for relabel in {"2": "1", "3": "1", "4": "1"}, {2: 1, 3: 1, 4: 1}:
        data = read(table(rows), relabel=relabel)
        assert (data.train.y.tolist(), data.class_names) == ((TRAIN % 4 > 0).tolist(), ["0", "1"])
        assert data.notes == ["No row has these labels of data.relabel: '4'."]
    assert read(edited(2, 3, "ill."), relabel={"ill.": "ill"}).digest() == read(table()).digest()


def test_the_encoding_says_how_a_class_is_written_where_its_number_does_not(read):
    rows = [ROWS[0], *([*row[:3], ["007", "8"][n % 2]] for n, row in enumerate(ROWS[1:]))]
    said = ["the class label = 7.0", "the class label = 8.0", "class 0 is written 007"]
    assert encoding_of(read(table(rows))).meaning[-3:] == said


def test_a_class_of_one_row_is_kept_unless_it_is_a_line_of_totals(read):
    data = read(edited(12, 3, "rare"))
    assert (data.classes, data.notes) == (3, ["Kept 1 class of only one row: 'rare'."])
    totals = table([*ROWS, ["8.75", "13122", "Zürich", "all"]])
    with pytest.raises(BadSetting, match=r"line 14.* looks like a line of totals.*data\.values"):
        read(totals)
    assert read(totals, values={"label": ["ill", "well", "all"]}).classes == 3


def test_a_header_or_a_footnote_is_not_taken_for_a_class(read):
    with pytest.raises(BadSetting, match=r"line 1, .* looks like a header or a remark"):
        read(table([row[2:] for row in ROWS]), columns=["site", "outcome"], label="outcome")
    with pytest.raises(BadSetting, match=r"line 14, .* looks like a header or a remark"):
        read(table([row[::-1] for row in ROWS]) + "Source: trial 7,,,")


def test_adults_two_files_are_read_once_their_labels_are_merged(tmp_path):
    rows = "39, State-gov, <=50K\n50, ?, >50K\n" * 5
    dotted = "|1x3 Cross validator\n" + rows.replace("K", "K.") + "\n"
    files = [write(tmp_path / "adult.data", rows), write(tmp_path / "adult.test", dotted)]
    settings = {"columns": ["age", "work", "label"], "categorical": ["work"]}
    with pytest.raises(BadSetting, match=r"adult\.test, line 2, .*'<=50K\.' is '<=50K' elsewhere.*data\.relabel"):
        load("csv", files, **settings)
    data = load("csv", files, relabel={"<=50K.": "<=50K", ">50K.": ">50K"}, **settings)
    assert (len(data.train), len(data.test), data.class_names) == (16, 4, ["<=50K", ">50K"])


def test_an_ignored_name_may_repeat(read):
    rows = [[*row, "id", " ID"] for row in ROWS]
    assert read(table(rows), ignore=["id"]).digest() == read(table()).digest()


def test_listed_files_are_one_table_and_each_is_a_client_in_that_order(tmp_path, read):
    other_way = [[cell.replace(".", ",") for cell in row[::-1]] for row in [ROWS[0], *ROWS[8:]]]
    files = [str(write(tmp_path / "z.csv", table(ROWS[:8]))), str(write(tmp_path / "a.csv", table(other_way, ";")))]
    settings = {"name": "csv", "path": files, "categorical": ["site"], "partition": "natural"}
    scenario = first_scenario({"data": settings, "clients": {"count": 2}})
    data = load_data(scenario.data, ignore)
    (train, test), whole = split_rows([7, 5], 0.2), read(table())

    def in_file_order(data, *places):
        x, y = (
            np.concatenate(parts)[np.argsort(np.concatenate(places))]
            for parts in zip(data.train, data.test, strict=True)
        )
        return np.c_[x * data.feature_std + data.feature_mean, y]

    np.testing.assert_allclose(in_file_order(data, train, test), in_file_order(whole, TRAIN, TEST), atol=1e-4)
    rows = [sorted([*train[share.train], *test[share.test]]) for share in share_data(scenario, data)]
    assert rows == [list(range(7)), list(range(7, 12))]
    for count in 1, 3:
        with pytest.raises(BadSetting, match=f"each file is one client, so this must be 2, not {count}"):
            share_data(first_scenario({"data": settings, "clients": {"count": count}}), data)
    with pytest.raises(BadSetting, match="is listed twice"):
        load("csv", files * 2)
    for content, message in [
        (table([row[1:] for row in ROWS]), r"z\.csv has a column 'dose', and .*a\.csv has not"),
        (edited(2, 0, "x"), r"a\.csv, line 3, column 'dose'"),
    ]:
        write(tmp_path / "a.csv", content)
        with pytest.raises(BadSetting, match=message):
            load("csv", files, categorical=["site"])


def test_what_a_task_cannot_hold_is_refused_when_the_data_is_read(read, tmp_path):
    with pytest.raises(BadSetting, match=r"the column weight is over 1e\+15"):
        read(edited(1 + TRAIN[0], 1, "1700000000000000000"))
    np.savez(tmp_path / "wide.npz", x=np.zeros((4, 200_001), np.uint8), y=[0, 1, 0, 1])
    with pytest.raises(BadSetting, match="200001 features and classes, and a task holds 200000"):
        load("npz", tmp_path / "wide.npz")


def test_long_names_stay_apart_on_the_ledger(read):
    question = "how " * 100 + "far"
    phrases = encoding_of(read(edited(0, 2, question), categorical=[question])).meaning
    assert phrases[2].endswith("far = Oslo, N") and phrases[3].endswith("far = Zürich")


def test_a_process_forked_after_a_read_can_read_too(tmp_path):
    source, file = Csv(categorical=("site",)), write(tmp_path / "t.csv", table())
    digest = source.shape(file).digest()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        assert child.submit(source.shape, file).result().digest() == digest


def test_only_reading_a_table_imports_arrow():
    code = "import sys, fedwitness; fedwitness.audit, fedwitness.run, fedwitness.catalogue(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pyarrow", "requests"} & set(modules)
