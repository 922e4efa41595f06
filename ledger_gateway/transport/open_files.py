"""Every connection is an open file, and a process may have only so many."""

import resource
from contextlib import suppress

_SPARE = 64


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def share_of_files(share: float, at_most: int) -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return at_most if limit == resource.RLIM_INFINITY else max(2, min(at_most, int(share * (limit - _SPARE))))
