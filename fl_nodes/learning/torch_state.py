"""Reads and sets a PyTorch module's weights as named arrays, and gives each client a fresh copy of the module."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..weights import SAFETENSORS_DTYPES, Weights, is_bfloat16, numpy_dtype
from .engine import UnfitModel, describe_tensor
from .validation import have_same_bytes


class TorchState:
    """Holds `module`, the copy of a model that is in use. `set_parameters` may replace it.

    Each fresh copy takes over the memory of the last one's parameters, so a process holds the weights once.
    `keeps_built` keeps the first weights too, for `as_built`.
    """

    def __init__(self, pristine: torch.nn.Module, keeps_built: bool) -> None:
        state = pristine.state_dict(keep_vars=True)
        shared = {id(value): _Frozen.replacing(value) for value in _distinct(state) if _is_frozen(value)}
        self._frozen = {name: shared[id(value)] for name, value in state.items() if id(value) in shared}
        try:
            self._built = _copied(pristine, self._frozen) if keeps_built else None
            self._template = _copied(pristine, self._frozen)
            self._template_state = self._template.state_dict(keep_vars=True)
            self._template_empties = _empty_containers(self._template)
            self.module = self._fresh_copy()
        except Exception as error:
            raise UnfitModel(f"each client needs its own copy of it, and copy.deepcopy fails: {error}") from None
        self._is_all_weights = _is_all_weights(self.module)

    @property
    def only_reads_to_score(self) -> bool:
        """Whether the module, which has just been run, is known to change nothing in evaluation mode.

        An embedding's `max_norm` does. So does an LSTM, which takes its own copy of a frozen tensor with no lock.
        """
        state = self.module.state_dict(keep_vars=True)
        return (
            self._is_all_weights
            and all(getattr(layer, "max_norm", None) is None for layer in self.module.modules())
            and all(frozen.is_shared_with(state[name]) for name, frozen in self._frozen.items())
        )

    def describe(self) -> list[Tensor]:
        """Describe the tensors. A registered buffer is never frozen, since any step may change it."""
        parameters, tensors = dict(self.module.named_parameters(remove_duplicate=False)), []
        for name, value in self.module.state_dict().items():
            is_trained = name in parameters and parameters[name].requires_grad
            frozen = self._frozen[name].values if name in self._frozen else None
            tensors.append(describe_tensor(name, getattr(value, "shape", ()), _dtype_of(value), is_trained, frozen))
        return tensors

    def trained_parameters(self) -> dict[str, torch.nn.Parameter]:
        """The parameters that take gradients, each once, under the name that a model file gives it."""
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def get_parameters(self) -> Weights:
        """Copy the tensors, but give an unchanged frozen one as a read-only view. Tied names get the same array."""
        return self._arrays(lambda values: values.copy(order="C"))

    def view_parameters(self) -> Weights:
        """As `get_parameters`, but all are read-only, and only those that are not in C order on the CPU are copies."""
        return self._arrays(lambda values: _read_only(np.asarray(values, order="C")))

    def set_parameters(self, weights: Weights) -> None:
        """Start afresh from these weights. A frozen tensor costs nothing if it is the array from `get_parameters`."""
        for name, frozen in self._frozen.items():
            if not have_same_bytes(weights[name], frozen.values):
                frozen.assign(weights[name])
                self._template.get_parameter(name).data = frozen.share()
        # A fresh copy, or what a module keeps outside its weights would pass from client to client.
        if not self._is_all_weights:
            self.module = self._fresh_copy()
        for name, value in self.module.state_dict(keep_vars=True).items():
            if name not in self._frozen:
                _assign(value, weights[name])
            elif not self._frozen[name].is_shared_with(value):
                value.data = self._frozen[name].share()

    def as_built(self) -> torch.nn.Module:
        """Return a copy of the module with the trained weights that it was built with."""
        if self._built is None:
            raise RuntimeError("the engine was started without may_train_privately")
        return _copied(self._built, self._frozen)

    def copy(self) -> torch.nn.Module:
        """Return a copy of `module` that may be changed freely. It shares frozen tensors until it writes to them."""
        state = self.module.state_dict(keep_vars=True)
        return _copied(self.module, {name: f for name, f in self._frozen.items() if f.is_shared_with(state[name])})

    def _fresh_copy(self) -> torch.nn.Module:
        """Copy the template, but for the values of its parameters, which `set_parameters` overwrites."""
        # `deepcopy` would spend most of its time on rebuilding each layer's empty tables of hooks.
        known: dict[int, Any] = {id(empty): type(empty)() for empty in self._template_empties}
        for name, value in self._template_state.items():
            if name in self._frozen:
                known[id(value)] = torch.nn.Parameter(self._frozen[name].share(), False)
            elif type(value) is torch.nn.Parameter:
                known[id(value)] = torch.nn.Parameter(value.data, value.requires_grad)
        return copy.deepcopy(self._template, known)

    def _arrays(self, take: Callable[[NDArray[Any]], NDArray[Any]]) -> Weights:
        weights: Weights = {}
        parameters: dict[int, NDArray[Any]] = {}
        for name, value in self.module.state_dict(keep_vars=True).items():
            if name in self._frozen and self._frozen[name].is_held_by(value):
                weights[name] = self._frozen[name].values
            elif id(value) in parameters:
                weights[name] = parameters[id(value)]
            else:
                weights[name] = take(as_array(value))
                if isinstance(value, torch.nn.Parameter):
                    parameters[id(value)] = weights[name]
        return weights


class _Frozen:
    """The values of one frozen parameter, which modules share through PyTorch's copy-on-write tensors.

    A write gives that module a copy of its own, so it reaches no other module and shows without any comparing. A
    tensor's version counter would miss a write through `.data` or NumPy.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._keep(tensor.detach().clone())

    @classmethod
    def replacing(cls, parameter: torch.Tensor) -> "_Frozen":
        """Take the parameter's values, and make it share them, which frees its own memory."""
        frozen = cls(parameter)
        parameter.data = frozen.share()
        return frozen

    def assign(self, values: NDArray[Any]) -> None:
        _assign(tensor := torch.empty_like(self._tensor), values)
        self._keep(tensor)

    def share(self) -> torch.Tensor:
        return torch._lazy_clone(self._tensor)

    def is_shared_with(self, tensor: torch.Tensor) -> bool:
        return _place_of(tensor) == _place_of(self._tensor)

    def is_held_by(self, tensor: torch.Tensor) -> bool:
        # A few operations take a copy although they only read.
        return self.is_shared_with(tensor) or have_same_bytes(as_array(tensor), self.values)

    def _keep(self, tensor: torch.Tensor) -> None:
        # The view must be taken before the first `share`. Later, it would count as a write.
        self._tensor, self.values = tensor, _read_only(as_array(tensor))


