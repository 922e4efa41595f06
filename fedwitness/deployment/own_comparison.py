"""Shows a silo how the final model compares with one that it trains alone. Nothing of this leaves the silo."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.data.notes import counted
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.training_alone import Comparison, compare, train_alone
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.weights import UnusableModel, Weights

from ..experiment.learner import Learner
from ..runs.folder import write_json
from ..runs.results import format_number
from .config import NodeConfig

FORMAT = 1

_FETCH_SECONDS = 10.0
_VERDICTS = {
    "better": "The global model is better here, by more than chance explains ({margin}).",
    "worse": "The global model is worse here, by more than chance explains ({margin}).",
    "within-chance": "That shows neither to be better: on these rows, chance alone can give a difference of {margin}.",
    "unknown": "These rows are too few, or too much alike, to show which is better.",
}

Log = Callable[[str], None]


def comparison_file(config: NodeConfig) -> Path:
    """Return where a silo keeps its comparison. Silos on one host may share a folder."""
    return config.home.path / f"{config.name}.comparison.json"


def prepare_comparison(
    client: Client, learner: Learner, final: records.GlobalModel, file: Path, log: Log, unseen: Samples | None = None
) -> Callable[[], None]:
    """Read what the comparison needs while the server is still there. Returns the job, which needs no other role."""
    if not len(held_out := client.trainer.load_data()[1] if unseen is None else unseen):
        return partial(log, "it holds out no rows, so it cannot compare the global model with training alone")
    rounds, first = _rounds_behind(client, final)
    try:
        start = _first_model(client, first) if first else learner.first_model(client.view.task.model)
    except UnusableModel as error:
        return partial(log, f"it cannot compare with training alone, without the model that the task began on: {error}")
    return _Job(client, final, rounds, start, held_out, file, log).run


def _rounds_behind(
    client: Client, final: records.GlobalModel
) -> tuple[list[Hyperparameters], records.GlobalModel | None]:
    """Return the settings of each round that went into the final model, and the first record if it has `start_from`."""
    view, gateway, until = client.view, client.node.gateway, final.round_id
    rounds: list[Hyperparameters] = []
    while True:
        opened = [view.global_record(gateway, round_id) for round_id in range(1, until)]
        rounds[:0] = [Hyperparameters.read(record.hyperparameters) for record in opened]
        if not (parent := view.task.parent):
            return rounds, view.global_record(gateway, 1) if view.task.start_from else None
        try:
            view, until = TaskView(gateway, parent.task_id, view.task.public_key), parent.round_id
        except Refusal:  # It joined later, and may not read that task.
            return rounds[:1] * (parent.round_id - 1) + rounds, None


def _first_model(client: Client, first: records.GlobalModel) -> Weights:
    node, file = client.node, records.FileRef(sha256=first.sha256, size=first.size)
    if not node.store.path(file.sha256).exists():
        if first.size > client.view.task.max_model_size:
            raise UnusableModel("wrong-shape", f"it has {first.size} bytes")
        deadline, keep = time.monotonic() + _FETCH_SECONDS, partial(node.store.receive, file, first.node_id)
        node.fetch(client.view, first, file, keep, lambda: time.monotonic() < deadline)
    return node.store.load(file.sha256, first.node_id, client.view.task.model.tensors)


@dataclass(frozen=True)
class _Job:
    client: Client
    final: records.GlobalModel
    rounds: list[Hyperparameters]
    start: Weights
    held_out: Samples
    file: Path
    log: Log

    def run(self) -> None:
        trainer, task, final = self.client.trainer, self.client.view.task, self.final
        samples, held_out = trainer.load_data()[0], self.held_out
        budget = f"its {counted(len(samples), 'training row')} for {counted(len(self.rounds), 'round')}"
        self.log(f"to compare, it trains the same model alone, on {budget}. To skip this, set compare_alone: false")
        try:
            alone = train_alone(trainer.engine, self.start, samples, self.rounds, trainer.seed, trainer.node_id)
            global_model = self.client.node.store.load(final.sha256, final.node_id, task.model.tensors)
            found = compare(trainer.engine, global_model, alone, held_out, task.metric)
        except (UnfitModel, UnusableModel) as error:
            self.log(f"warning: it could not compare the global model with training alone: {error}")
            return
        higher_is_better = found.metric == task.metric and task.higher_is_better
        verdict = _verdict(found, higher_is_better)
        about: dict[str, Any] = {"format": FORMAT, "silo": trainer.node_id, "task_id": task.task_id}
        about |= {"final_model": final.sha256, "rounds": len(self.rounds), "training_rows": len(samples)}
        about |= {"held_out_rows": len(held_out), "higher_is_better": higher_is_better}
        write_json(self.file, about | vars(found) | {"verdict": verdict})
        ours, own = (figures.get(found.metric) for figures in (found.global_model, found.alone))
        instead = "" if found.metric == task.metric else f"which give no {task.metric}, the "
        self.log(
            f"on its {counted(len(held_out), 'held-out row')}, {instead}{found.metric} is {_in_words(ours)} "
            f"for the global model and {_in_words(own)} for the one that it trained alone. "
            f"{_VERDICTS[verdict].format(margin=f'±{format_number(found.margin)}')} All figures are in {self.file}."
        )


def _verdict(found: Comparison, higher_is_better: bool) -> str:
    if found.difference is None or not found.margin:
        return "unknown"
    if abs(found.difference) <= found.margin:
        return "within-chance"
    return "better" if (found.difference > 0) == higher_is_better else "worse"


def _in_words(figure: float | None) -> str:
    return "undefined" if figure is None else format_number(figure)
