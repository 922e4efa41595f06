"""Collects each record's gradient from one backward pass over a batch, with Opacus.

A gradient's length and its share of the sum come from the same stored numbers, so clipping bounds it under any
weights. Opacus's ghost clipping takes them from different computations, whose rounding a server's weights can magnify.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module


@dataclass(frozen=True)
class RecordGradients:
    """One parameter's gradients, with a row for each record: `values`, or its outer product with `inputs`.

    The product is that of a linear layer with one vector for each record. It is never built, which saves most time.
    """

    values: Tensor
    inputs: Tensor | None = None

    @property
    def _parts(self) -> list[Tensor]:
        return [self.values] if self.inputs is None else [self.values, self.inputs]

    @property
    def size(self) -> int:
        """How many numbers are stored for one record."""
        return sum(part[0].numel() for part in self._parts)

    def __getitem__(self, rows: Tensor | slice) -> "RecordGradients":
        return RecordGradients(*(part[rows] for part in self._parts))

    def __add__(self, other: "RecordGradients") -> "RecordGradients":
        return RecordGradients(self.dense() + other.dense())

    def dense(self) -> Tensor:
        return self.values if self.inputs is None else self.values[:, :, None] * self.inputs[:, None]

    def lengths(self) -> Tensor:
        """Return each record's L2 length, in float64."""
        rows = (part.reshape(len(part), -1) for part in self._parts)
        return torch.stack([torch.linalg.vector_norm(one, dim=1, dtype=torch.float64) for one in rows]).prod(dim=0)

    def weighted_sum(self, factors: Tensor) -> Tensor:
        factors = factors.to(self.values.dtype)
        if self.inputs is None:
            return torch.einsum("n,n...->...", factors, self.values)
        return torch.mm(self.values.T * factors, self.inputs)


@contextmanager
def collecting(model: Module) -> Iterator[dict[Tensor, RecordGradients]]:
    """Within this block, each backward pass through the model adds to the dictionary, by parameter."""
    hooks = import_opacus()(model, loss_reduction="sum", strict=False)
    hooks.found = {}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield hooks.found
    finally:
        hooks.cleanup()


@cache
def import_opacus() -> Any:
    """Return the class of hooks. Importing Opacus takes seconds, and sets up the root logger, which is undone."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    from opacus.grad_sample.functorch import ft_compute_per_sample_gradient
    from opacus.grad_sample.grad_sample_module import GradSampleHooks

    root.handlers[:] = handlers
    root.setLevel(level)

    class Hooks(GradSampleHooks):  # type: ignore[misc]
        found: dict[Tensor, RecordGradients]

        def capture_backprops_hook(self, module: Module, _: Any, slopes: tuple[Tensor, ...], **options: Any) -> None:
            inputs, backprops = self.rearrange_grad_samples(module=module, backprops=slopes[0].detach(), **options)
            if type(module) is Linear and backprops.ndim == 2:
                own = {module.weight: RecordGradients(backprops, inputs[0]), module.bias: RecordGradients(backprops)}
            else:
                sampler = self.GRAD_SAMPLERS.get(type(module), ft_compute_per_sample_gradient)
                # Opacus misreads a convolution's input if its channels are stored last.
                dense = sampler(module, [one.contiguous() for one in inputs], backprops)
                if type(module) is Embedding and module.padding_idx is not None:
                    dense[module.weight][:, module.padding_idx] = 0  # Opacus would train the padding.
                own = {parameter: RecordGradients(values.detach()) for parameter, values in dense.items()}
            for parameter, new in own.items():
                if parameter is not None and parameter.requires_grad:
                    self.found[parameter] = self.found[parameter] + new if parameter in self.found else new

    return Hooks
