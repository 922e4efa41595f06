"""A coordinator with no data, and three silos, as separate processes."""

from contextlib import closing

import pytest

import fedwitness
from tests.support.running import read_json
from tests.support.silos import Consortium
from tests.support.surveys import TABLE, patients, with_cells, write_table


def test_a_silo_is_told_of_its_unit_and_then_all_train_a_regression_that_can_be_replayed(tmp_path):
    def table(number, **changes):
        columns = patients(number, ward=with_cells("isolation", 2), **changes)
        return write_table(tmp_path / f"{number}.csv", columns | {"weight": columns["height"] - 95})

    with closing(Consortium(tmp_path, objective="regression")) as consortium:
        data = TABLE | {"label": "weight", "ignore": ["ill"]}
        paths = table(0, chol=lambda mg: mg / 38.67), table(1), table(2)
        silos = [consortium.client(f"silo-{n}", data=data | {"path": path}) for n, path in enumerate(paths)]
        server = consortium.serving(data="csv", rounds=2, clients={"count": 3, "epochs": 10})
        consortium.gateway.configure()
        consortium.start_with(*silos)
        silos[0].ends(2)
        assert "the column 'chol' seems to be in another unit" in silos[0].log
        server.says(".survey-1 in the column 'chol'")
        server.kill()
        table(0)
        for role in server, silos[0]:
            role.start()
        for role in server, *silos:
            role.ends()

        assert read_json(server.state / "private" / "task.json")["survey"]["survey_id"].endswith(".survey-2")
        summary = read_json(server.state / "summary.json")
        assert (summary["scored_rows"], summary["data_sha256"]) == (72, None)
        assert summary["score"] == pytest.approx(0, abs=3)  # The weights' deviation is 9.
        disclosure = fedwitness.disclose(silos[1].state, "silo-1", tmp_path / "disclosure").path
        assert consortium.audit().verdict == "valid"
        assert fedwitness.audit(tmp_path / "evidence", disclosures=[disclosure]).cleared == ["silo-1"]
