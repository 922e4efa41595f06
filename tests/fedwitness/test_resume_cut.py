"""A run goes on only with the whole of its ledger."""

import tarfile

import pytest

import fedwitness
from fedwitness.auditing.continuity import advance_checkpoint
from fedwitness.runs.folder import RunFolder
from tests.support.history import sql
from tests.support.running import ROOT, write


@pytest.mark.parametrize("has_checkpoint", [True, False], ids=["stopped", "killed"])
def test_a_run_whose_ledger_was_cut_does_not_go_on(tmp_path, has_checkpoint):
    with tarfile.open(ROOT / "tests/fixtures/release-1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    folder = tmp_path / "interrupted"
    write(folder / "scenario.yaml", (folder / "scenario.yaml").read_text().replace("/tmp/stored-runs", str(tmp_path)))
    if has_checkpoint:
        advance_checkpoint(RunFolder(folder))
    sql(folder, "DELETE FROM blocks WHERE number > 20")
    before = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    with pytest.raises(fedwitness.InputError, match="its tail was cut"):
        fedwitness.resume(folder)
    assert {path.name: path.read_bytes() for path in folder.glob("*.*")} == before
