import copy
import json
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.weights import Weights

from ..base import MeasureContext, TrainingContext
from ..data.backdoor import Inputs, PixelTrigger
from ..model_access import ModelAccess

#: The trigger's pixels, from 0 to 255, as (channels, size, size).
Patch = NDArray[np.float32]

_GREY = 127.5
# The SGD with which the authors' code unlearns a trigger.
_RATE, _MOMENTUM, _DECAY = 0.01, 0.9, 5e-4


@dataclass(frozen=True)
class A3fl(PixelTrigger):
    """A backdoor whose square is optimised in each round to survive a model that is trained to forget it.

    The search makes `passes` passes of signed gradient steps, each of `step` times the range of a pixel, over at most
    `search_samples` images. It descends the global model's loss for `target`, plus `adaptation` times that of a copy
    that has unlearned the trigger for `unlearning_epochs`, weighted by the two models' cosine. Each client goes on from
    its own last trigger. Success is measured with the newest one.

    Source: Zhang et al., "A3FL: Adversarially Adaptive Backdoor Attacks to Federated Learning", 2023.
    """

    needs_torch = True
    passes: Annotated[int, Field(ge=1, le=10_000)] = 10
    search_samples: Annotated[int, Field(ge=1)] = 256
    step: Annotated[float, Field(gt=0, le=1)] = 0.01
    adaptation: Annotated[float, Field(ge=0)] = 0.01
    unlearning_epochs: Annotated[int, Field(ge=1, le=10_000)] = 1

    def attack_training(self, samples: Samples, context: TrainingContext) -> Weights:
        rows, size = context.rng.permutation(len(samples))[: self.search_samples], context.hyperparameters.batch_size
        batches = [samples[part] for part in np.array_split(rows, max(1, len(rows) // max(2, size)))]
        patch = self.search(context.state.get("patch", self._first_patch(samples.x)), batches, context.model)
        context.state.update(patch=patch, round=context.round_id)
        context.note("trigger", context.node_id, json.dumps(np.rint(patch).astype(int).tolist()))
        return context.train(self.poisoned_by(samples, lambda x: _stamped(x, np.rint(patch)), context.rng))

    def triggered(self, x: Inputs, context: MeasureContext) -> Inputs:
        newest = max(context.states.values(), key=lambda state: state["round"], default=None)
        return _stamped(x, np.rint(newest["patch"] if newest else self._first_patch(x)))

    def search(self, patch: Patch, batches: list[Samples], model: ModelAccess) -> Patch:
        """Return the trigger after `passes` passes over these batches. The first pass has no unlearned model."""
        import torch

        module = model.module()
        for number in range(self.passes):
            weighted = [(module, 1.0)]
            if number and self.adaptation:
                unlearned = self._unlearned(module, [_tensors(batch, patch, model) for batch in batches], model)
                weighted.append((unlearned, self.adaptation * _cosine(module, unlearned)))
            for batch in batches:
                x, y = _tensors(batch, patch, model)
                wanted = torch.full_like(y, self.target)
                loss: Any = sum(weight * model.loss(one, x.requires_grad_(), wanted) for one, weight in weighted)
                # The inputs' scaling is positive, so it leaves the signs as they are.
                signs = torch.autograd.grad(loss, x)[0][:, :, : self.size, : self.size].sum(0).nan_to_num().sign()
                patch = np.clip(patch - 255 * self.step * signs.numpy(), 0, 255)
        return patch

    def _unlearned(self, module: Any, batches: list[tuple[Any, Any]], model: ModelAccess) -> Any:
        """Train a copy of the module to give the right labels despite the trigger.

        `context.train` would not do: the task's algorithm may correct its steps, rescale its result or add noise.
        """
        import torch

        unlearned = copy.deepcopy(module).train(len(batches[0][1]) > 1)  # BatchNorm cannot train on one sample.
        velocities = {value: torch.zeros_like(value) for value in _trained(unlearned)}
        for x, y in batches * self.unlearning_epochs:
            gradients = torch.autograd.grad(model.loss(unlearned, x, y), list(velocities), materialize_grads=True)
            with torch.no_grad():
                for (value, velocity), gradient in zip(velocities.items(), gradients, strict=True):
                    value.sub_(velocity.mul_(_MOMENTUM).add_(gradient).add_(value, alpha=_DECAY), alpha=_RATE)
        return unlearned.eval()

    def _first_patch(self, x: Inputs) -> Patch:
        return np.full((x.shape[1], self.size, self.size), _GREY, np.float32)


def _stamped(x: Inputs, patch: Patch) -> Inputs:
    stamped = x.copy()
    stamped[:, :, : patch.shape[1], : patch.shape[2]] = patch
    return stamped


def _tensors(batch: Samples, patch: Patch, model: ModelAccess) -> tuple[Any, Any]:
    """Return the batch with the trigger, which is not rounded, as the model takes it."""
    import torch

    stamped = Samples(_stamped(batch.x.astype(np.float32), patch), batch.y)
    return torch.from_numpy(model.inputs(stamped)), torch.tensor(batch.y)


def _trained(module: Any) -> list[Any]:
    return [value for value in module.parameters() if value.requires_grad]


def _cosine(one: Any, other: Any) -> float:
    import torch

    vectors = [torch.cat([value.detach().float().flatten() for value in _trained(m)]) for m in (one, other)]
    return float(torch.cosine_similarity(vectors[0], vectors[1], dim=0))
