"""Scores each global model on a thread of its own, beside the clients' training, and emits the round's result."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from fedwitness.chaincode import records

from ..events import RoundScored
from ..weights import Weights
from .evaluation import Measurement, ServerEvaluator
from .node import Node
from .runtime import ServerRuntime
from .steps import Step


class RoundReporter:
    """Scores and reports the rounds, one after another."""

    def __init__(self, node: Node[ServerRuntime], task: records.Task, evaluator: ServerEvaluator) -> None:
        self._node = node
        self._task = task
        self._evaluator = evaluator
        self._thread = ThreadPoolExecutor(1)
        self._reported: Future[None] | None = None

    def measure(
        self, weights: Weights, round_id: int, silo_score: records.SiloScore | None = None, seconds: float = 0
    ) -> Future[Measurement]:
        """Start to score the model that a round gave. A server with no data has only what the silos gave."""
        if self._task.score_every:
            return self._thread.submit(Measurement.at_silos, silo_score, seconds)
        handed_over = [weights]  # So that the evaluator can free them.

        def job() -> Measurement:
            with self._node.runtime.watch(Step("scoring the model", round_id, self._node.node_id)):
                return self._evaluator.measure(handed_over.pop(), round_id, round_id == self._task.rounds)

        return self._thread.submit(job)

    def report(self, record: records.GlobalModel, measured: Callable[[], Measurement], seconds: float | None) -> None:
        """Emit the round that `record` closes, once its model is scored."""
        self._reported = self._thread.submit(lambda: self._node.emit(_scored(record, measured(), seconds)))

    def wait(self) -> None:
        """Wait for the last report. Call it before any plug-in, since scoring borrows the engine and the generators."""
        if self._reported:
            self._reported.result()

    def close(self) -> None:
        self._thread.shutdown()


def _scored(record: records.GlobalModel, measured: Measurement, seconds: float | None) -> RoundScored:
    at_silos = record.silo_score if record.silo_score and record.silo_score.figures else None
    return RoundScored(
        round=record.round_id - 1,
        sha256=record.sha256,
        accuracy=measured.score.accuracy,
        loss=measured.score.loss,
        scores=measured.score.metrics,
        metrics=measured.columns,
        reported_training_accuracy=record.training_accuracy,
        reported_test_accuracy=record.test_accuracy,
        included=record.included,
        excluded=record.excluded,
        skipped=record.skipped,
        is_final=not record.cohort,
        seconds=seconds,
        seconds_evaluation=measured.seconds,
        silos=at_silos.silos if at_silos else None,
        rows=at_silos.rows if at_silos else None,
    )
