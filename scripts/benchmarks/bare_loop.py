"""A plan's arithmetic and nothing else, in shared memory with a process for each core: bare_loop.py PLAN RESULTS"""

import gc
import mmap
import multiprocessing
import os
import sys
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path

import torch
from peer_training import Learner
from plan import Plan, Results, Turn

FORK = multiprocessing.get_context("fork")
# Of the server's test set: enough for the workers to end together.
_PIECES = 32


class Loop:
    """The workers take jobs from one queue: a round's clients, and then pieces of the score of its global model."""

    def __init__(self, plan: Plan, results: Results, workers: int) -> None:
        self._plan, self._results, self._workers, self._learner = plan, results, workers, Learner(plan)
        size, self._is_median = sum(values.numel() for values in self._learner.weights), plan.aggregator == "median"
        # A row is one client's model under the median, and else the weighted sum of one worker's models.
        self._rows = _shared(len(plan.rounds[0]) if self._is_median else workers, size)
        self._model, self._scores = _shared(1, size)[0], _shared(workers, 2)
        self._global, self._row_tensors = self._tensors(self._model), list(map(self._tensors, self._rows))
        torch._foreach_copy_(self._global, self._learner.weights)
        self._next_job, self._barrier = FORK.Value("i", 0), FORK.Barrier(workers)

    def work(self, worker: int) -> None:
        # One more pass scores the last model.
        for round_id, turns in enumerate([*self._plan.rounds, []], 1):
            self._do_jobs(worker, round_id, turns)
            self._barrier.wait()
            if worker == 0:
                self._next_job.value = 0
                if round_id > 1:
                    self._results.add_score(*self._scores.sum(0).tolist())
            if not turns:
                return
            self._aggregate(worker)
            self._barrier.wait()
            if worker == 0:
                self._results.end_round(round_id, self._global)
            if round_id in self._results.kept_rounds:  # No worker starts the next round while the model is stored.
                self._barrier.wait()

    def _do_jobs(self, worker: int, round_id: int, turns: list[Turn]) -> None:
        learner, total, scores = self._learner, sum(turn.samples for turn in turns), []
        step, is_loaded = learner.scoring_batch * max(1, learner.test_size // learner.scoring_batch // _PIECES), False
        pieces = [slice(start, start + step) for start in range(0, learner.test_size, step)] if round_id > 1 else []
        self._scores[worker] = 0
        if not self._is_median:
            self._rows[worker] = 0
        for job in self._jobs(len(turns) + len(pieces)):
            if not is_loaded:
                learner.load(self._global)
            if is_loaded := job >= len(turns):
                self._scores[worker] += learner.score(pieces[job - len(turns)])
                continue
            scores.append(learner.take_turn(round_id, turn := turns[job]))
            if self._is_median:
                torch._foreach_copy_(self._row_tensors[job], learner.weights)
            else:
                torch._foreach_add_(self._row_tensors[worker], learner.weights, alpha=turn.samples / total)
        self._results.add_clients(scores)

    def _jobs(self, count: int) -> Iterator[int]:
        while True:
            with self._next_job.get_lock():
                job = self._next_job.value
                self._next_job.value = job + 1
            if job >= count:
                return
            yield job

    def _aggregate(self, worker: int) -> None:
        rows, model = self._rows.tensor_split(self._workers, 1)[worker], self._model.tensor_split(self._workers)[worker]
        if self._is_median:
            torch.quantile(rows, 0.5, 0, out=model)
        else:
            torch.sum(rows, 0, out=model)

    def _tensors(self, vector: torch.Tensor) -> list[torch.Tensor]:
        """View a vector as the model's tensors, each in the memory layout of the module's own."""
        own = self._learner.weights
        parts = vector.split([values.numel() for values in own])
        return [part.as_strided(values.shape, values.stride()) for part, values in zip(parts, own, strict=True)]


def _shared(rows: int, columns: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(-1, 4 * rows * columns), dtype=torch.float32).view(rows, columns)


def main(plan_folder: str, results_folder: str) -> None:
    plan, workers = Plan.read(plan_folder), len(os.sched_getaffinity(0))
    loop = Loop(plan, Results(Path(results_folder), len(plan.rounds)), workers)
    gc.freeze()
    running = [FORK.Process(target=loop.work, args=(worker,), daemon=True) for worker in range(workers)]
    for process in running:
        process.start()
    while running:
        ended = wait([process.sentinel for process in running])
        for process in [process for process in running if process.sentinel in ended]:
            process.join()
            running.remove(process)
            if process.exitcode:  # The others would wait for it for ever.
                raise SystemExit(f"a worker failed with {process.exitcode}")


if __name__ == "__main__":
    main(*sys.argv[1:])
