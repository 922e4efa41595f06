"""Sets up the allocators so that one batch's memory serves the next."""

import ctypes
import os
import platform
from functools import cache
from pathlib import Path

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Larger blocks go back to the kernel as soon as they are freed. Kept, they would pile up: glibc caches the scraps that
# it cuts off an aligned block, and without those the block is too small for the next one.
_LARGEST_KEPT_BLOCK = 8 * 2**20
_MOST_KEPT_FREE = 128 * 2**20


@cache
def tune_allocators() -> None:
    """Set up this process. What the environment sets is left as it is."""
    # Tensors of 2 MiB or more then get huge pages, and an alignment whose gaps glibc can join again. PyTorch reads
    # this as it makes its first tensor.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """Fix glibc's thresholds.

    By default they follow the blocks freed so far, and a batch's activations may go back to the kernel after every
    batch. Each of their pages then costs a fault and is cleared again.
    """
    is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Set alone, the second threshold would pin the first where it is.
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_FREE)
