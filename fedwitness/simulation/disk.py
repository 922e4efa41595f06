"""Estimates how much a run will write, and checks that the disk has room for it."""

import math
import shutil
from collections.abc import Sequence

from rich.filesize import decimal

from fedwitness.chaincode.records import ModelSpec, Payloads, Tensor
from fedwitness.fl_nodes.weights import numpy_dtype

from ..errors import BadSetting
from ..runs.folder import RunFolder
from ..scenarios.schema import Scenario

_DISK_BLOCK = 4096
_HEADER_OF_A_TENSOR = 200
_TRANSFERS_AT_ONCE = 16
_PCAP_OVERHEAD = 1.1
# Measured, and rounded up: a record with its share of the global record, of the journal and of the report.
_BYTES_OF_A_RECORD = {"embedded": 5_000, "fabric": 40_000}
# Its key, its folders and its address.
_BYTES_OF_A_CLIENT = 5 * _DISK_BLOCK
_BYTES_OF_ANY_RUN = {"embedded": 10**7, "fabric": 2 * 10**8}


def estimate(
    scenario: Scenario, model: ModelSpec, payloads: Payloads | None, rounds_done: int, *, has_client_state: bool = False
) -> int:
    """Return the bytes that the run has yet to write, if it runs every round.

    With `has_client_state`, the algorithm keeps a model's worth on each client, as SCAFFOLD does.
    """
    model_file = _file_size(model.tensors)
    from_server, from_client = (_file_size(payloads.server), _file_size(payloads.client)) if payloads else (0, 0)
    clients, rounds = scenario.cohort_size, scenario.rounds - rounds_done
    # A client stores its state from before the round too, in case the server does not use its update.
    client_state = 2 * model_file if has_client_state else 0
    round_files = model_file + from_server + clients * (model_file + from_client + client_state)
    kept = rounds if scenario.keep_models == "all" else min(rounds, max(0, scenario.keep_models + 1 - rounds_done))
    under_way = min(clients + 1, _TRANSFERS_AT_ONCE) * (model_file + max(from_server, from_client))
    frozen = model.frozen.size if model.frozen and not rounds_done else 0
    transferred = rounds * clients * (2 * model_file + from_server + from_client)
    joins, ledger = 0 if rounds_done else scenario.clients.count, scenario.ledger.name
    return int(
        kept * round_files
        + under_way
        + frozen
        + min(joins, (rounds - kept) * clients) * client_state  # Each client's last state outlasts its round.
        + (_PCAP_OVERHEAD * transferred if scenario.network.pcap else 0)
        + _BYTES_OF_A_RECORD[ledger] * (rounds * (clients + 1) + joins)
        + _BYTES_OF_A_CLIENT * joins
        + _BYTES_OF_ANY_RUN[ledger]
    )


def _file_size(tensors: Sequence[Tensor]) -> int:
    """Return the room that a file of these tensors takes. Without tensors there is no file."""
    size = sum(math.prod(tensor.shape) * numpy_dtype(tensor.dtype).itemsize + _HEADER_OF_A_TENSOR for tensor in tensors)
    return (size // _DISK_BLOCK + 1) * _DISK_BLOCK if tensors else 0


def require_room(needed: int, folder: RunFolder) -> None:
    """Raise `BadSetting` unless the folder's disk has `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder.path).free):
        raise BadSetting(
            "",
            f"the run would write about {decimal(needed)}, and the disk of {folder.path} has {decimal(free)} free. "
            "Make room, or start it with fewer rounds, with another --out, or with keep_models: 10.",
        )
