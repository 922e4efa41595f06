"""Every random choice comes from (seed, round, node, purpose), never from the order of events."""

import hashlib
import random
import sys
import threading

import numpy as np

_this_thread = threading.local()


def derive(seed: int | str, round_id: int, node_id: str, purpose: str) -> bytes:
    return hashlib.sha256(f"{seed}/{round_id}/{node_id}/{purpose}".encode()).digest()


def generator(seed: int | str, round_id: int, node_id: str, purpose: str) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(derive(seed, round_id, node_id, purpose)))


def leave_libraries_alone() -> None:
    """Make `seed_libraries` do nothing on this thread, which replays built-in rules while another thread trains."""
    _this_thread.leaves_them = True


def seed_libraries(rng: np.random.Generator) -> None:
    """Pin the global generators, which dropout and users' code draw on."""
    seed = int(rng.integers(2**32))
    if getattr(_this_thread, "leaves_them", False):
        return
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)
