"""Who goes missing more often than chance explains."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from fedwitness.chaincode import records

from ..findings import AuditReport, Place
from ..rounds import Round

Key = TypeVar("Key")

# A network that loses more than this is not lightly lossy, whoever it hits.
LIGHT_LOSS = 0.1
# The chance that any client of a run stands out by luck.
LEVEL = 0.01
# Losses at fewer clients, or in fewer rounds, cannot be told from a short attack.
_SPREAD = 3
_SHUFFLES = 999
_LOSSES = ("fetch-timeout", "unreachable")


@dataclass
class _Rates(Generic[Key]):
    tries: Counter[Key] = field(default_factory=Counter)
    misses: Counter[Key] = field(default_factory=Counter)

    def count(self, key: Key, is_miss: bool) -> None:
        self.tries[key] += 1
        if is_miss:
            self.misses[key] += 1

    def standing_out(self) -> dict[Key, str]:
        """Each with its statistic, in words."""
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


class Attendance:
    def __init__(self) -> None:
        self._absences, self._losses, self._losses_by_round = _Rates[str](), _Rates[str](), _Rates[int | None]()
        self._first_absence: dict[str, Place] = {}
        self._lost: dict[tuple[str, int | None], Place] = {}

    def see(self, closed: Round, closing: records.GlobalModel, place: Place) -> None:
        for client in closed.opening.record.cohort:
            is_silent = client not in closed.answered_in
            self._absences.count(client, is_silent)
            if is_silent:
                self._first_absence.setdefault(client, place)
                continue
            is_lost = closed.declines.get(client, closing.excluded.get(client)) in _LOSSES
            self._losses.count(client, is_lost)
            self._losses_by_round.count(place.round_id, is_lost)
            if is_lost:
                self._lost[client, place.round_id] = (
                    place.at(closed.answered_in[client]) if client in closed.declines else place
                )

    def conclude(self, report: AuditReport) -> None:
        absent, unreachable = self._absences.standing_out(), self._losses.standing_out()
        for client, place in self._first_absence.items():
            if client in absent:
                why = "It was down, or was cut off from the ledger."
                place.suspect("often-absent", client, f"{client} gave no answer {absent[client]}. {why}")
            else:
                times = f"{self._absences.misses[client]} of {self._absences.tries[client]} times"
                place.note("absent", client, f"{client} gave no answer {times}, which chance can explain.")
        first = {client: place for (client, _), place in reversed(self._lost.items())}
        for client in records.in_node_order(unreachable):
            first[client].suspect("often-unreachable", client, f"A transfer of {client} failed {unreachable[client]}.")
        self._excuse_background(report, set(unreachable))

    def _excuse_background(self, report: AuditReport, singled_out: set[str]) -> None:
        """Losses that are light, and even over clients and rounds, say nothing about any one client."""
        bad_rounds = self._losses_by_round.standing_out()
        even = {
            (client, round_id)
            for client, round_id in self._lost
            if client not in singled_out and round_id not in bad_rounds
        }
        tries = [count for client, count in self._losses.tries.items() if client not in singled_out]
        clients, rounds = Counter(client for client, _ in even), {round_id or 0 for _, round_id in even}
        if min(len(clients), len(rounds)) < _SPREAD or len(even) > LIGHT_LOSS * sum(tries):
            return
        span = (max(rounds) - min(rounds) + 1) / len(self._losses_by_round.tries)
        chance_of_so_short = min(1.0, len(even) * min(span, 1.0) ** (len(even) - 1))
        both = chance_of_so_short * _chance_of_so_few(list(clients.values()), tries)
        if not both or both * (1 - math.log(both)) <= LEVEL:  # Fisher's way to join two chances.
            return
        excused = {(client, self._lost[client, round_id].block) for client, round_id in even}
        report.findings[:] = [
            finding
            for finding in report.findings
            if finding.code not in ("transfer-failed", "download-failed")
            or (finding.node_id, finding.block) not in excused
        ]
        Place(report).note(
            "background-loss",
            None,
            f"{len(even)} of {sum(tries)} exchanges failed, at {len(clients)} clients in {len(rounds)} rounds. "
            "They do not bunch at any clients or rounds, so this looks like random loss.",
        )


def _chance_of_so_few(losses: list[int], tries: list[int]) -> float:
    """That losses which fall on any of the clients' tries alike bunch at clients as much as these. By shuffling."""
    rng, ends, bunching = np.random.default_rng(0), np.cumsum(tries), sum(count**2 for count in losses)

    def shuffled() -> int:
        owners = np.searchsorted(ends, rng.choice(ends[-1], sum(losses), replace=False), "right")
        return int(np.square(np.unique(owners, return_counts=True)[1]).sum())

    return (1 + sum(shuffled() >= bunching for _ in range(_SHUFFLES))) / (1 + _SHUFFLES)


def binomial_tail(least: int, tries: int, rate: float) -> float:
    """The chance of `least` or more."""

    def chance(count: int) -> float:
        ways = math.lgamma(tries + 1) - math.lgamma(count + 1) - math.lgamma(tries - count + 1)
        return math.exp(ways + count * math.log(rate) + (tries - count) * math.log1p(-rate))

    return min(1.0, math.fsum(map(chance, range(least, tries + 1))))
