"""Trains and scores by a plan, in plain PyTorch. All the peers share this code."""

import pickle
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from plan import ClientScores, Plan, Turn
from torch import nn

# A dense network gains from large batches. Any other does best while its activations stay in the processor's cache.
_DENSE_LAYERS, _DENSE_BATCH, _SCORING_BATCH = (nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU), 512, 64


class Learner:
    """One copy of the plan's model, on one thread. It starts with the first global model."""

    def __init__(self, plan: Plan) -> None:
        torch.set_num_threads(1)
        self.plan = plan
        self.module: nn.Module = pickle.loads(plan.module_file.read_bytes())
        state = self.module.state_dict()
        #: The module's own tensors that travel, not copies of them.
        self.weights: list[torch.Tensor] = [state[name] for name in plan.tensors]
        self.trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        is_dense = all(type(layer) in _DENSE_LAYERS for layer in self.module.modules())
        self.scoring_batch = _DENSE_BATCH if is_dense else _SCORING_BATCH
        self._train, self._client_test, self._server_test = (
            list(map(torch.from_numpy, plan.samples(part))) for part in ("train", "client-test", "server-test")
        )
        self.test_size = len(self._server_test[1])

    def load(self, weights: Iterable[torch.Tensor]) -> None:
        for own, values in zip(self.weights, weights, strict=True):
            own.copy_(values)

    def take_turn(self, round_id: int, turn: Turn) -> ClientScores:
        """Score the global model that is loaded, train it, and score the result."""
        test = [values[turn.test] for values in self._client_test]
        before = self._totals(*test)
        training = self._fit(turn)
        accuracies = (float(totals[0]) / len(test[1]) for totals in (before, self._totals(*test)))
        return ClientScores(round_id, turn.client, *accuracies, *training)

    def score(self, rows: slice = slice(None)) -> torch.Tensor:
        """Return what these rows of the server's test set add to its accuracy and to its mean loss."""
        return self._totals(*(values[rows] for values in self._server_test)) / self.test_size

    def _fit(self, turn: Turn) -> list[float]:
        inputs, labels = (values[turn.train] for values in self._train)
        batches, rate, outputs = list(map(torch.from_numpy, turn.batches)), self.plan.learning_rate, []
        adam = torch.optim.Adam(self.trained, rate) if self.plan.optimizer == "adam" else None
        torch.default_generator.manual_seed(turn.seed)
        self.module.train()
        for batch in batches:
            logits = self.module(inputs.index_select(0, batch))
            gradients = torch.autograd.grad(nn.functional.cross_entropy(logits, labels[batch]), self.trained)
            outputs.append(logits.detach())
            if adam:
                for parameter, gradient in zip(self.trained, gradients, strict=True):
                    parameter.grad = gradient
                adam.step()
            else:
                with torch.no_grad():
                    torch._foreach_add_(self.trained, gradients, alpha=-rate)
        scored = labels[torch.cat(batches[turn.first_scored :])]
        return (_judged(torch.cat(outputs[turn.first_scored :]), scored) / len(scored)).tolist()

    def _totals(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.module.eval()
        with torch.inference_mode():
            # Copied out of PyTorch's aligned blocks, which would keep the heap from reusing the activations' memory.
            outputs = [self.module(batch).numpy().copy() for batch in inputs.split(self.scoring_batch)]
            return _judged(torch.from_numpy(np.concatenate(outputs)), labels)


@cache
def learner_of(plan: str) -> Learner:
    """Return this process's learner for the plan in a folder."""
    return Learner(Plan.read(Path(plan)))


def _judged(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the number of right answers and the sum of the losses."""
    right = (logits.argmax(1) == labels).sum()
    return torch.stack([right.double(), nn.functional.cross_entropy(logits, labels, reduction="sum").double()])
