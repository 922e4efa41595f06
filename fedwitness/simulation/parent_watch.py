"""Ends a process when its parent ends, even a parent that was killed. Each watches a pipe or socket from its parent."""

import fcntl
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from .heartbeats import BEAT_SECONDS

#: How long a process gets to end by itself.
GRACE_SECONDS = 3.0


def end_with_runner(sock: int) -> None:
    """End the launcher when that socket closes. The kernel signals this, since a process that forks has no threads."""

    def check(*_: object) -> None:
        if select.select([sock], [], [], 0)[0]:
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # No role runs yet, but a model's trial may.
                os.killpg(0, signal.SIGKILL)
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGIO, check)
    fcntl.fcntl(sock, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sock, fcntl.F_SETFL, fcntl.fcntl(sock, fcntl.F_GETFL) | os.O_ASYNC)
    check()  # It may have closed already.


def end_with_launcher(pipe: int, beat: Callable[[], None]) -> None:
    """End a role's process when that pipe closes. Until then, a thread calls `beat` every `BEAT_SECONDS`."""

    def watch() -> None:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        while not poll.poll(1000 * BEAT_SECONDS):
            beat()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(2 * GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
