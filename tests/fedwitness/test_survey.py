"""Silos agree on their tables when the server has no data."""

import json

import numpy as np
import pytest

import fedwitness
from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.deployment.enrolment import fingerprint
from fedwitness.deployment.survey_server import check_without_data
from fedwitness.errors import BadSetting, RunFailed
from fedwitness.experiment.encoding import as_the_task_reads_it
from fedwitness.fl_nodes.algorithms.secure import small_sums
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.survey.agreement import Agreement
from fedwitness.fl_nodes.data.survey.stand_in import stand_in
from fedwitness.fl_nodes.data.survey.statistics import sums_of
from fedwitness.fl_nodes.data.tables.class_labels import class_labels
from scripts.clean_runs import HEART_COLUMNS
from tests.support.data import load, unscaled
from tests.support.history import TENSORS, member
from tests.support.running import DATA, ROOT, first_scenario, needs_data
from tests.support.surveys import TABLE, Stuck, Survey, patients, with_cells

THREE = [patients(n) for n in range(3)]


@pytest.fixture
def survey(history, line, tmp_path, monkeypatch):
    return Survey(history, line, tmp_path, monkeypatch)


def spec(encoding):
    shape = [len(encoding.feature_mean)]
    fields = {"name": "tiny", "input_mean": [0.0], "input_std": [1.0], "tensors": TENSORS, "input_shape": shape}
    return records.ModelSpec.model_validate(fields | {"encoding": encoding.model_dump()})


def task_fields(encoding, reference):
    return {"model": spec(encoding).model_dump(), "survey": reference.model_dump()}


def stopped(survey, **keys):
    with pytest.raises(Stuck):
        survey.agree(**keys)
    return survey.errors


@needs_data
def test_the_four_hospitals_agree_on_about_the_scaling_of_their_pooled_rows(survey):
    files = sorted(map(str, (DATA / "heart").glob("*.data")))
    table = {"name": "csv", "columns": HEART_COLUMNS.split(), "label": "num", "relabel": {2: 1, 3: 1, 4: 1}}
    table |= {"categorical": ["cp", "restecg", "slope", "thal"]}
    encoding, pooled = survey.start_all(*files, data=table).agree().encoding, load(path=files, **table)
    assert class_labels(encoding) == ["0", "1"]
    assert set(pooled.meaning) - set(encoding.meaning) == {"restecg is missing"}  # 2 rows in all.
    for phrase, mean, std in zip(encoding.meaning, encoding.feature_mean, encoding.feature_std, strict=False):
        if phrase.startswith("the column"):
            raw = np.array(unscaled(pooled, pooled.train)[phrase])
            known = raw[np.array(unscaled(pooled, pooled.train).get(f"{phrase[11:]} is missing", 0 * raw)) == 0]
            assert abs(mean - known.mean()) < 0.05 * known.std() and std == pytest.approx(known.std(), rel=0.05)
        else:
            assert (mean, std) == (0, 1)
    assert [name for name, silo in survey.silos.items() if "data: " in silo.status.text] == ["client-2"]
    assert "The column chol is 0 in all" in survey.silos["client-2"].status.text


def test_nothing_rare_reaches_the_ledger_and_a_rare_category_is_no_feature(survey):
    odd = patients(0, ward=with_cells("isolation", 9), chol=with_cells("?", 9), age=with_cells("-9", 10))
    survey.start_all(*THREE).start(0, odd, TABLE | {"missing": [-9]})
    encoding = survey.agree().encoding
    assert "isolation" not in json.dumps(survey.records())
    assert encoding.meaning[6:13] == [
        "age is missing",
        *(f"ward = {ward}" for ward in ("east", "north", "west")),
        *(f"the class ill = {label}" for label in ("no", "yes")),
        "a missing value is written -9",
    ]
    assert encoding_of(stand_in(encoding, "classes")) == encoding
    data = as_the_task_reads_it(survey.silos["client-0"].data, spec(encoding))
    wards = np.concatenate([data.train.x, data.test.x])[:, 7:].sum(axis=1).round()
    assert np.bincount(wards.astype(int)).tolist() == [9, 111] and "ward = isolation" in data.notes[-1]
    with pytest.raises(BadSetting, match="'ward = isolation', which the task does not know"):
        as_the_task_reads_it(survey.start(3, patients(3, ward=with_cells("isolation", 10))).data, spec(encoding))


