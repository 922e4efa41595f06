"""Digests the operations of a PyTorch model's forward passes: their names, their plain arguments and their wiring."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .engine import Trace, versions_of

# These change only where and how values are stored.
_KEEP_VALUES = {"contiguous", "clone", "to", "type", "type_as", "float", "cpu", "cuda"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_READ_VALUES = {
    *("item", "tolist", "numpy", "array", "dlpack", "bool", "int", "float", "complex", "index", "contains"),
    *("equal", "allclose", "is_nonzero"),
}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_SYNONYMS = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "isub": "sub", "concat": "cat"}
_IGNORED_ARGUMENTS = {"inplace", "_stacklevel", "device"}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def trace_of(model: torch.nn.Module, inputs: torch.Tensor, scores: Callable[[Any, bool], torch.Tensor]) -> Trace:
    """Run the model in both modes, which may change it. `scores` picks from its outputs in a mode."""
    libraries = versions_of({"torch", *(type(layer).__module__ for layer in model.modules())})
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        return Trace(libraries)
    recorder, digests = _Recorder(model.state_dict(keep_vars=True)), []
    # Only a process that may have used `torch.compile` pays for the import.
    eagerly = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    try:
        with _fixed_generators() as has_drawn, eagerly, torch.enable_grad():
            for is_training in False, True:
                model.train(is_training)
                recorder.name(batch := inputs.clone(), "inputs")
                with recorder:
                    outputs = model(batch)
                digests.append(recorder.digest_of(scores(outputs, is_training)))
            is_random = has_drawn()
    except Exception:  # It runs on real batches, but not on this one, or a part of it runs outside Python.
        return Trace(libraries)
    has_generator = any(isinstance(value, _GENERATORS) for layer in model.modules() for value in vars(layer).values())
    return Trace(libraries, _digest(digests), varies=recorder.reads_values or is_random or has_generator)


@contextmanager
def _fixed_generators() -> Iterator[Callable[[], bool]]:
    """Seed the global generators, and put them back afterwards. Yields whether Python's or NumPy's was drawn on."""
    before = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    untouched = random.Random(0).random(), np.random.RandomState(0).random()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield lambda: (random.random(), np.random.random()) != untouched
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


class _Recorder(TorchFunctionMode):
    """While entered, gives each tensor a digest of how it was computed. What leads to no score thus does not count."""

    #: Whether a tensor's values have reached Python or a shape, so that other values may give other operations.
    reads_values = False

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        # Each tensor is held, so that no other gets its id.
        self._known: dict[int, tuple[torch.Tensor, str]] = {}
        for name, tensor in state.items():
            self.name(tensor, name)

    def name(self, tensor: torch.Tensor, digest: str) -> None:
        self._known[id(tensor)] = tensor, digest

    def digest_of(self, tensor: torch.Tensor) -> str:
        if known := self._known.get(id(tensor)):
            return known[1]
        if tensor.grad_fn is not None:
            raise LookupError("it was computed out of sight, as by TorchScript")
        return f"constant {list(tensor.shape)}"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        spelled = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        name = spelled.strip("_").removeprefix("special_")
        made = [args[0]] if name == "setitem" else list(_tensors_in(result))
        self.reads_values |= _is_shaped_by_values(name, args) if made else name in _READ_VALUES
        if made:
            operation = self._operation(_SYNONYMS.get(name, name), args, kwargs, made[0])
            is_written = args and made[0] is args[0] and operation != self.digest_of(made[0])
            if is_written and (base := made[0]._base) is not None:
                self.name(base, _digest([self.digest_of(base), operation]))
            for place, tensor in enumerate(made):
                self.name(tensor, _digest([operation, place]) if place else operation)
        return result

    def _operation(self, name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> str:
        """Digest one call, alike for the usual ways to spell it: as a layer, a function or a method, or in place."""
        if args and isinstance(first := args[0], torch.Tensor):
            is_idle = name.startswith("dropout") and not (kwargs.get("training", True) and kwargs.get("p", 1))
            is_kept = name in _KEEP_VALUES and first.is_floating_point() == result.is_floating_point()
            if is_idle or is_kept or (name in _RESHAPES and first.shape == result.shape):
                return self.digest_of(first)
            if name in _RESHAPES:
                return _digest(["reshape", self.digest_of(first), list(result.shape)])
        named = [kwargs[key] for key in sorted(kwargs.keys() - _IGNORED_ARGUMENTS) if kwargs[key] is not None]
        arguments = [self._plain(value) for value in (*args, *named)]
        return _digest([name, sorted(arguments, key=str) if name in ("add", "mul") else arguments])

    def _plain(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.digest_of(value)
        if isinstance(value, slice):
            return ["slice", *map(self._plain, (value.start, value.stop, value.step))]
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if isinstance(value, Real):
            return f"{float(value):.6g}"  # The last digits of a computed constant may depend on the machine.
        return str(value) if isinstance(value, str | torch.dtype) else type(value).__name__


def _is_shaped_by_values(name: str, args: Any) -> bool:
    has_mask = name == "getitem" and any(index.dtype == torch.bool for index in _tensors_in(args[1]))
    return has_mask or name in _SHAPED_BY_VALUES or (name == "where" and len(args) == 1)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
