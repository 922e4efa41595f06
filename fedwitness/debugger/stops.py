"""The debugger's position in a run, and its breakpoints."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..auditing.findings import Finding
from ..errors import InputError, suggestion
from ..runs.secure_rounds import GroupRound

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_CONDITION = re.compile(r"(?P<name>.+?)\s*(?P<test><=|>=|==|<|>|\sfalls(?: by)?|\srises(?: by)?)\s*(?P<number>\S*)")


@dataclass(frozen=True)
class Stop:
    """A closed round or, with `client`, one member of its cohort.

    `metrics` is its row of metrics.csv, with the ledger's own figures. `before` has the last earlier value of each.
    `reasons` is `excluded` with what the clients' own records add. Only a secure round has `groups`.
    `witnesses` has, for each client whose file was lost, what each witness that was called found.
    """

    round_id: int
    client: str | None
    opening: dict[str, Any] = field(repr=False)
    closing: dict[str, Any] = field(repr=False)
    records: dict[str, dict[str, Any]] = field(repr=False)
    metrics: dict[str, float | None] = field(repr=False)
    before: dict[str, float] = field(repr=False)
    reasons: dict[str, str] = field(repr=False)
    groups: list[GroupRound] = field(repr=False)
    witnesses: dict[str, dict[str, str]] = field(repr=False)
    _findings: Callable[[], list[Finding]] = field(repr=False)
    _accused: Callable[[], list[str]] = field(repr=False)
    breakpoint: "Breakpoint | None" = None

    @property
    def cohort(self) -> list[str]:
        return list(self.opening["cohort"])

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return dict(self.opening["hyperparameters"])

    @property
    def included(self) -> list[str]:
        return list(self.closing["included"])

    @property
    def excluded(self) -> dict[str, str]:
        return {client: why for client in self.cohort if (why := self.closing["excluded"].get(client))}

    @cached_property
    def findings(self) -> list[Finding]:
        return [finding for finding in self._findings() if self.client in (None, finding.node_id)]

    @cached_property
    def accused(self) -> list[str]:
        return self._accused()


@dataclass(frozen=True)
class Condition:
    """A breakpoint's condition, such as `accuracy < 0.8` or `rmse rises 2`. It is parsed, and never run as code."""

    name: str
    test: str
    number: float

    @classmethod
    def parse(cls, text: str) -> "Condition":
        try:
            parts = _CONDITION.fullmatch(" ".join(text[:300].split()))
            test = parts["test"].split()[0] if parts else ""
            if parts and math.isfinite(number := float(parts["number"] or ("" if test in _COMPARISONS else 0))):
                return cls(parts["name"], test, number)
        except ValueError:
            pass
        raise InputError(
            f"cannot read the condition {text!r:.80}. Write one such as `accuracy falls 0.02` or `loss > 2`."
        )

    def require_known(self, metrics: Mapping[str, Any]) -> None:
        if self.name != "accused" and self.name not in metrics:
            raise InputError(f"a round has no figure {self.name!r:.80}. {suggestion(self.name, [*metrics, 'accused'])}")
        if self.name == "accused" and self.test not in _COMPARISONS:
            raise InputError("compare `accused` with a number, as in `accused > 0`")

    def __call__(self, stop: Stop) -> bool:
        self.require_known(stop.metrics)
        if (value := len(stop.accused) if self.name == "accused" else stop.metrics[self.name]) is None:
            return False
        value = math.inf if math.isnan(value) else value  # A loss that diverged has risen.
        if self.test in _COMPARISONS:
            return bool(_COMPARISONS[self.test](value, self.number))
        change = value - stop.before.get(self.name, value)
        return (change if self.test == "rises" else -change) > self.number

    def __str__(self) -> str:
        return f"{self.name} {self.test} {self.number:g}"


@dataclass(frozen=True)
class Breakpoint:
    """A round, a client and a condition, each optional. It fires where all that it has are met."""

    number: int
    round_id: int | None
    client: str | None
    condition: Callable[[Stop], bool] | None

    def fires_at(self, stop: Stop) -> bool:
        is_there = self.round_id in (None, stop.round_id) and self.client in (None, *stop.cohort)
        return is_there and (self.condition is None or bool(self.condition(stop)))

    def __str__(self) -> str:
        parts = self.round_id and f"round {self.round_id}", self.client, self.condition and f"if {self.condition}"
        return f"breakpoint {self.number}: {' '.join(map(str, filter(None, parts)))}"
