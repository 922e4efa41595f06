"""Lets the command `explore` take only the CPU time that a run leaves."""

import os
import threading
from contextlib import suppress
from pathlib import Path


def move_to_own_session() -> None:
    """Go on in a child process with a session of its own. The parent waits for it, and it ends with the parent.

    Linux shares CPU time equally between sessions, so a priority counts for nothing against a run in another terminal
    unless it is that of a whole session.
    """
    lifeline, held = os.pipe()
    if child := os.fork():
        code = 0
        with suppress(KeyboardInterrupt):
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)
    os.close(held)
    os.setsid()

    def end_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()


def lower_priority() -> None:
    """Give all threads of this process, and its session, the lowest priority. Call `move_to_own_session` first."""
    assert os.getsid(0) == os.getpid(), "other programs share this session"
    os.setpriority(os.PRIO_PGRP, 0, 19)
    with suppress(OSError):  # Only Linux has this file, and only where it schedules by session.
        Path("/proc/self/autogroup").write_text("19", "ascii")
