"""A PyTorch module's weights as named arrays."""

import copy

import numpy as np
import torch

from fedwitness.chaincode.records import Tensor

from ..weights import SAFETENSORS_DTYPES, Weights
from .engine import UnfitModel, describe_tensor


class TorchState:
    """Holds `module`, the copy of a model that is in use. `set_parameters` may replace it."""

    def __init__(self, pristine: torch.nn.Module) -> None:
        self._pristine = pristine
        try:
            self.module = copy.deepcopy(pristine)
        except Exception as error:
            raise UnfitModel(f"each client needs its own copy of it, and copy.deepcopy fails: {error}") from None
        self._is_all_weights = _is_all_weights(self.module)

    def describe(self) -> list[Tensor]:
        return _describe(self.module)

    def trained_parameters(self) -> dict[str, torch.nn.Parameter]:
        """The parameters that take gradients, each once, under the name that a model file gives it."""
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def get_parameters(self) -> Weights:
        return {name: value.cpu().numpy().copy(order="C") for name, value in self.module.state_dict().items()}

    def set_parameters(self, weights: Weights) -> None:
        # A fresh copy, or what a module keeps outside its weights would pass from client to client.
        if not self._is_all_weights:
            self.module = copy.deepcopy(self._pristine)
        for name, value in self.module.state_dict().items():
            value.copy_(as_tensor(weights[name]))


def as_tensor(values: np.typing.ArrayLike) -> torch.Tensor:
    return torch.from_numpy(np.require(values, requirements="W"))


def _describe(model: torch.nn.Module) -> list[Tensor]:
    """A parameter that needs no gradient is frozen. A registered buffer never is, since any step may change it."""
    parameters, tensors = dict(model.named_parameters(remove_duplicate=False)), []
    for name, value in model.state_dict().items():
        is_trained, dtype = name in parameters and parameters[name].requires_grad, _dtype_of(value)
        is_frozen = name in parameters and not is_trained and dtype in SAFETENSORS_DTYPES
        frozen = value.cpu().numpy() if is_frozen else None
        tensors.append(describe_tensor(name, getattr(value, "shape", ()), dtype, is_trained, frozen))
    return tensors


def _is_all_weights(model: torch.nn.Module) -> bool:
    """Whether it is made of layers that are known to keep nothing else."""
    has_all_buffers = dict(model.named_buffers()).keys() <= model.state_dict().keys()
    return has_all_buffers and all(
        type(module).__module__.startswith(("torch.nn.modules.", f"{__package__}."))
        and not any(value for name, value in vars(module).items() if name.endswith("hooks") or name == "forward")
        for module in model.modules()
    )


def _dtype_of(value: object) -> str:
    return str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
