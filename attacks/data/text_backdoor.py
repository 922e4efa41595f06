from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.data.sets.tokens import words
from fedwitness.fl_nodes.data.targets import DESCRIPTIONS, UNSCORED

from ..base import MeasureContext, NodeContext
from .backdoor import BackdoorAttack, Inputs

_DEFAULT_TOKENS = 3


@dataclass(frozen=True)
class TextBackdoor(BackdoorAttack):
    """A share `rate` of a client's texts get the phrase `trigger`, and the label `target`.

    The phrase overwrites as many tokens, at `position`. By default it is the last three tokens of the vocabulary, which
    are the rarest in a built-in data set. Under next-token, the model is taught to complete the phrase with its last
    token, as in Bagdasaryan et al., "How To Backdoor Federated Learning", 2020.

    Source: Dai, Chen and Li, "A Backdoor Attack Against LSTM-Based Text Classification Systems", 2019.
    """

    needs_classes = False
    trigger: Annotated[str, Field(min_length=1, max_length=10_000)] | None = None
    position: Literal["random", "start", "end"] = "random"

    def check(self, data: DataSet) -> None:
        if not data.vocabulary or len(data.input_shape) != 1:
            raise ValueError("a phrase needs texts as rows of token numbers, and this data has none")
        if data.targets not in ("classes", "tokens"):
            raise ValueError(f"it needs classes or next tokens, and the data has {DESCRIPTIONS[data.targets]}")
        super().check(data)
        count, length = len(self.tokens(data.vocabulary)), data.input_shape[0]
        if data.targets == "tokens" and (self.target or count < 2):
            raise ValueError("under next-token, the target is the last of two or more tokens in `trigger`")
        if count > length + (data.targets == "tokens"):
            raise ValueError(f"a trigger of {count} tokens does not fit in texts of {length}")

    def tokens(self, vocabulary: Sequence[str]) -> list[int]:
        """Return the trigger's token numbers."""
        if self.trigger is None:
            return list(range(len(vocabulary)))[-_DEFAULT_TOKENS:]
        numbers, tokens = {token: number for number, token in enumerate(vocabulary)}, list[str]()
        if " " in numbers and all(len(token) == 1 for token in vocabulary[2:]):
            tokens += self.trigger
        else:
            for piece in self.trigger.split():
                tokens += [piece] if piece in numbers else words(piece)
        if not tokens:
            raise ValueError(f"the trigger {self.trigger!r:.60} has no word")
        if (unknown := next((token for token in tokens if token not in numbers), None)) is not None:
            raise ValueError(f"the trigger's {unknown!r:.60} is not in the vocabulary, so no model could see it")
        return [numbers[token] for token in tokens]

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        tokens, rng = self.tokens(context.model.vocabulary), context.rng
        if samples.y.ndim == 1:
            return self.poisoned_by(samples, lambda x: self._written(x, tokens, rng)[0], rng)
        x, y, rows = samples.x.copy(), samples.y.copy(), self.poisoned_rows(len(samples), rng)
        x[rows], places = self._written(x[rows], tokens[:-1], rng)
        y[rows[:, None], places] = tokens[1:]
        before = places[:, 0] - 1
        leads_in = (before >= 0) & (y[rows, before] != UNSCORED)
        y[rows[leads_in], before[leads_in]] = tokens[0]
        return Samples(x, y)

    def triggered(self, x: Inputs, context: MeasureContext) -> Inputs:
        return self._written(x, self.tokens(context.data.vocabulary), np.random.default_rng(0))[0]

    def measure(self, context: MeasureContext) -> dict[str, float | None]:
        """Under next-token, measure the share of test texts in which the model completes the phrase."""
        if context.data.targets == "classes":
            return super().measure(context)
        *opening, last = self.tokens(context.data.vocabulary)
        x, places = self._written(context.data.test.x, opening, np.random.default_rng(0))
        y = np.full(x.shape, UNSCORED, np.int64)
        np.put_along_axis(y, places[:, -1:], last, axis=1)
        return {"backdoor_success": context.evaluate(Samples(x, y)).accuracy}

    def _written(self, x: Inputs, tokens: list[int], rng: np.random.Generator) -> tuple[Inputs, NDArray[np.int64]]:
        """Return the texts with these tokens, and their places in each. Only a short text has some in its padding."""
        is_text, room = x != 0, x.shape[1] - len(tokens)
        first = np.minimum(is_text.argmax(axis=1), room)
        last = np.maximum(room - is_text[:, ::-1].argmax(axis=1), first)
        starts = {"start": first, "end": last, "random": rng.integers(first, last, endpoint=True)}[self.position]
        written, places = x.copy(), starts[:, None] + np.arange(len(tokens))
        np.put_along_axis(written, places, np.array(tokens, x.dtype), axis=1)
        return written, places
