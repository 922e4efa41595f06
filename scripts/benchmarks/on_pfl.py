"""Follows a plan in pfl-research, with a process for each core: torchrun --nproc-per-node N on_pfl.py PLAN RESULTS"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peer_training import Learner
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDatasetBase
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from plan import ClientScores, Plan, Results

PLAN = Plan.read(sys.argv[1])
RESULTS, LEARNER = Results(Path(sys.argv[2]), len(PLAN.rounds)), Learner(PLAN)
RANK, PROCESSES = torch.distributed.get_rank(), torch.distributed.get_world_size()


class PlannedCohorts(FederatedDatasetBase):
    """Deals each of the plan's cohorts out to the processes. A user's data are its round and its turn."""

    def __init__(self) -> None:
        super().__init__()
        self._rounds = enumerate(PLAN.rounds, 1)

    def get_cohort(self, cohort_size: int) -> Iterator[tuple[Dataset, int]]:
        round_id, turns = next(self._rounds)
        for turn in turns[RANK::PROCESSES]:
            rows = torch.arange(turn.train.start, turn.train.stop)
            yield Dataset((rows,), str(turn.client), metadata={"round": round_id, "turn": turn}), turn.seed

    def __next__(self) -> tuple[Dataset, int]:
        raise TypeError("the plan has only whole cohorts")


class PlannedAveraging(FederatedAveraging, TrainingProcessCallback):
    """pfl's FedAvg, with the plan's training and scoring in place of its own."""

    def __init__(self, model: PyTorchModel) -> None:
        super().__init__()
        self._global, self._scores = model.get_parameters(), list[ClientScores]()

    def simulate_one_user(
        self, model: PyTorchModel, user_dataset: Dataset, central_context: Any
    ) -> tuple[Any, Metrics]:
        self._scores.append(LEARNER.take_turn(user_dataset.metadata["round"], user_dataset.metadata["turn"]))
        update = model.get_model_difference(self._global)
        model.set_parameters(self._global)
        return update, Metrics()

    def after_central_iteration(self, _: Metrics, model: PyTorchModel, central_iteration: int) -> tuple[bool, Metrics]:
        model.get_parameters(self._global)
        RESULTS.add_clients(self._scores)
        self._scores.clear()
        if RANK == 0:
            RESULTS.end_round(central_iteration + 1, LEARNER.weights)
        score = LEARNER.score(slice(*(LEARNER.test_size * n // PROCESSES for n in (RANK, RANK + 1))))
        torch.distributed.all_reduce(score)
        if RANK == 0:
            RESULTS.add_score(*score.tolist())
        return False, Metrics()


def main() -> None:
    # pfl requires these two, and only its own training and scoring call them.
    LEARNER.module.loss = LEARNER.module.metrics = None
    model = PyTorchModel(LEARNER.module, torch.optim.SGD, torch.optim.SGD(LEARNER.trained, 1.0))
    algorithm = PlannedAveraging(model)
    algorithm.run(
        NNAlgorithmParams(len(PLAN.rounds), len(PLAN.rounds), len(PLAN.rounds[0]), None),
        SimulatedBackend(PlannedCohorts(), None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=PLAN.learning_rate, local_batch_size=None),
        NNEvalHyperParams(local_batch_size=None),
        [algorithm],
        send_metrics_to_platform=False,
    )
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads may abort an interpreter that shuts down in the usual way.


if __name__ == "__main__":
    main()
