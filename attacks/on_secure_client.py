"""A compromised client's part in a secure round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedwitness.chaincode import records
from fedwitness.chaincode.transactions.phase_records import REPLIES
from fedwitness.fl_nodes.algorithms.secure.client import reply_fields
from fedwitness.fl_nodes.algorithms.secure.encoding import FIGURES, WIDE_LIMIT, Contribution, Layout
from fedwitness.fl_nodes.algorithms.secure.primitives import Words
from fedwitness.fl_nodes.history import PhaseStep
from fedwitness.fl_nodes.nodes.secure_client import Keys, Masking
from fedwitness.fl_nodes.nodes.state import StateStore
from fedwitness.fl_nodes.nodes.steps import Abandoned
from fedwitness.fl_nodes.weights import Weights, flatten

from .checks import as_fields, as_integers, as_served
from .on_nodes import NodeAttacks, phase_fields

# (the digest that was signed, that file's arrays, what to serve for it)
Serve = Callable[[str, Weights, Weights | None], None]

_KEY = {"phase": "key"}
_REPLIES = {schema.model_fields["phase"].default: schema for schema in REPLIES}


class AttackedMasking(Masking):
    """Passes an honest client's vector and replies through the attacks' hooks."""

    def __init__(self, honest: Masking, round_id: int, attacks: NodeAttacks, serve: Serve, state: StateStore) -> None:
        super().__init__(**vars(honest))
        self._round_id = round_id
        self._attacks = attacks
        self._serve = serve
        self._state = state
        self._steps: Sequence[PhaseStep] = ()
        self._is_silent = False
        self.participant.layout = _AttackedLayout(self.view.task, partial(self._run, "attack_vector"))

    def sends_key(self) -> bool:
        """Ask `attack_phase_reply` whether the client answers the round at all."""
        self._is_silent = self._run("attack_phase_reply", _KEY, _as_key_reply) is None
        self._end_step()
        return not self._is_silent

    def reply(self, steps: Sequence[PhaseStep], keys: Keys) -> records.Reply | None:
        if self._is_silent:
            return None
        self._steps = steps
        try:
            reply = self._attacked(super().reply(steps, keys), steps[-1])
        except Abandoned as abandoned:
            self.node.runtime.gave_up(self.node.node_id, abandoned.step)
            reply = None
        self._is_silent = reply is None
        self._end_step()
        return reply

    def _attacked(self, honest: records.Reply | None, step: PhaseStep) -> records.Reply | None:
        assert honest
        if isinstance(honest, records.Masked) and self._attacks.has_any(("attack_serve_local",), self._round_id):
            signed = {"masked": self.memory.load_vector(honest.file).view("<i4")}
            self._serve(honest.sha256, signed, self._run("attack_serve_local", signed, partial(as_served, signed)))
        place = reply_fields(self.node.node_id, step)

        def content_of(reply: records.Reply) -> dict[str, Any]:
            return reply.model_dump(exclude=set(place))

        def check(result: object) -> dict[str, Any] | None:
            return None if result is None else content_of(_as_reply(step, as_fields(result) | place))

        content = self._run("attack_phase_reply", content_of(honest), check)
        return None if content is None else _as_reply(step, content | place)

    def _run(self, hook: str, value: Any, check: Callable[[Any], Any]) -> Any:
        asked = self._steps[-1].request.record.clients if self._steps else []
        known = partial(phase_fields, self.participant.layout, self._steps, asked)
        return self._attacks.run_in_phase(hook, value, check, self._round_id, known)

    def _end_step(self) -> None:
        self._state.keep(self._round_id)
        if self._is_silent:
            self.node.runtime.fell_silent(self.node.node_id, self._round_id)


class _AttackedLayout(Layout):
    def __init__(self, task: records.Task, run_hook: Callable[[Words, Callable[[Any], Words]], Words]) -> None:
        super().__init__(task)
        self._run_hook = run_hook

    def quantise(self, mine: Contribution, own: records.MaskKey, roster: Sequence[records.MaskKey]) -> Words:
        words = super().quantise(mine, own, roster)
        return self._run_hook(words, partial(as_integers, words))


def forced_into_range(layout: Layout, model: Weights, base: Weights, figures: Mapping[str, Any]) -> Contribution:
    """Return a model's contribution with each value clipped to what a sum can hold, and NaN as no change."""
    tensors, clip = layout.task.model.tensors, layout.terms.clip
    with np.errstate(over="ignore", invalid="ignore"):
        whole = flatten(model, tensors) - flatten(base, tensors)
        buffers = np.nan_to_num(layout.buffer_values(model) - layout.buffer_values(base))
    update, unchanged = np.nan_to_num(whole).clip(-clip, clip), layout.contribution(base, base, figures)
    clipped = int(np.count_nonzero(update != whole))
    return replace(unchanged, update=update, buffers=buffers.clip(-WIDE_LIMIT, WIDE_LIMIT), clipped=clipped)


def as_key_fields(result: object) -> dict[str, Any]:
    """Check what `attack_record` returned. The contract judges the key's fields, but never sees the figures."""
    fields = as_fields(result)
    for name in FIGURES:
        if (value := fields.get(name)) is not None and not abs(value) <= WIDE_LIMIT:
            raise ValueError(f"{name} must be None or a number within ±2³², not {value}")
    return fields


def _as_key_reply(result: object) -> dict[str, Any] | None:
    if result is not None and result != _KEY:
        raise ValueError("in the phase `key`, it must return None or what it was given. attack_record changes a key")
    return None if result is None else _KEY


def _as_reply(step: PhaseStep, fields: dict[str, Any]) -> records.Reply:
    request, schema = step.request.record.phase, _REPLIES.get(fields.get("phase"))
    if schema is None or request not in schema.answers:
        raise ValueError(f"the phase {fields.get('phase')!r:.60} is no reply to `{request}`")
    return schema.model_validate(fields)
