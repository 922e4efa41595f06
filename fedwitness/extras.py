"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import InputError

_MODULES = {"fabric": {"fabric_protos", "grpc", "google"}, "evm": {"web3", "eth_account", "eth_utils", "rlp"}}


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around an import: if the extra is missing, the error is the line that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _MODULES[extra]:
            raise
        raise InputError(
            f'this needs the extra "{extra}". In a clone of fedwitness, run `scripts/setup {extra}` '
            f'or `pip install ".[{extra}]"`.'
        ) from None
