"""Keeps a silo within the target ε of its own config, whatever its server asks for."""

import itertools
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedwitness.chaincode.records import GlobalModel

from ..learning.engine import Hyperparameters
from .base import Defense, RuleFailed
from .privacy import GaussianMechanism

FORMAT = 1


class PrivacyBudget:
    """Counts a silo's trainings in `file`, which outlasts restarts. Without a target ε, it allows everything.

    The first training fixes the plan that the noise is calibrated for: the rounds, the steps in each, and the sample
    rate. The silo then trains only by that plan, and at most `rounds` times. Adding up the cost of steps that a server
    chooses as it goes would need a looser accountant.
    """

    def __init__(
        self, file: Path, defenses: Sequence[Defense], rounds: int, num_samples: int, log: Callable[[str], None]
    ) -> None:
        self._file = file
        self._mechanism = next((d for d in defenses if isinstance(d, GaussianMechanism) and d.epsilon), None)
        self._rounds = rounds
        self._num_samples = num_samples
        self._log = log

    def allows(self, record: GlobalModel) -> bool:
        """Whether the silo may train in this round. If not, it logs why."""
        with suppress(TypeError, ValueError):  # The trainer reports settings that it cannot read.
            if problem := self._problem(self._plan(record)):
                self._log(f"it declines round {record.round_id}: {problem}")
                return False
        return True

    def spend(self, record: GlobalModel) -> None:
        """Count a training, before its result is stored or sent. Raises `RuleFailed` if the budget does not hold it."""
        if (plan := self._plan(record)) is None:
            return
        if problem := self._problem(plan):
            raise RuleFailed(f"its update of round {record.round_id} is not sent: {problem}")
        with (draft := self._file.with_suffix(".part")).open("w", encoding="ascii") as file:
            json.dump({"format": FORMAT, "plan": plan, "trainings": self._read(plan)[1] + 1}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file)

    def count_repeats(self, global_tx_id: str) -> int:
        """Note that a training on this global record begins. Returns how many began before, across restarts."""
        (folder := self._file.with_name("trainings")).mkdir(exist_ok=True)
        repeats = next(n for n in itertools.count() if not (folder / f"{global_tx_id}.{n}").exists())
        (folder / f"{global_tx_id}.{repeats}").touch(exist_ok=False)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        return repeats

    def _plan(self, record: GlobalModel) -> dict[str, Any] | None:
        if (mechanism := self._mechanism) is None:
            return None
        steps, sample_rate = mechanism.exposure(Hyperparameters.read(record.hyperparameters), self._num_samples)
        target = {"defense": type(mechanism).__name__, "epsilon": mechanism.epsilon, "delta": mechanism.delta}
        return target | {"rounds": self._rounds, "steps": steps, "sample_rate": sample_rate}

    def _problem(self, plan: dict[str, Any] | None) -> str | None:
        if plan is None:
            return None
        fixed, trainings = self._read(plan)
        for key in (key for key in plan if plan[key] != fixed.get(key)):
            return f"its privacy budget is planned for {key} = {fixed.get(key)}, not {plan[key]}. See {self._file}"
        if trainings >= self._rounds:
            return f"its {trainings} trainings have spent its privacy budget of ε = {plan['epsilon']:g}"
        return None

    def _read(self, plan: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """Return the stored plan and the number of trainings so far. Before the first, that is `plan` and 0."""
        try:
            stored = json.loads(self._file.read_text("ascii"))
            if stored["format"] != FORMAT:
                raise ValueError(f"it has format {stored['format']}, from a later release")
            return dict(stored["plan"]), int(stored["trainings"])
        except FileNotFoundError:
            return plan, 0
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RuleFailed(f"cannot read the privacy budget in {self._file}: {error}. Restore it") from None
