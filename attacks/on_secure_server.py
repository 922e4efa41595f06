"""A compromised server's part in a secure round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.transactions.phase_records import REQUESTS
from fedwitness.fl_nodes.algorithms.secure.server import Coordinator, Exclusions
from fedwitness.fl_nodes.algorithms.secure.steps import keys_digest, replies_of
from fedwitness.fl_nodes.algorithms.secure.tags import challenge, tag_of
from fedwitness.fl_nodes.history import PhaseStep
from fedwitness.ledger_gateway.client import GatewayClient

from .checks import as_integers, require
from .on_nodes import NodeAttacks, phase_fields

# A server gives these reasons before it asks for a vector, and any other after.
_BEFORE_THE_ROSTER = ("absent", "too-few-samples")
_REQUESTS = {schema.model_fields["phase"].default: schema for schema in REQUESTS}


@dataclass(kw_only=True)
class AttackedCoordinator(Coordinator):
    """Passes an honest server's requests and sums through the attacks' hooks."""

    attacks: NodeAttacks
    gateway: GatewayClient
    #: Those that it left out of a group's first request, with the reasons for the global record.
    never_asked: dict[str, records.Exclusion] = field(default_factory=dict)
    _false_faults: dict[str, records.Exclusion] = field(default_factory=dict)

    def censor(self, reasons: Exclusions) -> None:
        """Leave these clients out, each at the step that fits its reason."""
        for client, why in reasons.items():
            (self.never_asked if why in _BEFORE_THE_ROSTER else self._false_faults)[client] = why

    def first_request(self, group: int, clients: list[str]) -> records.Request:
        clients = [client for client in clients if client not in self.never_asked]
        honest = super().first_request(group, clients)
        if not (plan := self._other_plan(honest, (), clients)):
            return honest
        clients = [client for client in clients if client not in plan["excluded"]]
        fields = self._fields(group, 1, None, clients, {}, [], keys_digest(clients, self.keys))
        if not self._submit(forged := self._request(plan, fields, ()), plan, honest):
            return honest
        self.never_asked |= plan["excluded"]
        return forged

    def next_request(self, steps: Sequence[PhaseStep], faults: Exclusions) -> records.Request:
        honest, step = super().next_request(steps, {**faults, **self._false_faults}), steps[-1]
        if plan := self._other_plan(honest, steps, step.request.record.clients):
            # It denies having read the reply of a client that it calls dropped.
            read = {c: reply for c, reply in step.replies.items() if plan["excluded"].get(c) != "dropped-out"}
            forged = self._request(plan, self.following(replace(step, replies=read), plan["excluded"]), steps)
            if self._submit(forged, plan, honest):
                return forged
        if isinstance(honest, records.SumRequest) and self.attacks.has_any(("attack_sum",), self.round_id):
            return self._attacked_sum(self.following(step, honest.excluded), steps)
        return honest

    def _other_plan(
        self, honest: records.Request, steps: Sequence[PhaseStep], asked: Sequence[str]
    ) -> dict[str, Any] | None:
        """Run `attack_phase_request`. Returns None if no attack changed the plan."""
        plan = {"phase": honest.phase, "excluded": honest.excluded, "missing": getattr(honest, "missing", [])}
        result = self._run("attack_phase_request", plan, partial(_as_plan, steps, asked), steps, asked)
        return None if result is plan else dict(result)

    def _request(self, plan: dict[str, Any], fields: dict[str, Any], steps: Sequence[PhaseStep]) -> records.Request:
        match plan["phase"]:
            case "roster":
                return self._roster(fields)
            case "sum":
                return self._attacked_sum(fields, steps)
            case "unmask":
                return records.UnmaskRequest(**fields)
            case "recover":
                return records.RecoverRequest(**fields, missing=plan["missing"])
        return records.Result(**fields, seeds={})

    def _attacked_sum(self, fields: dict[str, Any], steps: Sequence[PhaseStep]) -> records.SumRequest:
        vectors, clients = replies_of(steps[-1], records.Masked), fields["clients"]
        total = self.add_up([vectors[client] for client in clients])
        sums = self._run(
            "attack_sum",
            {"published": total, "tagged": total.copy()},
            partial(_as_sums, total),
            steps,
            clients,
            vector_of=lambda client: self.load_vector(vectors[client]).copy(),
        )
        file = self.save({"sum": sums["published"].view(np.int64)})
        seed = challenge(fields["previous_tx_id"], clients, fields["inputs_sha256"], file.sha256)
        return records.SumRequest(**fields, **file.model_dump(), tag=tag_of(sums["tagged"], seed))

    def _submit(self, forged: records.Request, plan: dict[str, Any], honest: records.Request) -> bool:
        """Submit a forged request, and return whether the contract took it.

        The collector submits it again, which changes nothing. A refusal there would end the run.
        """
        report = partial(self.attacks.report_effect, "attack_phase_request", self.round_id)
        try:
            self.gateway.submit("roundPhase", forged)
        except Refusal as refusal:
            report(forged.node_id, "refused", str(refusal))
            return False
        for client, why in plan["excluded"].items() - honest.excluded.items():
            report(client, "exclude", why)
        return True

    def _run(
        self,
        hook: str,
        value: Any,
        check: Callable[[Any], Any],
        steps: Sequence[PhaseStep],
        asked: Sequence[str],
        **more: Any,
    ) -> Any:
        return self.attacks.run_in_phase(
            hook, value, check, self.round_id, lambda: phase_fields(self.layout, steps, asked) | more
        )


def _as_plan(steps: Sequence[PhaseStep], asked: Sequence[str], result: object) -> dict[str, Any]:
    if (plan := require(dict, result)).keys() != {"phase", "excluded", "missing"} or plan["phase"] not in _REQUESTS:
        raise ValueError(f"it must return `excluded`, `missing` and a `phase` of {', '.join(_REQUESTS)}")
    excluded: dict[str, str] = TypeAdapter(dict[str, records.Exclusion]).validate_python(plan["excluded"])
    if strangers := excluded.keys() - set(asked):
        raise ValueError(f"it excludes {min(strangers)!r:.80}, who is not in context.asked")
    if not steps and not set(excluded.values()).issubset(_BEFORE_THE_ROSTER):
        raise ValueError(f"in a group's first request, a reason must be {' or '.join(_BEFORE_THE_ROSTER)}")
    vectors: Mapping[str, object] = replies_of(steps[-1], records.Masked) if steps else {}
    if plan["phase"] == "sum" and not (steps and vectors.keys() >= set(asked) - excluded.keys()):
        raise ValueError("a sum must follow a roster, and exclude each client that gave no vector")
    missing = TypeAdapter(list[records.Name]).validate_python(plan["missing"])
    return {"phase": plan["phase"], "excluded": excluded, "missing": missing}


def _as_sums(total: NDArray[np.uint64], result: object) -> Mapping[str, NDArray[np.uint64]]:
    if (sums := require(dict, result)).keys() != {"published", "tagged"}:
        raise ValueError("it must return the sums `published` and `tagged`")
    return {name: as_integers(total, vector) for name, vector in sums.items()}
