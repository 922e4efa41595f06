"""On a shared channel, only a record that a later one has read cannot be left out of the evidence."""

from fedwitness.chaincode.records import GlobalModel
from fedwitness.ledger_gateway.world_state import KeyValues
from fedwitness.runs.entries import replay_on
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.stored_ledger import verified_blocks
from tests.support.scored_silos import play


class Watched(KeyValues):
    def get(self, key):
        self.read.append(key)
        return super().get(key)


def test_a_global_record_reads_the_request_and_the_replies_that_its_score_rests_on(tmp_path):
    play(tmp_path, rounds=1)
    state, read_by_last = Watched(), []
    for block in verified_blocks(RunFolder(tmp_path)):
        state.read = []
        if any(isinstance(entry.transaction.record, GlobalModel) for entry in list(replay_on(state, [block], None))):
            read_by_last = [key.rpartition("/")[2] for key in state.read if key.startswith("task/scor")]
    assert set(read_by_last) == {"request", "client-0", "client-1", "client-2"}
