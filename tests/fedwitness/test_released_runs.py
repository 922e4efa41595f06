"""What the first release stored is audited, resumed and restarted under the rules that it was written with."""

import tarfile
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwitness
from tests.support.running import ROOT, read_json, read_metrics
from tests.support.silos import Consortium, Silo

MADE_IN = "/tmp/stored-runs"
FINISHED = ["upsample", "fltrust", "quarantine", "geometric-median", "median-batchnorm", "median-of-one", "repair"]


@pytest.fixture
def stored(tmp_path):
    """The archive, with its paths changed as a user would after moving the folders."""
    with tarfile.open(ROOT / "tests/fixtures/release-1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    for file in (*tmp_path.glob("*/scenario.yaml"), *tmp_path.glob("deployed/*/config.yaml")):
        file.write_text(file.read_text().replace(MADE_IN, str(tmp_path)))
    return tmp_path


def final_model(folder):
    return load_file(
        folder / "nodes/server/models" / f"{read_json(folder / 'summary.json')['final_model']}.safetensors"
    )


def assert_close(found, expected):
    """Another CPU rounds otherwise. A change of rule moves the weights by a hundred times as much."""
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_is_still_valid_and_has_a_report(stored, name):
    report = fedwitness.audit(stored / name, stored / name / "checkpoint.json")
    assert (report.verdict, report.checked["rounds"]) == ("valid", 7 if name == "repair" else 4)
    assert "valid" in fedwitness.report(stored / name).read_text()
    assert len(fedwitness.localize(stored / name)) == 4


@pytest.mark.parametrize("name", FINISHED)
def test_a_restart_with_nobody_removed_gives_the_same_model(stored, name):
    with fedwitness.debug(stored / name, stored / name / "scenario.yaml") as debugger:
        debugger.goto(2)
        again = debugger.restart(out=stored / "again")
    assert_close(final_model(again.folder), final_model(stored / name))
    assert fedwitness.audit(again).verdict == "valid"


def test_an_interrupted_run_goes_on_with_what_its_attacks_remembered(stored):
    assert fedwitness.audit(stored / "interrupted").verdict == "valid"
    result = fedwitness.resume(stored / "interrupted")
    assert_close(final_model(result.folder), load_file(stored / "interrupted.safetensors"))
    assert [row["excluded"] for row in read_metrics(result.folder)] == list("00111111")
    assert fedwitness.audit(result).verdict == "valid"


def test_a_deployed_task_goes_on(stored):
    with closing(Consortium(stored / "deployed")) as consortium:
        clients = [Silo(stored / f"deployed/client-{n}", "client", None, None) for n in range(3)]
        consortium.silos += clients
        for silo in consortium.silos:
            silo.start()
        for silo in *clients, consortium.server:
            silo.ends()
        assert_close(final_model(consortium.server.state), load_file(stored / "deployed.safetensors"))
        report = fedwitness.audit(consortium.run_folder())
    assert (report.verdict, report.checked["rounds"]) == ("valid", 12)