def _copied(module: torch.nn.Module, frozen: dict[str, _Frozen]) -> torch.nn.Module:
    state = module.state_dict(keep_vars=True) if frozen else {}
    shared = {id(state[name]): torch.nn.Parameter(values.share(), False) for name, values in frozen.items()}
    return copy.deepcopy(module, shared)


def _empty_containers(model: torch.nn.Module) -> list[Any]:
    attributes = (value for module in model.modules() for value in vars(module).values())
    return [value for value in attributes if type(value) in (OrderedDict, dict, set) and not value]


def _assign(tensor: torch.Tensor, values: NDArray[Any]) -> None:
    """Copy an array into a tensor. NumPy does it where it can, since `as_tensor` first copies a read-only array."""
    if tensor.is_cpu and (own := as_array(tensor)).dtype == np.asarray(values).dtype:
        np.copyto(own, values)
    else:
        tensor.detach().copy_(as_tensor(values))


def _read_only(values: NDArray[Any]) -> NDArray[Any]:
    values.flags.writeable = False
    return values


def as_tensor(values: np.typing.ArrayLike) -> torch.Tensor:
    """Convert an array to a tensor, which shares its memory if it is writable."""
    array = np.require(values, requirements="W")
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Convert a tensor to an array, which shares its memory if it is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy()


def _place_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Where and how a tensor lies in memory. `data_ptr` would count as a write."""
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _distinct(state: dict[str, Any]) -> list[Any]:
    return list({id(value): value for value in state.values()}.values())


def _is_frozen(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter) and not value.requires_grad and _dtype_of(value) in SAFETENSORS_DTYPES


def _is_all_weights(model: torch.nn.Module) -> bool:
    """Whether the model is made of layers that are known to keep no state but their weights."""
    has_all_buffers = dict(model.named_buffers()).keys() <= model.state_dict().keys()
    return has_all_buffers and all(
        type(module).__module__.startswith(("torch.nn.modules.", f"{__package__}."))
        and not any(value for name, value in vars(module).items() if name.endswith("hooks") or name == "forward")
        for module in model.modules()
    )


def _dtype_of(value: object) -> str:
    return str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
