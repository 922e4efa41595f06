"""Runs `audit` in a child process, so that exit code 1 always means a proof and 0 a valid history.

Python exits with 1 on any uncaught error, and so do libraries: OpenBLAS when it is out of memory, click on a closed
pipe. No handler inside the process sees all of those. This module imports next to nothing, so that little can fail.
"""

import mmap
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

INVALID, INCOMPLETE = 1, 3

_NO_CODE = 255
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ProofFound(SystemExit):
    """The only way for the command to exit with `INVALID`."""

    def __init__(self) -> None:
        super().__init__(INVALID)


def run_in_child(command: Callable[[], None]) -> NoReturn:
    """Exit with the code that `command` chose, or with `INCOMPLETE` if it did not get to choose one."""
    try:
        (chosen := mmap.mmap(-1, 1))[0] = _NO_CODE
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # Until each process has its handlers.
        child = os.fork()
    except (OSError, MemoryError) as error:
        _complain(f"it could not start: {error!r}")
        sys.exit(INCOMPLETE)
    if not child:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
            chosen[0] = _exit_code(command)
        finally:
            os._exit(0)

    heard: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        heard.append(number)
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
    ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if chosen[0] != _NO_CODE:
        sys.exit(chosen[0])
    if heard:
        sys.exit(128 + signal.SIGINT)
    how = f"was killed by signal {-ending}" if ending < 0 else f"ended with code {ending}"
    _complain(f"its process {how}. It may have run out of memory")
    sys.exit(INCOMPLETE)


def _exit_code(command: Callable[[], None]) -> int:
    try:
        try:
            command()
        except ProofFound:
            return INVALID
        except SystemExit as ending:
            if sys.stdout:
                sys.stdout.flush()
            return INCOMPLETE if ending.code == INVALID else int(ending.code or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BaseException as error:
        _complain(f"{type(error).__name__}: {error}")
    return INCOMPLETE


def _complain(why: str) -> None:
    with suppress(OSError):
        plain = "".join(character if character.isprintable() else " " for character in why[:2000])
        os.write(2, f"Error: the audit failed, so it has no verdict: {plain}.\n".encode())
