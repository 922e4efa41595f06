"""Starts processes by forking one that has done their imports. It has one thread, and runs no user's code.

`multiprocessing`'s fork server would not do: it cannot be given an environment, and imports the user's script again.
This module imports next to nothing, since a run's start waits for it.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import invalidate_caches

from ..errors import RunFailed

_MOST_DESCRIPTORS = 16


class ForkedProcess:
    """A process that a fork server started. It leads a session of its own, and is readable once it has ended."""

    def __init__(self, replies: socket.socket) -> None:
        self._replies = replies.makefile("rb", buffering=0)
        self.returncode: int | None = None
        try:
            self.pid = int(self._replies.readline())
        except BaseException:
            self._replies.close()
            raise

    def fileno(self) -> int:
        return self._replies.fileno()

    def poll(self) -> int | None:
        """Return the exit code, or None if it is still running."""
        return self.wait() if self.returncode is not None or is_readable(self.fileno(), 0) else None

    def wait(self) -> int:
        """Wait for the exit code. If the fork server has died and cannot tell it, that is 1."""
        if self.returncode is None:
            with self._replies:
                self.returncode = int(self._replies.readline() or 1)
        return self.returncode


@dataclass(frozen=True)
class ForkServer:
    """The socket on which a process `serve`s. Any number of threads and processes may share it."""

    requests: socket.socket

    def start(
        self,
        module: str,
        streams: Sequence[int],
        descriptors: Sequence[int],
        environment: Mapping[str, str],
        arguments: Sequence[str] = (),
        folder: str = ".",
    ) -> ForkedProcess:
        """Fork a process for `module`, with these three standard `streams`.

        Its `sys.argv` has the module, its own numbers for `descriptors`, and then `arguments`.
        """
        request = {"module": module, "arguments": arguments, "environment": dict(environment)}
        request["folder"] = os.path.abspath(folder)
        ours, theirs = socket.socketpair()
        try:
            with ours:
                with theirs:
                    socket.send_fds(self.requests, [b"."], [theirs.fileno(), *streams, *descriptors])
                ours.sendall(json.dumps(request).encode() + b"\n")
                return ForkedProcess(ours)
        except (ConnectionError, ValueError):
            raise RunFailed("the process that starts the runs has died; it may have run out of memory") from None


def serve(requests: socket.socket) -> str | None:
    """Fork a process for each request, and return its module's name in that process.

    In the server it returns None, when the socket is closed or sends an empty message.
    """
    gc.freeze()  # Or the collector would make each child copy the pages that it shares.
    (woken, waker), children = socket.socketpair(), dict[int, socket.socket]()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    (poll := select.poll()).register(requests, select.POLLIN)
    poll.register(woken, select.POLLIN)
    while True:
        if woken.fileno() in dict(poll.poll()):
            woken.recv(4096)
            _report_exits(children)
            continue
        message, descriptors, _, _ = socket.recv_fds(requests, 1, _MOST_DESCRIPTORS)
        if not message:
            return None
        replies = socket.socket(fileno=descriptors.pop(0))
        if not (child := os.fork()):
            break
        children[child] = replies
        for descriptor in descriptors:
            os.close(descriptor)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for sock in requests, woken, waker, *children.values():
        sock.close()
    return _set_up(replies, descriptors)


def is_readable(descriptor: int, seconds: float) -> bool:
    """Whether a pipe or socket has data or is closed, after waiting at most that long for it."""
    (poll := select.poll()).register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def _report_exits(children: dict[int, socket.socket]) -> None:
    for child in list(children):
        if (ending := os.waitpid(child, os.WNOHANG))[0]:
            with children.pop(child) as replies, suppress(ConnectionError):
                replies.sendall(b"%d\n" % os.waitstatus_to_exitcode(ending[1]))


def _set_up(replies: socket.socket, descriptors: list[int]) -> str:
    """Give this fork what a new process would have. Only the fork reads the request, which may hold secrets."""
    os.setsid()
    try:
        with replies.makefile("rb") as lines:
            request = json.loads(lines.readline())
        replies.sendall(b"%d\n" % os.getpid())
    except (ConnectionError, ValueError):  # The caller was interrupted.
        os._exit(1)
    replies.detach()  # It stays open, so that the server's death is not taken for this process's.
    for number, stream in enumerate(descriptors[:3]):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = [request["module"], *map(str, descriptors[3:]), *request["arguments"]]
    invalidate_caches()
    # Or code that does not seed them would draw the same numbers in every fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    return str(request["module"])
