"""Checks what the server sends beside each global model, by computing it again."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.model_file import digest_of_weights, load_weights
from fedwitness.fl_nodes.round_rules import payload_tensors
from fedwitness.fl_nodes.weights import UnusableModel, Weights

from ..context import AuditContext
from ..findings import Finding
from ..replays import CannotReplay
from ..rounding import as_doubles, difference
from .base import Check, location_of


class PayloadCheck(Check):
    """The payload, such as SCAFFOLD's control variate, must be what the algorithm's `broadcast` gives."""

    codes = ("wrong-payload", "payload")
    covers = (records.GlobalModel,)

    def __init__(self) -> None:
        # A payload comes from state, in which each round's rounding stays. So each tensor's largest values add up.
        self._sizes: dict[str, float] = defaultdict(float)

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        task, record, at = context.task, signed.record, location_of(signed)
        server, is_due = task.node_id, bool(payload_tensors(task, "global"))
        if not record.cohort:
            return
        if is_due != bool(record.payload):
            fault = "no payload, though its task declares one" if is_due else "a payload, though its task declares none"
            yield at.proof("wrong-payload", server, f"{server} opened the round with {fault}.")
        if not task.algorithm and not is_due:
            return
        replay, members = context.replays.aggregation, context.members
        try:
            # Also without a payload, since `broadcast` may change the algorithm's state.
            expected = replay.run(lambda strategy: strategy.broadcast(record.round_id, members), digest_of_weights)
            if is_due and record.payload and (evidence := self._difference(record.payload, expected, context)):
                replay.require_certain(digest_of_weights(expected))
                replay.miss()
                message = f"{server} signed the payload {record.payload.sha256[:12]}, which its algorithm does not give"
                yield at.proof("wrong-payload", server, f"{message}: {evidence}.")
        except CannotReplay as error:
            replay.miss()
            if is_due:
                yield at.unchecked("payload", None, f"The server's payload cannot be recomputed: {error}.")

    def _difference(self, payload: records.FileRef, expected: Weights, context: AuditContext) -> str:
        for name, values in expected.items():
            self._sizes[name] += float(np.abs(as_doubles(values)).max(initial=0))
        if digest_of_weights(expected) == payload.sha256:
            return ""
        if (file := context.file(payload.sha256, context.task.node_id)) is None:
            raise CannotReplay("it has another digest, and only the signed file could show by how much")
        try:
            signed = load_weights(file, payload_tensors(context.task, "global"))
        except UnusableModel as fault:
            return f"in the signed file, {fault}"
        return difference(signed, expected, lambda name: np.array(self._sizes[name]))