@pytest.mark.parametrize(
    ("changes", "keys", "said"),
    [
        ({"chol": lambda mg: mg / 38.67}, {}, "the column 'chol' seems to be in another unit"),
        ({"temp": lambda celsius: celsius * 1.8 + 32}, {}, "the column 'temp' seems to be in another unit"),
        ({"age": with_cells(99999, 2)}, {}, "the column 'age' runs from"),
        ({"height": None}, {}, "the column 'height' is absent here, and a number at client-1, client-2"),
        ({}, {"data": TABLE | {"categorical": ["ward", "smokes"]}}, "'smokes' is a category here, and a number"),
        ({"ward": np.char.title}, {}, "'East' here is 'east' at other silos"),
        ({"ill": lambda ill: (ill == "yes") * 1}, {}, "this silo has '0', '1', where others have only 'no', 'yes'"),
        ({"ill": with_cells("unsure", 3)}, {}, "no silo has 10 rows of ill = unsure"),
        ({"ward": np.char.add("room", (np.arange(120) % 30).astype(str))}, {}, "most rows have a value of 'ward'"),
        ({"ill": np.arange(120)}, {"objective": "regression"}, "objective: the task's is classification"),
    ],
)
def test_only_the_odd_silo_stops_and_the_survey_goes_on_when_it_is_put_right(survey, changes, keys, said):
    survey.start_all(*THREE).start(0, patients(0, **changes), **keys)
    assert list(stopped(survey)) == ["client-0"] and said in survey.errors["client-0"]
    assert "client-0 objects to task.survey-1" in survey.status.text and "unsure" not in json.dumps(survey.records())
    survey.start(0, THREE[0])
    assert survey.agree().reference.survey_id == "task.survey-2"


def test_the_totals_cannot_be_solved_for_each_silos_prevalence(survey):
    """A reader of the ledger knows each silo's rows, and tries every number of smokers."""
    sizes = 303, 294, 223
    encoding = survey.start_all(*(patients(n, rows) for n, rows in enumerate(sizes))).agree().encoding
    weights, place = [round(0.8 * rows) for rows in sizes], encoding.meaning.index("the column smokes")
    parts = ({sums_of(1.0 * (np.arange(rows) < n), 0).mean * rows for n in range(rows)} for rows in weights)
    means = sum(np.ix_(*map(list, parts))) / sum(weights)
    assert 1e-12 < np.abs(means - encoding.feature_mean[place]).min() < 1e-3


def test_a_constant_keeps_its_value_whatever_its_size_and_however_a_few_rows_differ(survey):
    dose = np.full(120, 2.54e-6)
    tables = (patients(n, dose=with_cells(odd, 3)(dose)) for n, odd in enumerate((2.54e-6, 1e-5, 0.01)))
    encoding = survey.start_all(*tables).agree().encoding
    place = encoding.meaning.index("the column dose")
    assert (encoding.feature_mean[place], encoding.feature_std[place]) == (2.54e-6, 1)


def test_a_word_among_a_categorys_numbers_is_named_as_the_cause(survey):
    data = TABLE | {"categorical": ["ward", "smokes"]}
    survey.start_all(patients(0, smokes=with_cells("quit", 1)), *THREE[1:], data=data)
    assert "Look for a word in it" in stopped(survey)["client-0"]
    data |= {"values": {"smokes": [0, 1, "quit"]}}
    survey.start_all(patients(0, smokes=with_cells("quit", 1)), *THREE[1:], data=data)
    assert "smokes = quit" in survey.agree(data=data).encoding.meaning


def test_a_silo_hears_of_all_its_doubtful_columns_at_once(survey):
    survey.start_all(*THREE).start(0, patients(0, chol=lambda mg: mg / 38.67, height=lambda cm: cm / 100))
    assert "the column 'chol'" in stopped(survey)["client-0"] and "too: 'height'." in survey.errors["client-0"]


def test_a_column_with_a_few_values_is_described_as_one_with_none(survey):
    survey.start_all(patients(0, age=with_cells("?", 120)), patients(0, age=with_cells("?", 115))).agree()
    first, second = (fields["columns"] for fields in survey.records() if "columns" in fields)
    assert first == second


def test_tables_too_small_for_any_statistics_are_refused(survey):
    values = {"ill": ["yes", "no"], "ward": ["east", "west", "north"]}
    survey.start_all(patients(0, rows=10), patients(1, rows=10), data=TABLE | {"values": values})
    assert "too small for a survey" in stopped(survey, data={"name": "csv", "values": values})["client-0"]


