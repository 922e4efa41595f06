"""The server's side of a secure round: from a group's steps so far, the next request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records

from ...history import PhaseStep, Signed
from ...weights import Weights
from .encoding import Layout
from .primitives import Words
from .steps import fault_in_reply, is_confirmed, keys_digest, known_seeds, must_give_up, replies_of
from .tags import challenge, challenge_of, tag_of

Exclusions = Mapping[str, records.Exclusion]


@dataclass
class Coordinator:
    """Decides the steps of one round. It keeps nothing between them, so a restarted server goes on from the ledger."""

    layout: Layout
    round_id: int
    keys: Mapping[str, Signed[records.MaskKey]]
    load_vector: Callable[[records.Masked], Words]
    save: Callable[[Weights], records.FileRef]

    def first_request(self, group: int, clients: list[str]) -> records.Request:
        """Start a group's steps, with those of its clients whose keys are usable."""
        fields = self._fields(group, 1, None, clients, {}, [], keys_digest(clients, self.keys))
        is_over = must_give_up([], clients, self.layout.terms)
        return records.Result(**fields, seeds={}) if is_over else self._roster(fields)

    def next_request(self, steps: Sequence[PhaseStep], faults: Exclusions) -> records.Request:
        """Go on from the replies to the last step. `faults` are those of the vectors that could not be fetched."""
        step, terms = steps[-1], self.layout.terms
        request = step.request.record
        if isinstance(request, records.UnmaskRequest | records.RecoverRequest):
            return self._after_opening(steps)
        fields = self.following(step, self.faults(steps, faults))
        if must_give_up(steps, fields["clients"], terms):
            return records.Result(**fields, seeds={})
        if isinstance(request, records.RosterRequest):
            return self.sum_request(fields, replies_of(step, records.Masked))
        return self._roster(fields) if fields["excluded"] else records.UnmaskRequest(**fields)

    def faults(self, steps: Sequence[PhaseStep], in_transfers: Exclusions) -> Exclusions:
        """Return whom the replies to a roster or a sum exclude."""
        step = steps[-1]
        request, replies = step.request.record, replies_of(step, records.Reply)
        found = {c: fault_in_reply(replies.get(c), steps, self.layout) or in_transfers.get(c) for c in request.clients}
        faults = {client: fault for client, fault in found.items() if fault}
        if isinstance(request, records.SumRequest) and not faults and not is_confirmed(step):
            seed, vectors = challenge_of(request), replies_of(steps[-2], records.Masked)
            for client, confirm in replies_of(step, records.Confirm).items():
                if tag_of(self.load_vector(vectors[client]), seed) != confirm.tag:
                    faults[client] = "bad-confirmation"
        return faults

    def add_up(self, vectors: Sequence[records.Masked]) -> NDArray[np.uint64]:
        """Return the sum of the vectors, not reduced, so that tags modulo 2⁶⁴ hold for it."""
        total = np.zeros(self.layout.words, np.uint64)
        for vector in vectors:
            total += self.load_vector(vector)
        return total

    def sum_request(self, fields: dict[str, Any], vectors: Mapping[str, records.Masked]) -> records.SumRequest:
        total = self.add_up([vectors[client] for client in fields["clients"]])
        file = self.save({"sum": total.view(np.int64)})
        seed = challenge(fields["previous_tx_id"], fields["clients"], fields["inputs_sha256"], file.sha256)
        return records.SumRequest(**fields, **file.model_dump(), tag=tag_of(total, seed))

    def following(self, step: PhaseStep, excluded: Exclusions) -> dict[str, Any]:
        """Return the fields that any request after this step has."""
        last = step.request.record
        read = {client: step.replies[client].tx_id for client in last.clients if client in step.replies}
        clients, silent = ([c for c in last.clients if c not in left] for left in (excluded, read))
        digest = records.inputs_digest(read)
        return self._fields(last.group, last.step + 1, step.request.tx_id, clients, excluded, silent, digest)

    def _after_opening(self, steps: Sequence[PhaseStep]) -> records.Request:
        fields, threshold = self.following(steps[-1], {}), self.layout.terms.min_clients
        clients, (seeds, _) = fields["clients"], known_seeds(steps, threshold)
        if not (missing := [client for client in clients if client not in seeds]):
            return records.Result(**fields, seeds=seeds)
        if must_give_up(steps, clients, self.layout.terms):
            return records.Result(**fields, seeds={})
        return records.RecoverRequest(**fields, missing=missing)

    def _roster(self, fields: dict[str, Any]) -> records.RosterRequest:
        return records.RosterRequest(**fields, keys_sha256=keys_digest(fields["clients"], self.keys))

    def _fields(
        self,
        group: int,
        step: int,
        previous_tx_id: str | None,
        clients: list[str],
        excluded: Exclusions,
        silent: list[str],
        inputs_sha256: str,
    ) -> dict[str, Any]:
        task = self.layout.task
        return {
            "task_id": task.task_id,
            "node_id": task.node_id,
            "round_id": self.round_id,
            "group": group,
            "step": step,
            "previous_tx_id": previous_tx_id,
            "clients": clients,
            "excluded": dict(excluded),
            "silent": silent,
            "inputs_sha256": inputs_sha256,
        }
