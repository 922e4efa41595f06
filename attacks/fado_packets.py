"""A network attack in the form of FADO's code: a class that is built with a model and the attacker's samples."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.objectives.metrics import target_halves

from .base import PACKET_HOOKS, Attack, Context, Knowledge


class _Model:
    """The model that FADO's attack is given. It is set to the global model as each round opens."""

    def follow(self, known: Knowledge) -> None:
        self._weights, self._evaluate = known.global_model, known.evaluate

    def __getstate__(self) -> dict[str, Any]:
        return {}  # A run that goes on sets it anew, and the engine behind it cannot be stored.

    def get_parameters(self) -> list[Any]:
        return copy.deepcopy(list(self._weights.values()))

    def set_parameters(self, parameters: Sequence[Any]) -> None:
        pairs = zip(self._weights.items(), parameters, strict=True)
        self._weights = {name: np.array(new, old.dtype) for (name, old), new in pairs}

    def evaluate(self, x: Any, y: Any) -> tuple[float | None, float | None]:
        score = self._evaluate(self._weights, Samples(np.asarray(x), np.asarray(y)))
        return score.loss, score.accuracy


def attack_from_fado_class(theirs: type) -> type[Attack]:
    if missing := [hook for hook in PACKET_HOOKS if not callable(getattr(theirs, hook, None))]:
        raise ValueError(f"its get_class() must give a network attack, and {missing[0]} is missing")

    @dataclass
    class FadoAttack(Attack):
        target: Annotated[int, Field(ge=0)] = 0
        sees_global_model = needs_classes = True

        def own_samples(self, data: DataSet) -> Samples:
            return target_halves(data, self.target)[0]

        def attack_round(self, known: Knowledge, context: Context) -> None:
            is_first = not context.state
            context.state.setdefault("model", _Model()).follow(known)
            if is_first and known.samples:
                self._theirs = theirs(context.state["model"], *known.samples)

        def process_packet_client_to_server(self, packet: Any) -> Any:
            return self._theirs.process_packet_client_to_server(packet)

        def process_packet_server_to_client(self, packet: Any) -> Any:
            return self._theirs.process_packet_server_to_client(packet)

    return FadoAttack
