"""What `fedwitness.trace` returns, and the sentences in which the terminal, a notebook and the page give it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any, ClassVar, NamedTuple, TypeVar

from .html_tables import html_table
from .results import first_few

Key = TypeVar("Key")

_MOST_NOTEBOOK_ROWS = 30


@dataclass(frozen=True)
class Mistake:
    """How many inputs with the right `label` the model takes for `predicted`. Both are spelled as in the data."""

    label: str
    predicted: str
    count: int


class NodeRow(NamedTuple):
    """A client's or a group's line in a table. `share` is its part of all that pushed towards the mistake."""

    node: str
    contribution: float
    share: float
    score: float | None
    rounds: int
    is_accused: bool


class RoundRow(NamedTuple):
    """A round's line in a table. `by_accused` is the part of its `contribution` that came from the accused."""

    round: int
    contribution: float
    share: float
    by_accused: float


@dataclass(frozen=True)
class TraceReport:
    """Who taught a model its mistakes. A contribution is a change of the margin: the wrong answer's log-odds.

    The nodes are clients or, under secure aggregation, the `groups`. A score above `bound` accuses.
    """

    accused: list[str]
    contributions: dict[str, float]
    scores: dict[str, float | None] = field(repr=False)
    bound: float = field(repr=False)
    #: Each round's contribution, and each node's in the rounds that used its update.
    rounds: dict[int, float] = field(repr=False)
    by_round: dict[str, dict[int, float]] = field(repr=False)
    #: The margin under the first global model, and after each round.
    margins: list[float] = field(repr=False)
    #: The sum of the contributions over the margin's whole change, or None if it did not change.
    accounted: float | None
    #: How many inputs were given, and the rows of those that the model gets wrong.
    inputs: int = field(repr=False)
    wrong_rows: list[int] = field(repr=False)
    mistakes: list[Mistake] = field(repr=False)
    references: int = field(repr=False)
    groups: dict[str, list[str]] = field(repr=False)
    #: The digest of the model that was traced.
    model: str = field(repr=False)
    notes: list[str]

    caution: ClassVar[str] = (
        "This is evidence, not proof: an honest client with unusual or mislabelled data can stand out, "
        "and a careful attacker may not."
    )

    def as_json(self) -> dict[str, Any]:
        """Return what `fedwitness trace --json` prints."""
        return asdict(self)

    @property
    def noun(self) -> str:
        return "group" if self.groups else "client"

    @property
    def accused_clients(self) -> list[str]:
        """The accused or, under secure aggregation, the members of the accused groups."""
        return [client for node in self.accused for client in self.groups.get(node, [node])]

    @property
    def node_rows(self) -> list[NodeRow]:
        """The accused, and then the others, each from the largest contribution down."""
        shares, accused = _shares(self.contributions), set(self.accused)
        rows = (
            NodeRow(node, value, shares[node], self.scores[node], len(self.by_round[node]), node in accused)
            for node, value in self.contributions.items()
        )
        return sorted(rows, key=lambda row: (not row.is_accused, -row.contribution))

    @property
    def round_rows(self) -> list[RoundRow]:
        shares = _shares(self.rounds)
        return [
            RoundRow(number, value, shares[number], math.fsum(self.by_round[n].get(number, 0.0) for n in self.accused))
            for number, value in self.rounds.items()
        ]

    @property
    def verdict(self) -> str:
        if self.accused:
            return f"Accused: {first_few(self.accused, 20)}"
        return "Nobody is accused"

    @property
    def reason(self) -> str:
        """Why those are accused, or why nobody is."""
        if not self.accused:
            if all(score is None for score in self.scores.values()):
                return f"The {self.noun}s could not be scored, so this clears none of them."
            return f"No {self.noun} stands out from the others, so this may be an ordinary mistake."
        share = sum(row.share for row in self.node_rows if row.is_accused)
        start = "It stands" if len(self.accused) == 1 else "They stand"
        members = f" Secure aggregation hides which members are to blame: {first_few(self.accused_clients, 20)}."
        return f"{start} out, and gave {share:.0%} of the push towards the mistake.{members * bool(self.groups)}"

    @property
    def mistakes_in_words(self) -> str:
        kinds = [f"{m.predicted} instead of {m.label}" + f" ({m.count} times)" * (m.count > 1) for m in self.mistakes]
        count = "the input" if self.inputs == 1 else f"{len(self.wrong_rows)} of the {self.inputs} inputs"
        answers = ", ".join(kinds[:3]) + ", among other mistakes" * (len(kinds) > 3)
        return f"The model of round {len(self.rounds)} gets {count} wrong. It answers {answers}."

    @property
    def accounted_in_words(self) -> str:
        first, last, total = self.margins[0], self.margins[-1], math.fsum(self.contributions.values())
        moved = f"Training moved the margin from {first:.2f} to {last:.2f}."
        if self.accounted is None:
            return moved
        return f"{moved} The contributions add up to {total:+.2f}, which accounts for {self.accounted:.0%} of that."

    def _repr_html_(self) -> str:
        """Show the verdict, and the largest contributions of clients and rounds, in a notebook."""
        nodes = [
            (row.node, row.contribution, f"{row.share:.0%}", row.score, "accused" * row.is_accused)
            for row in self.node_rows[: max(_MOST_NOTEBOOK_ROWS, len(self.accused))]
        ]
        rounds = [
            (r.round, r.contribution, f"{r.share:.0%}", r.by_accused) for r in self.largest_rounds(_MOST_NOTEBOOK_ROWS)
        ]
        sentences = self.mistakes_in_words, self.reason, self.accounted_in_words, *self.notes, self.caution
        tables = (
            html_table((self.noun, "contribution", "share", "score", ""), nodes, _cut(nodes, self.contributions)),
            html_table(("round", "contribution", "share", "by the accused"), rounds, _cut(rounds, self.rounds)),
        )
        words = f"<p><strong>{escape(self.verdict)}.</strong> {escape(' '.join(sentences))}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{words}{"".join(tables)}</div>'

    def largest_rounds(self, most: int) -> list[RoundRow]:
        """Return the rounds with the largest contributions, in their own order."""
        return sorted(sorted(self.round_rows, key=lambda row: -row.contribution)[:most])


def _shares(contributions: Mapping[Key, float]) -> dict[Key, float]:
    """Return each one's part of all contributions above 0. Parts of the net change could have any size and sign."""
    push = math.fsum(value for value in contributions.values() if value > 0)
    return {key: value / push if value > 0 else 0.0 for key, value in contributions.items()}


def _cut(rows: list[Any], whole: Mapping[Any, float]) -> str:
    return f"The largest {len(rows)} of {len(whole)}" * (len(rows) < len(whole))
