"""Trains a PyTorch model by DP-SGD: Poisson-sampled batches, a clipped gradient for each record, and Gaussian noise.

Opacus finds the length of each record's gradient from one pass over the batch. It knows only some layers, and gives
wrong lengths for a model that uses them in unusual ways. So it is first checked against autograd, and a model that
fails the check is run on one record at a time. That gives the same sums, more slowly.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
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
from .secret_random import SecretRandom
from .torch_steps import Stepper

# (inputs, targets)
Batch = tuple[Tensor, Tensor]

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
        _import_opacus()  # Once, for all the workers that fork from here.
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
        parameters, uses_opacus = _trained(model.train()), own_loss is None and self._suits_opacus
        # Dropout is secret too, since which of its draws a record gets depends on the other records.
        seed_libraries(noise.random.generator())
        with _opacus_hooks(model) if uses_opacus else nullcontext() as hooks:
            for _ in range(settings.step_count(num_samples)):
                places = np.flatnonzero(noise.random.uniform(num_samples) < rate)
                totals = [_gaussian(noise.random, parameter).mul_(std) for parameter in parameters]
                if len(places):
                    batch = batch_at(places)
                    sums = self._clipped_at_once(model, hooks, batch, noise.max_norm) if hooks else None
                    sums = sums or self._clipped_one_by_one(model, batch, noise.max_norm, own_loss)
                    totals = [
                        total if one is None else total.add_(one) for total, one in zip(totals, sums, strict=True)
                    ]
                # Divided by the expected size of the batch, since its real size depends on the records.
                stepper.apply([total.div_(rate * num_samples) for total in totals])

    def _clipped_at_once(self, model: Module, hooks: Any, batch: Batch, max_norm: float) -> list[Tensor | None] | None:
        """Sum the clipped gradients by two backward passes, or return None if any record's is not finite."""
        outputs, slopes, norms = self._measure(model, hooks, batch)
        lengths = norms.norm(dim=0)
        if not lengths.isfinite().all():
            return None
        factors = (max_norm / lengths).clamp(max=1).view(-1, *[1] * (slopes.ndim - 1))
        return _gradients(outputs, model, slopes * factors)

    def _clipped_one_by_one(
        self, model: Module, batch: Batch, max_norm: float, own_loss: Loss | None
    ) -> list[Tensor | None]:
        """Sum the clipped gradients by a pass for each record."""
        sums = [torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in _trained(model)]
        for x, y in zip(batch[0][:, None], batch[1][:, None], strict=True):
            loss = own_loss(model, x, y) if own_loss else self._objective.loss(self._logits(model, x), y)
            found = zip(sums, _gradients(loss, model), strict=True)
            pairs = [(total, gradient.to(total.dtype)) for total, gradient in found if gradient is not None]
            length = float(torch.stack([gradient.norm() for _, gradient in pairs]).norm())
            # A record with no finite gradient counts as absent. A NaN in the update would show that it was there.
            for total, gradient in pairs if 0 < length < np.inf else ():
                total.add_(gradient, alpha=min(1.0, max_norm / length))
        return list(sums)

    def _measure(self, model: Module, hooks: Any, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs, each record's loss's gradient by them, and Opacus's lengths by parameter and record."""
        parameters = _trained(model)
        for parameter in parameters:
            parameter._norm_sample = None  # type: ignore[attr-defined]
        hooks.enable_hooks()
        outputs = self._logits(model, batch[0])
        leaf = outputs.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(self._summed_loss(leaf.clone(), batch[1]), leaf)
        torch.autograd.grad(outputs, parameters, slopes, retain_graph=True, allow_unused=True)
        hooks.disable_hooks()
        unused = slopes.new_zeros(len(slopes))
        norms = [parameter._norm_sample for parameter in parameters]  # type: ignore[attr-defined]
        return outputs, slopes, torch.stack([unused if norm is None else norm for norm in norms])

    def _summed_loss(self, outputs: Tensor, targets: Tensor) -> Any:
        if self._has_own_loss or self._objective.targets == "tokens":  # A mean over tokens is none over records.
            return self._losses(outputs, targets).sum()
        return self._objective.loss(outputs, targets) * len(outputs)

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([self._objective.loss(outputs[n : n + 1], targets[n : n + 1]) for n in range(len(outputs))])

    @cached_property
    def _suits_opacus(self) -> bool:
        """Whether Opacus gives the same lengths as autograd does, for each record of the trial and each parameter."""
        _import_opacus()  # Outside the `try`, so that a broken install is not taken for an unusual model.
        model = self._trial_model()
        if any(isinstance(layer, torch.nn.RNNBase) for layer in model.modules()):
            return False  # Opacus is several times slower on these.
        if any(p.is_floating_point() and p.element_size() < 4 for p in model.parameters()):
            return False  # In 16 bits, the second pass would round the clipped gradients beyond their bound.
        try:
            with _opacus_hooks(model) as hooks:
                outputs, slopes, norms = self._measure(model, hooks, self._trial)
                true = [_lengths(_gradients(outputs[n], model, slopes[n], keep=True)) for n in range(len(outputs))]
        except Exception:  # Such as tied weights, or an activation that works in place.
            return False
        return _are_close(norms.cpu(), torch.tensor(true).T, each=True)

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


def _gradients(value: Tensor, model: Module, slopes: Tensor | None = None, keep: bool = False) -> list[Tensor | None]:
    found = torch.autograd.grad(value, _trained(model), slopes, retain_graph=keep, allow_unused=True)
    return [None if gradient is None else gradient.to_dense() for gradient in found]


def _lengths(gradients: Sequence[Tensor | None]) -> list[float]:
    return [0.0 if gradient is None else float(gradient.norm()) for gradient in gradients]


def _gaussian(random: SecretRandom, like: Tensor) -> Tensor:
    """Draw standard normal numbers in float64, by inverting the distribution function."""
    uniform = torch.from_numpy(random.uniform(like.numel())).to(like.device)
    return uniform.mul_(2).sub_(1).erfinv_().mul_(2**0.5).view(like.shape)


def _are_close(found: Tensor, true: Tensor, each: bool = False) -> bool:
    """Compare within a share of the largest value or, with `each`, mostly within a share of each value."""
    found, true = found.double(), true.double()
    margin = _TOLERANCE * float(true.nan_to_num(0, 0, 0).abs().max()) * (_TOLERANCE if each else 1)
    return found.shape == true.shape and torch.allclose(found, true, _TOLERANCE, margin, equal_nan=not each)


@contextmanager
def _opacus_hooks(model: Module) -> Iterator[Any]:
    """Attach Opacus's hooks for ghost clipping, which finds a gradient's length without storing the gradient."""
    hooks = _import_opacus()(model, loss_reduction="sum", strict=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield hooks
    finally:
        hooks.cleanup()


@cache
def _import_opacus() -> Any:
    """Return Opacus's class of hooks. Importing it takes seconds, and sets up the root logger, which is undone."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    from opacus.grad_sample.grad_sample_module_fast_gradient_clipping import GradSampleHooksFastGradientClipping

    root.handlers[:] = handlers
    root.setLevel(level)

    class Hooks(GradSampleHooksFastGradientClipping):  # type: ignore[misc]
        def rearrange_grad_samples(self, **arguments: Any) -> tuple[list[Tensor], Tensor]:
            # Opacus misreads a convolution's input if its channels are stored last.
            activations, backprops = super().rearrange_grad_samples(**arguments)
            return [one.contiguous() for one in activations], backprops

    return Hooks
