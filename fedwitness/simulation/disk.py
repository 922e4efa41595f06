"""Estimates how much a run will write, and checks that the disk has room for it."""

import math
import shutil
from collections.abc import Sequence

from rich.filesize import decimal

from fedwitness.chaincode.records import ModelSpec, Payloads, Tensor
from fedwitness.fl_nodes.algorithms.secure.encoding import FIGURES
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
# A secure round with no retry has this many records of each client and of each group.
_RECORDS_OF_A_SUM = 4
# What each guardian's share adds to a confirmation, in records.
_SHARE_OF_A_RECORD = 0.1
# Its key, its folders and its address.
_BYTES_OF_A_CLIENT = 5 * _DISK_BLOCK
_BYTES_OF_ANY_RUN = {"embedded": 10**7, "fabric": 2 * 10**8}


def estimate(
    scenario: Scenario, model: ModelSpec, payloads: Payloads | None, rounds_done: int, *, has_client_state: bool = False
) -> int:
    """Return the bytes that the run has yet to write, if it runs every round and no secure sum needs a second attempt.

    With `has_client_state`, the algorithm keeps a model's worth on each client, as SCAFFOLD does.
    """
    model_file = _file_size(model.tensors)
    from_server, from_client = (_file_size(payloads.server), _file_size(payloads.client)) if payloads else (0, 0)
    upload, sums, records, client_folder = model_file, 0, 1.0, _BYTES_OF_A_CLIENT
    clients, rounds = scenario.cohort_size, scenario.rounds - rounds_done
    # A client stores its state from before the round too, in case the server does not use its update.
    client_state = 2 * model_file if has_client_state else 0
    if secure := scenario.secure_aggregation:
        words, groups = _words_of_a_vector(model), secure.groups
        upload, sums = _in_blocks(4 * words + _HEADER_OF_A_TENSOR), groups * _in_blocks(8 * words + _HEADER_OF_A_TENSOR)
        floor = max(secure.min_clients, scenario.server.min_clients if groups == 1 else 0)
        guardians = min(2 * floor, -(-clients // groups))
        records = _RECORDS_OF_A_SUM * (1 + groups / clients) + guardians * _SHARE_OF_A_RECORD
        client_folder += 2 * _DISK_BLOCK  # For its secret of the round.
    round_files = model_file + from_server + sums + clients * (upload + from_client + client_state)
    kept = rounds if scenario.keep_models == "all" else min(rounds, max(0, scenario.keep_models + 1 - rounds_done))
    under_way = min(clients + 1, _TRANSFERS_AT_ONCE) * (max(model_file, upload) + max(from_server, from_client))
    frozen = model.frozen.size if model.frozen and not rounds_done else 0
    transferred = rounds * clients * (model_file + upload + from_server + from_client)
    joins, ledger = 0 if rounds_done else scenario.clients.count, scenario.ledger.name
    return int(
        kept * round_files
        + under_way
        + frozen
        + min(joins, (rounds - kept) * clients) * client_state  # Each client's last state outlasts its round.
        + (_PCAP_OVERHEAD * transferred if scenario.network.pcap else 0)
        + _BYTES_OF_A_RECORD[ledger] * (rounds * (clients * records + 1) + joins)
        + client_folder * joins
        + _BYTES_OF_ANY_RUN[ledger]
    )


def _file_size(tensors: Sequence[Tensor]) -> int:
    """Return the room that a file of these tensors takes. Without tensors there is no file."""
    size = sum(math.prod(tensor.shape) * numpy_dtype(tensor.dtype).itemsize + _HEADER_OF_A_TENSOR for tensor in tensors)
    return _in_blocks(size) if tensors else 0


def _in_blocks(size: int) -> int:
    return (size // _DISK_BLOCK + 1) * _DISK_BLOCK


def _words_of_a_vector(model: ModelSpec) -> int:
    """Return the length of a masked vector, which has two 32-bit words for each figure and each value of a buffer."""
    return 2 * len(FIGURES) + sum(math.prod(tensor.shape) * (1 + tensor.buffer) for tensor in model.tensors)


def require_room(needed: int, folder: RunFolder) -> None:
    """Raise `BadSetting` unless the folder's disk has `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder.path).free):
        raise BadSetting(
            "",
            f"the run would write about {decimal(needed)}, and the disk of {folder.path} has {decimal(free)} free. "
            "Make room, or start it with fewer rounds, with another --out, or with keep_models: 10.",
        )
