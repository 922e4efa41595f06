"""Trains a PyTorch model by DP-SGD: Poisson-sampled batches, a clipped gradient for each record, and Gaussian noise.

Opacus finds each record's gradient from one pass over the batch. It knows only some layers, and gives wrong gradients
for a model that uses them in unusual ways. So it is first checked against autograd, and a model that fails the check
is run on one record at a time. That gives the same sums, more slowly.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm

from ..objectives.base import Objective
from ..objectives.registry import OBJECTIVES
from ..randomness import seed_libraries
from .engine import GradientNoise, Hyperparameters, Loss, UnfitModel, blaming_the_model, in_training
from .record_gradients import RecordGradients, collecting, import_opacus
from .secret_random import SecretRandom
from .torch_steps import Stepper

# (inputs, targets)
Batch = tuple[Tensor, Tensor]
# By parameter, as `collecting` fills it.
Collected = dict[Tensor, RecordGradients]

# A longer gradient counts as not finite, since float32 could not hold the factor that clips it.
_LONGEST = 1e19
# A batch is run in parts, so that its records' gradients take at most this many numbers.
_STORED_AT_ONCE = 2**24
# The relative difference up to which two computations count as the same.
_TOLERANCE = 1e-3


class DpSgdTraining:
    """DP-SGD for one architecture. `build` gives a fresh copy of the model, which is tried on the batch `trial`."""

    def __init__(
        self,
        build: Callable[[], Module],
        logits: Callable[[Module, Tensor], Tensor],
        objective: Objective,
        trial: Batch,
    ) -> None:
        self._build = build
        self._logits = logits
        self._objective = objective
        self._trial = trial
        self._has_own_loss = all(type(objective).loss is not known.loss for known in OBJECTIVES.values())

    def require_separate_records(self) -> None:
        """Raise `UnfitModel` if a record affects anything but its own loss. Runs no backward pass."""
        import_opacus()  # Once, for all the workers that fork from here.
        model = self._trial_model()
        for name, layer in model.named_modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                raise UnfitModel(
                    f"its layer {name!r} is a BatchNorm, which mixes the records of a batch, so dp-sgd cannot protect "
                    "them. Use GroupNorm or LayerNorm, or keep the layer in evaluation mode"
                )
        with torch.no_grad():
            outputs = self._outputs_with_state_kept(model)
            self._require_no_mixing(model, outputs)
            self._require_mean_loss(outputs)
            self._seeded_outputs(model, self._trial[0][:1])

    def train(
        self,
        model: Module,
        stepper: Stepper,
        batch_at: Callable[[NDArray[np.int64]], Batch],
        num_samples: int,
        settings: Hyperparameters,
        noise: GradientNoise,
        own_loss: Loss | None = None,
    ) -> None:
        """Take the steps that `settings` ask for. `batch_at` gives the samples at some places."""
        rate, std = settings.sample_rate(num_samples), noise.noise_multiplier * noise.max_norm
        parameters, at_once = _trained(model.train()), 0 if own_loss else self._records_at_once
        # Dropout is secret too, since which of its draws a record gets depends on the other records.
        seed_libraries(noise.random.generator())
        with collecting(model) if at_once else nullcontext() as found:
            for _ in range(settings.step_count(num_samples)):
                places = np.flatnonzero(noise.random.uniform(num_samples) < rate)
                totals = {parameter: _gaussian(noise.random, parameter).mul_(std) for parameter in parameters}
                if len(places):
                    inputs, targets = batch = batch_at(places)
                    if found is None:
                        self._add_one_by_one(totals, model, batch, noise.max_norm, own_loss)
                    else:
                        for part in zip(torch.split(inputs, at_once), torch.split(targets, at_once), strict=True):
                            self._collect(model, found, part)
                            _add_clipped(totals, found, noise.max_norm)
                # Divided by the expected size of the batch, since its real size depends on the records.
                stepper.apply([total.div_(rate * num_samples) for total in totals.values()])

    def _add_one_by_one(
        self, totals: dict[Any, Tensor], model: Module, batch: Batch, max_norm: float, own_loss: Loss | None
    ) -> None:
        """Add the clipped gradients to `totals`, by a pass for each record."""
        for x, y in zip(batch[0][:, None], batch[1][:, None], strict=True):
            loss = own_loss(model, x, y) if own_loss else self._objective.loss(self._logits(model, x), y)
            # In float64, as the totals are.
            pairs = [(totals[parameter], gradient.double()) for parameter, gradient in _gradients(loss, model)]
            length = float(torch.stack([gradient.norm() for _, gradient in pairs]).norm())
            for total, gradient in pairs if 0 < length < _LONGEST else ():
                total.add_(gradient, alpha=min(1.0, max_norm / length))

    def _collect(self, model: Module, found: Collected, batch: Batch) -> None:
        """Run the batch forward and backward, which leaves its records' gradients in `found`."""
        found.clear()
        loss = self._summed_loss(self._logits(model, batch[0].clone()).clone(), batch[1])
        torch.autograd.grad(loss, _trained(model), allow_unused=True)

    def _summed_loss(self, outputs: Tensor, targets: Tensor) -> Any:
        if self._has_own_loss or self._objective.targets == "tokens":  # A mean over tokens is none over records.
            return self._losses(outputs, targets).sum()
        return self._objective.loss(outputs, targets) * len(outputs)

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([self._objective.loss(outputs[n : n + 1], targets[n : n + 1]) for n in range(len(outputs))])

    @cached_property
    def _records_at_once(self) -> int:
        """How many records Opacus takes in one pass. It is 0 if its gradients on the trial are not autograd's."""
        import_opacus()  # Outside the `try`, so that a broken install is not taken for an unusual model.
        model = self._trial_model()
        if any(isinstance(layer, torch.nn.RNNBase) for layer in model.modules()):
            return 0  # Opacus is several times slower on these.
        if any(p.is_floating_point() and p.element_size() < 4 for p in model.parameters()):
            return 0  # In 16 bits, the sum would round the clipped gradients beyond their bound.
        try:
            seed_libraries(np.random.default_rng(0))  # The same dropout as in `_seeded_outputs`.
            with collecting(model) as found:
                self._collect(model, found, self._trial)
            if not self._agrees_with_autograd(model, found):
                return 0
        except Exception:  # Such as an activation that works in place.
            return 0
        return max(1, _STORED_AT_ONCE // sum(gradients.size for gradients in found.values()))

    def _agrees_with_autograd(self, model: Module, found: Collected) -> bool:
        """Whether `found` has the right gradient for each record of the trial and each parameter."""
        inputs, targets = self._trial
        if any(len(gradients.values) != len(inputs) for gradients in found.values()):
            return False
        outputs = self._seeded_outputs(model, inputs)
        for n in range(len(inputs)):
            loss = self._objective.loss(outputs[n : n + 1].clone(), targets[n : n + 1])
            true = dict(_gradients(loss, model, keep=True))
            whole = torch.stack([gradient.norm() for gradient in true.values()]).norm()
            for parameter, gradient in true.items():
                error = gradient - found[parameter][n : n + 1].dense()[0]
                if not error.norm() <= _TOLERANCE * (gradient.norm() + _TOLERANCE * whole):
                    return False
        return True

    def _trial_model(self) -> Module:
        """Return the same model in every process, with no weight left at 0, where it would hide others' gradients."""
        model = self._build().train()
        seed_libraries(np.random.default_rng(0))
        for parameter in _trained(model):
            parameter.detach().add_(0.01 * torch.randn_like(parameter))
        return model

    def _seeded_outputs(self, model: Module, inputs: Tensor) -> Tensor:
        seed_libraries(np.random.default_rng(0))  # The same dropout each time.
        with blaming_the_model(f"{in_training(len(inputs))}, which dp-sgd may draw"):
            return self._logits(model, inputs.clone())

    def _outputs_with_state_kept(self, model: Module) -> Tensor:
        """Run the trial, and raise `UnfitModel` if that alone changes a buffer or a trained weight."""

        def state() -> dict[str, Tensor]:
            return dict(model.named_buffers()) | {n: p for n, p in model.named_parameters() if p.requires_grad}

        before = {name: value.clone() for name, value in state().items()}
        outputs = self._seeded_outputs(model, self._trial[0])
        for name, value in state().items():
            if name in before and not torch.equal(before[name], value):
                raise UnfitModel(f"its forward pass changes {name!r}, which the noise of dp-sgd would not cover")
        return outputs

    def _require_no_mixing(self, model: Module, outputs: Tensor) -> None:
        inputs = self._trial[0]
        for n in 0, -1:
            alone = self._seeded_outputs(model, inputs[n].expand_as(inputs).contiguous())
            if not _are_close(alone[n], outputs[n]):
                raise UnfitModel("a record's output depends on the others in its batch, so dp-sgd cannot protect it")

    def _require_mean_loss(self, outputs: Tensor) -> None:
        if not self._has_own_loss or self._objective.targets == "tokens":
            return
        targets = self._trial[1]
        if not _are_close(self._losses(outputs, targets).mean(), self._objective.loss(outputs, targets).squeeze()):
            raise UnfitModel(
                "dp-sgd takes each record's loss alone, and this loss is not the mean of those. To weigh classes, "
                "compute the losses with reduction='none', and return their plain mean",
                "objective",
            )


def _trained(model: Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _gradients(loss: Tensor, model: Module, keep: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each trained parameter that the loss depends on, with its gradient."""
    parameters = _trained(model)
    found = torch.autograd.grad(loss, parameters, retain_graph=keep, allow_unused=True)
    return ((p, gradient.to_dense()) for p, gradient in zip(parameters, found, strict=True) if gradient is not None)


def _add_clipped(totals: dict[Any, Tensor], found: Collected, max_norm: float) -> None:
    """Clip each record's gradient, and add it to `totals`."""
    lengths = torch.stack([gradients.lengths() for gradients in found.values()]).norm(dim=0)
    # A record with no finite gradient counts as absent. A NaN in the update would show that it was there.
    rows = slice(None) if (is_finite := lengths < _LONGEST).all() else is_finite
    factors = (max_norm / lengths[rows]).clamp(max=1)
    for parameter, gradients in found.items():
        totals[parameter].add_(gradients[rows].weighted_sum(factors))


def _gaussian(random: SecretRandom, like: Tensor) -> Tensor:
    """Draw standard normal numbers in float64, by inverting the distribution function."""
    uniform = torch.from_numpy(random.uniform(like.numel())).to(like.device)
    return uniform.mul_(2).sub_(1).erfinv_().mul_(2**0.5).view(like.shape)


def _are_close(found: Tensor, true: Tensor) -> bool:
    """Compare within a share of the largest value."""
    found, true = found.double(), true.double()
    margin = _TOLERANCE * float(true.nan_to_num(0, 0, 0).abs().max())
    return found.shape == true.shape and torch.allclose(found, true, _TOLERANCE, margin, equal_nan=True)
