"""Describes how this process computes, so that an auditor can tell whether a replay must give a client's very bits."""

import hashlib
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from fedwitness import fl_nodes
from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import LARGEST_TRIAL_BATCH, Engine, Hyperparameters
from fedwitness.fl_nodes.model_file import digest_of_weights
from fedwitness.fl_nodes.weights import Weights, first_non_finite, is_float, numpy_dtype

from ..version import __version__

#: Where a platform cannot say what it is. No difference is then a proof.
UNKNOWN = "unknown"
CALIBRATION, THREADS = "calibration", "threads"

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "model name", "cache size", "CPU implementer", "CPU part")
_VECTOR_FLAG = re.compile(r"s?sse|avx|fma|amx|f16c|asimd|sve|bf16|i8mm")
_KERNEL_SETTING = re.compile(
    r"ATEN_CPU|(ONE)?DNNL?_(?!VERBOSE)|MKL_(CBWR|ENABLE|DEBUG)|OPENBLAS_CORETYPE|NPY_\w+_CPU_FEATURES|GLIBC_TUNABLES"
    r"|TF_ENABLE_ONEDNN|NVIDIA_TF32|TORCH_ALLOW_TF32"
)
# A prime, so that the made-up weights do not repeat along a row.
_PATTERN_LENGTH = 4099


def describe_platform(engine: Engine, calibration: str, own_packages: Collection[str] | None) -> dict[str, str]:
    """Name all that the last bits of training depend on. `own_packages` are what a user's code imports, if any runs."""
    described = {
        "fedwitness": f"{__version__} ({_source_digest()[:16]})",
        "Python": platform.python_version(),
        "numpy": np.__version__,
        "C library": " ".join(platform.libc_ver()) if sys.platform == "linux" else platform.mac_ver()[0],
        "CPU": _cpu(),
        "settings": " ".join(f"{k}={v}" for k, v in sorted(os.environ.items()) if _KERNEL_SETTING.match(k)) or "none",
        **engine.arithmetic(),
    }
    if own_packages is not None:  # Our own code sums on one thread, whatever a library would allow.
        described[THREADS] = str(max((pool["num_threads"] for pool in threadpool_info()), default=1))
        versions = ((name, getattr(sys.modules.get(name), "__version__", None)) for name in sorted(own_packages))
        described = {name: str(version) for name, version in versions if version} | described
    return described | {CALIBRATION: calibration}


def calibrate(engine: Engine, tensors: list[Tensor], data: DataSet, settings: Hyperparameters) -> str:
    """Train two steps from made-up weights on made-up samples, and return a digest of the result.

    It shows differences that no name does. It uses no sample of `data`, and leaves other weights in the engine.
    """
    size = min(settings.batch_size, LARGEST_TRIAL_BATCH)
    samples = made_up_samples(data, 2 * size)
    try:
        with np.errstate(all="ignore"):
            engine.set_parameters(_made_up_weights(tensors, engine.view_parameters()))
            engine.train(samples, replace(settings, epochs=1, steps=None, batch_size=size), np.random.default_rng(0))
            loss, trained = engine.evaluate(samples[:size]).loss, engine.view_parameters()
    except Exception:  # A user's model need not take such inputs.
        return UNKNOWN
    if first_non_finite(trained):
        return UNKNOWN
    return hashlib.sha256(f"{digest_of_weights(trained)} {loss!r}".encode()).hexdigest()


def made_up_samples(data: DataSet, count: int) -> Samples:
    """Return samples of the data's form. A model gets tokens, or values from 0 to 1."""
    random, shape = np.random.RandomState(0), (count, *data.input_shape)
    if data.vocabulary:
        x = random.randint(len(data.vocabulary), size=shape)
    else:
        mean, std = (np.reshape(values, (-1,) + (1,) * (len(shape) - 2)) for values in (data.mean, data.std))
        x = np.asarray(mean + std * random.random_sample(shape), np.float32)
    match data.targets:
        case "classes":
            return Samples(x, np.arange(count) % data.classes)
        case "numbers":
            return Samples(x, data.target_mean + data.target_std * random.standard_normal((count, data.classes)))
        case "labels":
            return Samples(x, random.randint(2, size=(count, data.classes)).astype(np.float32))
        case "tokens":
            return Samples(x, random.randint(data.classes, size=shape))
    raise ValueError("no samples can be made up for an app that keeps its data to itself")


def _made_up_weights(tensors: list[Tensor], own: Weights) -> Weights:
    """The first weights would not do: under `start_from`, an auditor builds the model with others."""
    pattern, weights = np.random.RandomState(0).uniform(-1, 1, _PATTERN_LENGTH), {}
    for tensor in tensors:
        dtype, scale = numpy_dtype(tensor.dtype), max(1, math.prod(tensor.shape[1:])) ** -0.5
        if not tensor.buffer:
            weights[tensor.name] = np.resize((scale * pattern).astype(dtype), tensor.shape)
        elif tensor.nonnegative or is_float(dtype):
            weights[tensor.name] = np.ones(tensor.shape, dtype)
        else:  # Places or a mask, which the model may rely on.
            weights[tensor.name] = own[tensor.name].copy()
    return weights


@cache
def _source_digest() -> str:
    """Hash the nodes' code, which may change between two releases."""
    digest = hashlib.sha256()
    for folder, inner, files in os.walk(Path(fl_nodes.__file__).parent):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


@cache
def _cpu() -> str:
    if sys.platform == "darwin":
        asked = subprocess.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True)
        return asked.stdout.strip() or UNKNOWN
    fields = {}
    with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        for line in iter(lambda: file.readline().strip(), ""):  # Of the first processor.
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    flags = filter(_VECTOR_FLAG.match, fields.get("flags", fields.get("Features", "")).split())
    names = [fields[name] for name in _CPU_FIELDS if name in fields]
    return f"{', '.join(names)}: {' '.join(sorted(flags))}" if names else UNKNOWN
