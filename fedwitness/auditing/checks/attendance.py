"""Suspects clients that go missing more often than chance explains."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round

from ..attempts import left_early
from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, answer_of, closing_of, location_of

Key = TypeVar("Key")

# The largest share of failed transfers that can pass for random loss.
LIGHT_LOSS = 0.1
# The chance that any client of a run stands out by luck.
LEVEL = 0.01
# Losses at fewer clients, or in fewer rounds, cannot be told from a short attack.
_SPREAD = 3
_SHUFFLES = 999
_LOSSES = ("fetch-timeout", "unreachable")
_ABOUT_ONE_LOSS = ("transfer-failed", "download-failed", "link-failed")


@dataclass
class _Rates(Generic[Key]):
    """Counts tries and misses, by client or by round."""

    tries: Counter[Key] = field(default_factory=Counter)
    misses: Counter[Key] = field(default_factory=Counter)

    def count(self, key: Key, is_miss: bool) -> None:
        self.tries[key] += 1
        if is_miss:
            self.misses[key] += 1

    def standing_out(self) -> dict[Key, str]:
        """Return those that miss significantly more often than the rest, each with its statistic in words."""
        found, tries, misses = {}, self.tries.total(), self.misses.total()
        for key, own in self.misses.items():
            other_misses, other_tries = misses - own, tries - self.tries[key]
            rate = min(LIGHT_LOSS, (other_misses + 1) / (other_tries + 1))
            if (chance := binomial_tail(own, self.tries[key], rate)) * len(self.tries) <= LEVEL:
                found[key] = (
                    f"{own} of {self.tries[key]} times, against {other_misses} of {other_tries} for the others. "
                    f"At a rate of {rate:.2g}, that has a chance of {chance:.1g}"
                )
        return found


class AttendanceCheck(Check):
    """Tests each client's absences and failed transfers against the others' rates, and explains random loss."""

    codes = ("often-absent", "often-unreachable", "absent", "background-loss")
    covers = (records.Decline,)

    def __init__(self) -> None:
        self._absences, self._losses, self._losses_by_round = _Rates[str](), _Rates[str](), _Rates[int]()
        self._first_absence: dict[str, Location] = {}
        self._lost: dict[tuple[str, int], Location] = {}

    def on_round(self, round: Round, context: AuditContext) -> Iterable[Finding]:
        if context.is_inherited(round):
            return ()
        (closing, at), gone = closing_of(round), left_early(round)
        for client in round.global_record.record.cohort:
            if context.report.holders.has_no_key(context.task.task_id, client):
                continue  # The owner has kept it away.
            is_silent, decline = client in gone or not answer_of(round, client), round.declines.get(client)
            self._absences.count(client, is_silent)
            if is_silent:
                self._first_absence.setdefault(client, at)
            # An unavailable client attempts no transfer, so its round says nothing about the network.
            elif (reason := decline.record.reason if decline else closing.excluded.get(client)) != "unavailable":
                self._losses.count(client, reason in _LOSSES)
                self._losses_by_round.count(round.number, reason in _LOSSES)
                if reason in _LOSSES:
                    self._lost[client, round.number] = location_of(decline) if decline else at
        return ()

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        absent, unreachable = self._absences.standing_out(), self._losses.standing_out()
        for client, at in self._first_absence.items():
            missed = f"{client} gave no answer{', or left before the round was over,' if context.task.secure else ''}"
            if client in absent:
                why = "It was down, or was cut off from the ledger."
                yield at.suspicion("often-absent", client, f"{missed} {absent[client]}. {why}")
            else:
                times = f"{self._absences.misses[client]} of {self._absences.tries[client]} times"
                yield at.note("absent", client, f"{missed} {times}, which chance can explain.")
        first = {client: at for (client, _), at in reversed(self._lost.items())}
        for client in records.in_node_order(unreachable):
            message = f"A transfer of {client} failed {unreachable[client]}."
            yield first[client].suspicion("often-unreachable", client, message)
        yield from self._explain_random_loss(set(unreachable), context)

    def _explain_random_loss(self, singled_out: set[str], context: AuditContext) -> Iterator[Finding]:
        """Replace the suspicions of single transfers by one note, if they are few and evenly spread."""
        bad_rounds = self._losses_by_round.standing_out()
        even = {
            (client, round_id)
            for client, round_id in self._lost
            if client not in singled_out and round_id not in bad_rounds
        }
        tries = [count for client, count in self._losses.tries.items() if client not in singled_out]
        clients, rounds = Counter(client for client, _ in even), {round_id for _, round_id in even}
        if min(len(clients), len(rounds)) < _SPREAD or len(even) > LIGHT_LOSS * sum(tries):
            return
        span = (max(rounds) - min(rounds) + 1) / len(self._losses_by_round.tries)
        chance_of_so_short = min(1.0, len(even) * min(span, 1.0) ** (len(even) - 1))
        both = chance_of_so_short * _chance_of_bunching(list(clients.values()), tries)
        if not both or both * (1 - math.log(both)) <= LEVEL:  # Fisher's method of combining two p-values.
            return
        excused = {(client, self._lost[client, round_id].block) for client, round_id in even}
        context.withdraw(lambda f: f.code in _ABOUT_ONE_LOSS and (f.node_id, f.block) in excused)
        yield Location().note(
            "background-loss",
            None,
            f"{len(even)} of {sum(tries)} exchanges failed, at {len(clients)} clients in {len(rounds)} rounds. "
            "They do not bunch at any clients or rounds, so this looks like random loss.",
        )


def _chance_of_bunching(losses: list[int], tries: list[int]) -> float:
    """Return the chance that random losses bunch at clients as much as these do, by a permutation test."""
    rng, ends, bunching = np.random.default_rng(0), np.cumsum(tries), sum(count**2 for count in losses)

    def shuffled() -> int:
        owners = np.searchsorted(ends, rng.choice(ends[-1], sum(losses), replace=False), "right")
        return int(np.square(np.unique(owners, return_counts=True)[1]).sum())

    return (1 + sum(shuffled() >= bunching for _ in range(_SHUFFLES))) / (1 + _SHUFFLES)


def binomial_tail(least: int, tries: int, rate: float) -> float:
    """Return the chance of at least `least` hits in `tries`."""

    def chance(count: int) -> float:
        ways = math.lgamma(tries + 1) - math.lgamma(count + 1) - math.lgamma(tries - count + 1)
        return math.exp(ways + count * math.log(rate) + (tries - count) * math.log1p(-rate))

    return min(1.0, math.fsum(map(chance, range(least, tries + 1))))
