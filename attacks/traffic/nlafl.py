from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.defenses.upsample import USUAL_WATCH, Ranking
from fedwitness.fl_nodes.objectives.metrics import target_halves
from fedwitness.fl_nodes.weights import Weights
from fedwitness.interceptor.actions import Action, Forward
from fedwitness.interceptor.taps import Chunk

from ..base import Context, Knowledge, require_class
from .reading import Listener, as_model
from .targeted import TargetedDrop


class _Watch(TypedDict):
    visible: list[str]
    # What `Ranking` and `Listener` keep.
    ranking: dict[str, tuple[float, int]]
    listener: dict[int, bytearray]
    # Who was seen to upload in the open round, with the model if it could be read.
    uploads: dict[str, Weights | None]
    finished: int
    loss: float | None


@dataclass(frozen=True)
class Nlafl(TargetedDrop):
    """Works out which `count` clients teach the model the class `target`, and drops their models.

    A client's score is the mean change in the attacker's loss on that class: of the global model in the rounds
    that it was seen to take part in, or on a `plain` channel of its own model. The list is made after
    `watch` + 1 rounds, and anew after each. `choice: random` and `perfect` are the paper's baselines.

    Source: Severi et al., "Network-Level Adversaries in Federated Learning", 2022.
    """

    needs_classes = True
    target: Annotated[int, Field(ge=0)] = 0
    channel: Literal["encrypted", "plain"] = "encrypted"
    watch: Annotated[int, Field(ge=0)] | None = None
    choice: Literal["learned", "random", "perfect"] = "learned"
    visibility: Annotated[float, Field(gt=0, le=1)] = 1.0
    visibility_alpha: Annotated[float, Field(ge=1e-3, le=1e6)] = 1.0

    @property
    def sees_global_model(self) -> bool:
        return self.choice == "learned"

    @property
    def needs_plaintext(self) -> bool:
        return self.choice == "learned" and self.channel == "plain"

    @property
    def knows_data(self) -> bool:
        return self.choice == "perfect" or (self.visibility < 1 and self.visibility_alpha != 1)

    def check(self, data: DataSet) -> None:
        require_class(self.target, data)

    def own_samples(self, data: DataSet) -> Samples | None:
        return target_halves(data, self.target)[0] if self.choice == "learned" else None

    def attack_round(self, known: Knowledge, context: Context) -> None:
        state = context.state
        if "watch" not in state:
            holders = {client for client, counts in known.class_counts.items() if counts[self.target]}
            state["watch"] = watch = _Watch(
                visible=self._visible(holders, context), ranking={}, listener={}, uploads={}, finished=0, loss=None
            )
            if self.choice != "learned":
                among = [client for client in watch["visible"] if self.choice == "random" or client in holders]
                state["victims"] = [among[n] for n in context.rng.permutation(len(among))[: self.count]]
        elif self.choice == "learned":
            self._learn(watch := state["watch"], known)
            if watch["finished"] > (USUAL_WATCH[self.channel == "plain"] if self.watch is None else self.watch):
                state["victims"] = Ranking(watch["ranking"]).lowest(self.count, watch["visible"])
        self.pick(state.get("victims", ()), context)

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        action, watch = super().attack_reply(chunk, context), context.state["watch"]
        if isinstance(action, Forward) and chunk.flow.caller == "server":
            if not self.needs_plaintext:
                if chunk.offset == 0:  # Whether a later chunk is seen could depend on how the stream was cut.
                    watch["uploads"][chunk.flow.callee] = None
            elif watch["uploads"].get(chunk.flow.callee) is None and (
                model := as_model(Listener(watch["listener"]).hear(chunk))
            ):  # A payload follows its model.
                watch["uploads"][chunk.flow.callee] = model
        return action

    def _learn(self, watch: _Watch, known: Knowledge) -> None:
        """Rank the last round's uploaders. The first round only gives a loss to compare with."""
        assert known.samples is not None
        before, watch["loss"] = watch["loss"], known.evaluate(known.global_model, known.samples).loss
        for client, model in watch["uploads"].items():
            if model is None:
                Ranking(watch["ranking"]).observe(client, watch["loss"], before)
            elif _shapes(model) == _shapes(known.global_model):
                Ranking(watch["ranking"]).observe(client, known.evaluate(model, known.samples).loss, before)
        watch["uploads"] = {}
        watch["finished"] += 1

    def _visible(self, holders: set[str], context: Context) -> list[str]:
        """Draw the visible clients, by weights from a Dirichlet of `visibility_alpha` for holders, else 1."""
        clients, rng = context.clients, context.rng
        if self.visibility == 1:
            return list(clients)
        weights = rng.dirichlet([self.visibility_alpha if client in holders else 1 for client in clients]) + 1e-300
        drawn = rng.choice(len(clients), int(self.visibility * len(clients) + 1e-9), replace=False, p=weights)
        return [clients[n] for n in np.sort(drawn)]


def _shapes(model: Weights) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in model.items()}
