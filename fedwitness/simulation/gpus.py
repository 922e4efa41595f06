"""Spreads a run's processes over the visible GPUs. The launcher itself must not start CUDA, which no fork survives."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from ..errors import BadSetting

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def usable_gpus() -> list[str]:
    """Return the visible GPUs of the first one's kind, as CUDA_VISIBLE_DEVICES names them.

    Another kind may round differently, and the model would then depend on which worker trained a client.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as probe:
        kinds = probe.submit(_kinds).result()
    names = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else list(map(str, range(len(kinds))))
    return [name.strip() for name, kind in zip(names, kinds, strict=False) if kind == kinds[0]]


def use_gpu(gpus: list[str], index: int) -> None:
    """Make one of `gpus` the only one of this process, which must not have started CUDA yet."""
    if gpus:
        os.environ[_VISIBLE] = gpus[index % len(gpus)]


def require_cuda_unstarted() -> None:
    """Raise `BadSetting` if this process has started CUDA."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        raise BadSetting(
            "device",
            "a plug-in started CUDA while it was loaded, and the run's processes cannot use CUDA after that. "
            "Move calls such as .cuda() and torch.cuda.get_device_name() into the function that builds the model.",
        )


def _kinds() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
