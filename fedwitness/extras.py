"""Optional dependencies."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import InputError

_MODULES = {
    "fabric": {"fabric_protos", "grpc", "google"},
    "docker": {"docker"},
    "evm": {"web3", "eth_account", "eth_utils", "rlp"},
    "packets": {"netfilterqueue", "scapy"},
    "keras": {"keras", "tensorflow"},
    "lora": {"peft", "transformers"},
    "onnx": {"onnx", "onnxruntime", "tf2onnx"},
    "ray": {"ray"},
    "flower": {"flwr"},
    "tensorboard": {"tensorboardX"},
    "mlflow": {"mlflow", "sqlalchemy", "alembic"},
}


def install_hint(error: BaseException) -> str:
    """If the error is that an extra is missing, return a sentence that says how to install it."""
    module = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    return next((f". {_advice(extra)}" for extra, modules in _MODULES.items() if module in modules), "")


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failed import of the extra into an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _MODULES[extra]:
            raise
        raise InputError(_advice(extra)) from None


def _advice(extra: str) -> str:
    commands = f'`scripts/setup {extra}` or `pip install ".[{extra}]"`'
    first = " It is built with gcc and libnetfilter-queue-dev, so install those first." if extra == "packets" else ""
    if extra == "keras" and sys.version_info >= (3, 14):
        first = " On this Python it has no TensorFlow, so also set KERAS_BACKEND=torch."
    return f'This needs the extra "{extra}". In a clone of fedwitness, run {commands}.{first}'
