"""Network namespaces with no name. Only descriptors hold them, so they end with the last process that has one."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

_NEW_USER, _NEW_NET = 0x10000000, 0x40000000


class NamespaceError(Exception):
    """This machine cannot do what a network of namespaces needs."""


def find_program(name: str) -> str:
    """Return the path of a network tool such as `ip`. Raises `NamespaceError` if it is not installed."""
    # A user's PATH often lacks the folders that these are in.
    if path := shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])):
        return path
    raise NamespaceError(f"the program {name} is not installed. On Debian: apt-get install iproute2 iptables")


def gain_namespace_rights() -> None:
    """Get the right to make network namespaces: if need be, become root of a new user namespace.

    That gives no rights outside it. Call it before the process has a second thread.
    """
    if (child := os.fork()) == 0:
        os._exit(ctypes.CDLL(None).unshare(_NEW_NET) != 0)
    if os.waitpid(child, 0)[1] == 0:
        return
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    try:
        _call("unshare", _NEW_USER)
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text, "ascii")
    except OSError as error:
        raise NamespaceError(f"this system lets only root make namespaces ({error.strerror})") from None


class Namespace:
    """A new network namespace. Work in it runs on a thread that has entered it, so none reaches the host's network."""

    def __init__(self) -> None:
        def create() -> int:
            _call("unshare", _NEW_NET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        try:
            self.descriptor = _on_own_thread(create)
        except OSError as error:
            raise NamespaceError(f"cannot make a network namespace ({error.strerror})") from None

    def enter(self) -> None:
        """Move the calling thread into the namespace, and so the threads that it starts later."""
        _call("setns", self.descriptor, _NEW_NET)

    def call(self, job: Callable[[], Result]) -> Result:
        """Run `job` in the namespace. A socket that it makes stays there, whoever uses it."""

        def inside() -> Result:
            self.enter()
            return job()

        return _on_own_thread(inside)

    def run(self, program: str, *options: str, script: str, shared: Sequence[int] = ()) -> None:
        """Run a program in the namespace, with `script` as its input and the descriptors `shared` left open."""
        # The older iptables locks a file, which by default is the host's.
        with tempfile.NamedTemporaryFile() as lock:
            done = self.call(
                lambda: subprocess.run(
                    [find_program(program), *options],
                    input=script,
                    capture_output=True,
                    text=True,
                    pass_fds=shared,
                    env=os.environ | {"XTABLES_LOCKFILE": lock.name},
                )
            )
        if done.returncode:
            raise NamespaceError(f"{program} failed in the run's namespace: {' '.join(done.stderr.split())}")

    def configure(self, settings: Mapping[str, int]) -> None:
        """Write kernel settings in the namespace. They are named by their path under /proc/sys/net/ipv4."""
        try:
            self.call(lambda: [Path("/proc/sys/net/ipv4", k).write_text(str(v), "ascii") for k, v in settings.items()])
        except OSError as error:
            raise NamespaceError(f"cannot set {error.filename} in the run's namespace ({error.strerror})") from None

    def close(self) -> None:
        os.close(self.descriptor)


def _on_own_thread(job: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(job).result()


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
