"""The LoRA example, on the real model and real text."""

import math

import pytest

import fedwitness
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from tests.support.running import ROOT

EXAMPLE = ROOT / "examples/lora/lora.yaml"
DBPEDIA = ROOT.parent / "shared/data/dbpedia"


@pytest.mark.slow
def test_it_sends_only_what_it_trains_learns_and_audits_as_valid(tmp_path):
    pytest.importorskip("peft")
    if not DBPEDIA.is_dir():
        pytest.skip(f"there is no {DBPEDIA}")
    result = fedwitness.run(EXAMPLE, tmp_path / "run", {"data.path": str(DBPEDIA), "rounds": 2, "report": False})
    task = Timeline.read(RunFolder(tmp_path / "run")).task
    trained = sum(4 * math.prod(tensor.shape) for tensor in task.model.tensors if not tensor.buffer)
    assert trained == 4 * (6 * 2 * 2 * 4 * 384 + 14 * 385)  # Rank 4 on query and value in 6 layers, and the head.
    assert max(record["size"] for record in fedwitness.ledger(result)) <= 1.1 * trained
    assert result.summary["costs"]["bytes_download"] <= 1.1 * trained * 2 * 3
    assert result.accuracy > 0.7
    assert (task.aggregator.name, fedwitness.audit(result).verdict) == ("median", "valid")
