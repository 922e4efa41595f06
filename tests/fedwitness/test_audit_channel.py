"""An auditor who has access to the channel, and no export of it."""

import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest

import fedwitness
from fedwitness.auditing.continuity import require_uncut_channel
from fedwitness.ledger_gateway.fabric.block_files import Manifest, take_checkpoint
from fedwitness.ledger_gateway.fabric.export import BlockExport
from fedwitness.runs.folder import RunFolder
from tests.support.history import History, model
from tests.support.running import ROOT, cli


@pytest.fixture(scope="module")
def channel(fabric, fabric_ledger, consortium, tmp_path_factory):
    """Two tasks, one with a cheating server. `folder` holds nodes/ alone."""
    folder, elsewhere = tmp_path_factory.mktemp("auditor"), tmp_path_factory.mktemp("elsewhere")
    History(fabric_ledger, consortium, folder / "nodes", "honest-task").start(rounds=1).play_to_the_end()
    cheat = History(fabric_ledger, consortium, folder / "nodes", "cheating-task").start()
    cheat.publish_global(model(5), dict.fromkeys(cheat.opening["cohort"], "absent"))
    connection = fabric.connection(fabric.plan.organisations[0])
    manifest = Manifest(chaincode=connection.chaincode, task_id="honest-task")
    with closing(BlockExport(connection, elsewhere / "ledger", manifest)) as export:
        export.wait_for(fabric_ledger.last_block)
    (checkpoint := elsewhere / "checkpoint.json").write_text(take_checkpoint(elsewhere / "ledger").model_dump_json())
    return SimpleNamespace(folder=folder, network=fabric.path / "org2/connection.yaml", checkpoint=checkpoint)


def test_one_task_is_chosen_by_name_or_by_its_checkpoint(channel):
    assert (
        "Verdict: valid" in cli("audit", channel.folder, "--network", channel.network, "--task", "honest-task").stdout
    )
    report = fedwitness.audit(channel.folder, channel.checkpoint, network=channel.network)
    assert (report.verdict, report.tasks) == ("valid", ["honest-task"])
    assert report.anchored_through == json.loads(channel.checkpoint.read_text())["height"] - 1


def test_with_no_choice_all_tasks_are_audited(channel):
    report = fedwitness.audit(channel.folder, network=channel.network)
    found = [(f.task_id, f.code) for f in report.findings if f.task_id in ("honest-task", "cheating-task")]
    assert found == [("cheating-task", "wrong-aggregate")] and "honest-task" in report.notes[-1].message


def test_with_no_folder_only_what_needs_a_model_is_unchecked(channel):
    shown = json.loads(cli("audit", "--network", channel.network, "--task", "honest-task", "--json", code=3).stdout)
    assert (shown["findings"], {u["code"] for u in shown["unchecked"]}) == ([], {"model-missing", "aggregate"})


def test_a_checkpoint_of_another_channel_is_not_passed_over(channel):
    report = fedwitness.audit(channel.folder, ROOT / "tests/fixtures/fabric-1/checkpoint.json", network=channel.network)
    assert report.findings[0].code == "checkpoint-root"


def test_bad_choices(channel):
    with pytest.raises(fedwitness.InputError, match="Did you mean 'honest-task'"):
        fedwitness.audit(network=channel.network, task="honest-tsak")
    with pytest.raises(fedwitness.InputError, match="needs --network"):
        fedwitness.audit(ROOT / "tests/fixtures/fabric-1", task="task")
    with pytest.raises(fedwitness.InputError, match="name the folder"):
        fedwitness.audit()


def test_a_gateway_refuses_a_channel_that_lacks_what_it_exported(channel, tmp_path):
    shutil.copytree(channel.checkpoint.with_name("ledger"), tmp_path / "ledger")
    require_uncut_channel(RunFolder(tmp_path), channel.network)
    shutil.copy(max(tmp_path.glob("ledger/blocks/*")), tmp_path / "ledger/blocks/00099999.block")
    with pytest.raises(
        fedwitness.DamagedLedger, match="The export has 100000 blocks, and the peers that answered only"
    ):
        require_uncut_channel(RunFolder(tmp_path), channel.network)