def test_an_operator_can_vouch_for_a_unit_and_the_server_can_list_rare_classes(survey):
    children = patients(0, age=lambda age: age / 8, ill=with_cells("unsure", 3))
    survey.start_all(*THREE).start(0, children, units_checked="Age")
    encoding = survey.agree(data={"name": "csv", "values": {"ill": ["yes", "no", "unsure"]}}).encoding
    assert class_labels(encoding) == ["no", "unsure", "yes"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"label": "smokes"}, "data.label: the server's config has ['smokes']"),
        ({"ignore": ["chol"]}, "data.ignore: the server's config ignores 'chol'"),
        ({"relabel": {"yes": "ill"}}, "data.relabel: the server's config renames the label 'yes'"),
        ({"values": {"ward": ["east", "west"]}}, "the column 'ward' has 'north'"),
    ],
)
def test_what_the_servers_config_says_of_the_tables_binds_the_silos(survey, data, said):
    errors = stopped(survey.start_all(*THREE[:2]), data={"name": "csv"} | data)
    assert len(errors) == 2 and said in errors["client-0"]


def test_a_silo_shows_nothing_to_too_few_or_to_others_than_its_peers(survey):
    peer = fingerprint(survey.history.signers["client-0"].identity.public_key)
    survey.start_all(*THREE).start(1, THREE[1], secure_aggregation={"min_clients": 4})
    survey.start(2, THREE[2], peers=[peer])
    assert "would sum 3 silos" in stopped(survey)["client-1"] and "with client-1, whose" in survey.errors["client-2"]
    assert {fields["node_id"] for fields in survey.records() if "columns" in fields} == {"client-0"}


def test_the_result_is_the_same_bits_after_restarts_and_without_a_silo_that_dropped_out(survey):
    survey.start_all(*THREE, patients(3, chol=lambda chol: chol + 40))
    stopped(survey, turns=1)
    survey.start_all(*THREE).silos["client-3"].client = None
    agreed = survey.agree(count=3, turns=10_000, server={"round_timeout": 0.5})
    assert "client-3: it has not answered task.survey-1" in survey.status.text
    assert agreed.reference.silos == ["client-0", "client-1", "client-2"]
    del survey.silos["client-3"]
    assert survey.agree() == agreed

    survey.history.task_id = "task.2"
    survey.start_all(patients(0, rows=90), *THREE[1:])
    stopped(survey, turns=1)
    again = survey.start_all(*THREE).agree()
    assert "client-0 objects to task.2.survey-1: its data has changed" in survey.status.text
    assert again.encoding == agreed.encoding
    assert len({fields["masked"] for fields in survey.records() if "masked" in fields}) == sum(
        "masked" in fields for fields in survey.records()
    )


def test_several_labels_are_agreed_on_as_numbers_as_columns_and_as_tags(survey):
    def agreed(number, tables, objective, **keys):
        survey.history.task_id = f"task-{number}"
        data = {"name": "csv", "ignore": ["ward", "ill"]} | keys
        encoding = survey.start_all(*tables, data=data, objective=objective).agree(objective=objective).encoding
        own = survey.silos["client-1"].data
        assert as_the_task_reads_it(own, spec(encoding)).classes == stand_in(encoding, own.targets).classes
        return encoding

    encoding = agreed(2, THREE, "regression", label=["weight", "chol"])
    assert encoding.target_mean == pytest.approx([78, 230], rel=0.03)
    assert encoding.target_std == pytest.approx([14, 45], rel=0.1)
    assert "the label ill" in agreed(3, THREE, "multi-label", label=["smokes", "ill"], ignore=["ward"]).meaning
    tagged = [patients(n, signs=np.resize(["cough", f"cough;{tag}"], 120)) for n, tag in enumerate(["a", "b", "a"])]
    assert agreed(4, tagged, "multi-label", label="signs", separator=";").classes == 3


def test_a_silo_that_comes_later_is_told_of_its_unit_too(survey):
    agreed = survey.start_all(*THREE).agree()
    task = survey.history.create(**task_fields(agreed.encoding, agreed.reference)).task
    survey.silos["client-0"].client.check(task)
    survey.start(3, patients(3)).client.check(task)
    with pytest.raises(BadSetting, match="the column 'height' seems to be in another unit"):
        survey.start(3, patients(3, height=lambda cm: cm / 100)).client.check(task)


@pytest.mark.parametrize("has_survey", [True, False])
def test_a_silo_that_was_in_no_survey_is_told_of_a_far_smaller_unit_in_a_skewed_column(survey, has_survey):
    """A task with `start_from` has no survey."""
    crp = np.random.default_rng(0).lognormal(3, 1, 120)
    agreed = survey.start_all(*(patients(n, crp=crp) for n in range(3))).agree()
    task = survey.history.create(**task_fields(agreed.encoding, agreed.reference)).task
    task = task.model_copy(update={"score_every": 1, "survey": task.survey if has_survey else None})
    survey.start(3, patients(3, crp=crp / 2)).client.check(task)
    with pytest.raises(BadSetting, match="the column 'crp' seems to be in another unit"):
        survey.start(3, patients(3, crp=crp / 1000)).client.check(task)


