"""How much a run will write, and whether that fits."""

import math
import shutil

import numpy as np
from rich.filesize import decimal

from fedwitness.chaincode.records import Tensor

from ..errors import BadSetting
from ..runs.folder import RunFolder
from ..scenarios.schema import Scenario

_DISK_BLOCK = 4096
# Measured, and rounded up: a record with its share of the global record, of the journal and of the report.
_BYTES_OF_A_RECORD = {"embedded": 5_000, "fabric": 40_000}
# Its key, its folders and its address.
_BYTES_OF_A_CLIENT = 5 * _DISK_BLOCK
_BYTES_AT_ANY_RATE = {"embedded": 10**7, "fabric": 2 * 10**8}


def estimate(scenario: Scenario, tensors: list[Tensor], rounds_done: int) -> int:
    """The bytes that it has yet to write, if it runs every round."""
    values = sum(math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize + 200 for tensor in tensors)
    model, in_a_round = (values // _DISK_BLOCK + 1) * _DISK_BLOCK, scenario.cohort_size + 1
    rounds = scenario.rounds - rounds_done
    kept = rounds if scenario.keep_models == "all" else min(rounds, max(0, scenario.keep_models + 1 - rounds_done))
    captured = 2.2 * model * scenario.cohort_size * rounds if scenario.network.pcap else 0
    joins, ledger = 0 if rounds_done else scenario.clients.count, scenario.ledger.name
    return int(
        model * (kept * in_a_round + min(in_a_round, 16))  # The second term is for transfers under way.
        + captured
        + _BYTES_OF_A_RECORD[ledger] * (rounds * in_a_round + joins)
        + _BYTES_OF_A_CLIENT * joins
        + _BYTES_AT_ANY_RATE[ledger]
    )


def require_room(needed: int, folder: RunFolder) -> None:
    if needed > (free := shutil.disk_usage(folder.path).free):
        raise BadSetting(
            "",
            f"the run would write about {decimal(needed)}, and the disk of {folder.path} has {decimal(free)} free. "
            "Make room, or start it with fewer rounds, with another --out, or with keep_models: 10.",
        )
