"""Keeps the files of a role's current task at the top of its folder, and those of earlier tasks in `tasks/N`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from fedwitness.fl_nodes.exchange.retention import MARKS
from fedwitness.fl_nodes.randomness import derive
from fedwitness.network.consortium import SERVER

from ..runs.folder import write_json
from ..runs.results import read_summary
from ..scenarios.schema import Scenario
from .config import NodeConfig
from .own_comparison import comparison_file
from .own_data import READING, SETTINGS
from .private_files import reading

FINAL_MODEL = "final.safetensors"
#: In a server's own folder once it has written its current task's summary.
FINISHED = "finished"
MAX_TASKS = 999_999

_NUMBER: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=MAX_TASKS)])


class TaskFolder:
    """A server's or client's folder. Creating one completes a move that a crash cut short.

    Keys, the ledger, model files, what opens commitments and the privacy budget belong to no one task, and stay.
    """

    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        self._file, self._moving = config.own_state / "task-number", config.own_state / "task-number.next"
        self.finished = config.own_state / FINISHED
        #: Holds the server's marks of the clients that have fetched the final model.
        self.served = config.own_state / "served"
        self.number = read_task_number(config)
        if self._moving.exists():
            self.advance(_read(self._moving))

    def advance(self, number: int) -> None:
        """Put the current task's files away, unless `number` is that task's."""
        if number == self.number:
            return
        write_json(self._moving, number, durable=True)
        for path in filter(Path.exists, self._files()):
            # Clients that share a folder share their final model, which another may have moved and made anew.
            if not (kept := self.archived(path, self.number)).exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                path.rename(kept)
        self._moving.replace(self._file)
        self.number = number

    def archived(self, path: Path, number: int) -> Path:
        """Return where a file of an earlier task is. What was private stays so."""
        home = self._config.home
        top = home.private if path.is_relative_to(home.private) else home.path
        return top / "tasks" / str(number) / path.relative_to(top)

    def _files(self) -> Iterator[Path]:
        home, name, own = self._config.home, self._config.name, self._config.own_state
        yield home.nodes / name / MARKS
        for owner in (name, "metrics") if name == SERVER else (name,):
            yield from (home.memory / owner, home.memory.with_name("memory-index") / owner)
        if name == SERVER:
            yield from (home.metrics, home.summary, home.journal, home.deployed_task, home.secret)
            yield from (home.tensorboard, home.tracking_state, self.finished, self.served)
        else:
            yield from (home.path / FINAL_MODEL, own / SETTINGS, own / READING, comparison_file(self._config))


def read_task_number(config: NodeConfig) -> int:
    """Return the number of the role's current task. This is safe while the role runs."""
    return _read(file) if (file := config.own_state / "task-number").exists() else 1


def has_finished(config: NodeConfig) -> bool:
    """Return whether a server has finished its current task. Release 0.4.0 left only the summary as a sign of that."""
    if (config.own_state / FINISHED).exists():
        return True
    summary = read_summary(config.home) if read_task_number(config) == 1 else None
    return summary is not None and summary.status == "completed"


def reseeded(scenario: Scenario, number: int) -> Scenario:
    """Return the scenario with the seed of that task.

    With the first task's seed, the silos would repeat their updates, and two sums would give away one that has left.
    """
    seed = int.from_bytes(derive(scenario.seed, number, SERVER, "task")[:8])
    return scenario if number == 1 else scenario.model_copy(update={"seed": seed})


def _read(file: Path) -> int:
    with reading(file):
        return _NUMBER.validate_json(file.read_bytes())