def test_the_contract_and_the_clients_refuse_another_encoding_than_the_confirmed_one(survey):
    agreed, history = survey.start_all(*THREE).agree(), survey.history
    other = agreed.encoding.model_copy(update={"feature_mean": [1.0] * len(agreed.encoding.feature_mean)})
    for encoding, changes, said in [
        (other, {}, "does not have the digest"),
        (other, {"sha256": records.encoding_digest(other)}, "client-0 has not confirmed"),
        (agreed.encoding, {"silos": ["client-0", "client-1"]}, "had other silos"),
        (agreed.encoding, {"survey_id": "task.survey-2"}, "has opened no survey"),
    ]:
        with pytest.raises(Refusal, match=said):
            history.create(**task_fields(encoding, agreed.reference.model_copy(update=changes)))
        if encoding is other:
            with pytest.raises(RunFailed, match="encoding is not the one"):
                survey.silos["client-1"].client.check(history.task)
    history.start(**task_fields(agreed.encoding, agreed.reference)).play_to_the_end()
    assert fedwitness.audit(history.nodes.parent).verdict == "valid"


def test_the_audit_proves_a_false_encoding_that_all_silos_confirmed(survey, monkeypatch):
    true = Agreement.encoding
    with monkeypatch.context() as patch:
        patch.setattr(Agreement, "encoding", lambda *given: true(*given).model_copy(update={"feature_std": [2.0] * 9}))
        agreed = survey.start_all(*THREE).agree()
    survey.history.start(**task_fields(agreed.encoding, agreed.reference)).play_to_the_end()
    findings = fedwitness.audit(survey.history.nodes.parent).findings
    assert [(f.kind, f.code, f.node_id) for f in findings] == [("proof", "wrong-encoding", "server")]


def test_junk_in_place_of_a_masked_vector_gives_no_result(survey, monkeypatch):
    true = small_sums.masked
    monkeypatch.setattr(small_sums, "masked", lambda *given: true(*given, given[2]))  # The masks no longer cancel.
    with pytest.raises(RunFailed, match="survey-1 has no result: no tables have such sums"):
        survey.start_all(*THREE).agree()
    assert not [fields for fields in survey.records() if "sha256" in fields]


def test_the_contract_keeps_a_survey_to_its_silos_and_its_steps(history):
    history.task_id = "task.survey-1"
    members = [member(history.signers[name]) for name in ("client-0", "client-1")]
    terms = {"targets": "classes", "label": None, "categorical": None, "ignore": [], "values": {}, "relabelled": []}
    opening = member(history.signers["server"]) | terms | {"members": members}
    answer = {"survey_tx_id": history.send("server", "surveyOpen", opening).tx_id}
    objection = answer | {"reason": "units", "column": "chol"}
    history.send("client-1", "surveyObject", objection)
    for reason, *call in [
        ("conflict", "server", "surveyOpen", opening | {"ignore": ["chol"]}),
        ("wrong-signer", "client-0", "surveyOpen", opening | {"node_id": "client-0"}),
        ("not-a-member", "client-2", "surveyObject", objection),
        ("not-in-cohort", "server", "surveyObject", objection),
        ("wrong-base", "client-0", "surveyObject", objection | {"survey_tx_id": "0" * 64}),
        ("future-round", "client-0", "surveyConfirm", answer | {"sha256": "0" * 64}),
        ("conflict", "client-1", "surveySum", answer | {"masked": ""}),
        ("no-task", "client-0", "roundDecline", {"round_id": 1, "reason": "by-choice"}),
        ("no-task", "server", "taskCreate", history.task_fields()),
    ]:
        with pytest.raises(Refusal) as caught:
            history.send(*call)
        assert caught.value.reason == reason, call
    with pytest.raises(Refusal, match="has not admitted"):
        history.ask("client-2", "surveyGet")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"server": {"aggregator": "fltrust"}}, "server.aggregator: fltrust needs rows of the server's own"),
        (
            {"defenses": [{"name": "upsample", "target": 1}], "rounds": 99, "clients": {"count": 99, "per_round": 9}},
            "defenses.0: upsample needs rows",
        ),
        ({"metrics": [f"{ROOT}/examples/my_metric.py:WorstClass"]}, "metrics.0: .* needs rows"),
        ({"clients": {"count": 1}}, "clients.count: a server with no data starts with 2 to 1024"),
    ],
)
def test_what_needs_the_servers_rows_is_refused_by_name(keys, said):
    with pytest.raises(BadSetting, match=said):
        check_without_data(first_scenario({"data": {"name": "csv"}} | keys))
