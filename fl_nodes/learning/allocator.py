"""Has glibc's allocator keep a batch's memory for the next batch."""

import ctypes
import os
import platform
from functools import cache

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Larger blocks, such as a large model's tensors, still go back to the kernel as soon as they are freed.
_LARGEST_KEPT_BLOCK = 64 * 2**20
_MOST_KEPT_FREE = 128 * 2**20


@cache
def keep_freed_memory() -> None:
    """Fix the allocator's thresholds for this process, unless the environment tunes it or it is not glibc's.

    By default they follow the blocks freed so far, and a batch's activations may go back to the kernel after every
    batch. Each of their pages then costs a fault and is cleared again.
    """
    is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    # An older glibc accepts only half of it. Set alone, the second threshold would pin the first where it is.
    if any(mallopt(_M_MMAP_THRESHOLD, size) for size in (_LARGEST_KEPT_BLOCK, _LARGEST_KEPT_BLOCK // 2)):
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_FREE)
