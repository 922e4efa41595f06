"""Budgets a process's limit on open files, since every connection takes one."""

import resource
from contextlib import suppress

_SPARE = 64


def raise_file_limit() -> None:
    """Raise this process's soft limit on open files as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def share_of_files(share: float, at_most: int) -> int:
    """Return how many files make up `share` of this process's limit, up to `at_most`."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return at_most if limit == resource.RLIM_INFINITY else max(2, min(at_most, int(share * (limit - _SPARE))))
