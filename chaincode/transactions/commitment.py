"""`nodeCommit`: a client commits anew to what it trains from. Its first commitment is in its join."""

from ..fields import Digest, RoundId, SampleCount
from ..refusal import Refusal
from ..state import TaskState
from .base import Record, RecordType, Transaction


class Commitment(Record):
    """A hiding commitment to a client's samples, seed, code and platform, which counts from round `from_round` on."""

    from_round: RoundId
    num_samples: SampleCount
    commitment_sha256: Digest


class CommitmentType(RecordType[Commitment]):
    """Reads the signer's `join` and that `round`. Writes `commitment`, and `committed`, which allows one in a round."""

    method = "nodeCommit"
    schema = Commitment

    def apply(self, task: TaskState, record: Commitment, transaction: Transaction) -> None:
        client, first = record.node_id, record.from_round
        task.require_unfinished()
        joined_with = task.require_joined(client).get("commitment_sha256")
        if record.commitment_sha256 == joined_with or task.get("commitment", client, record.commitment_sha256):
            raise Refusal("conflict", f"{client} has made this commitment already")
        task.require_allowed_samples(client, record.num_samples)
        if first > task.rules["rounds"]:
            raise Refusal("stop-rule", f"the task has only {task.rules['rounds']} rounds")
        # Or it could choose its samples to suit the round's global model.
        if first <= task.rules.get("repaired_round", 0) or task.get("round", first) is not None:
            raise Refusal("closed-round", f"round {first} has opened")
        if task.get("committed", client, first):
            raise Refusal("closed-round", f"{client} has another commitment from round {first}")
        task.put("committed", client, first, value=True)
        terms = {"from_round": first, "num_samples": record.num_samples}
        task.put("commitment", client, record.commitment_sha256, value=terms)
