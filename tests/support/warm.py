"""Starts the product's processes by forking a server that has done their imports, which are most of a small run's cost.

Each is still a real process that runs the real code, with its own files, environment and process group. But it is not
its caller's child, and does not have its caller's limits. A test of those, or of what a new interpreter does, starts
`COMMAND` with `subprocess`, or is marked `cold`. `pytest --cold` turns all of this off.
"""

import fcntl
import hashlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

from fedwitness.simulation.fork_server import ForkServer, is_readable

# The variable that names the folder of the servers' sockets. Without it, every process is a new interpreter.
FOLDER = "WARM_SERVERS"
SERVER = Path(__file__).with_name("warm_server.py")
NETWORK = Path("/proc/thread-self/ns/net")

COMMAND_MODULES = ["fedwitness.terminal.cli", "fedwitness.sweeps.jobs", "fedwitness.reporting.run_page"]
ENGINE = ["fedwitness.fl_nodes.learning.torch_engine"]
LAUNCHER = "fedwitness.simulation.launcher"
SILO_MODULES = ["fedwitness.terminal.cli", "fedwitness.deployment.roles", "dp_accounting", "torch._dynamo", *ENGINE]

# Variables that Python or a library reads as it starts. Each set of their values gets a server of its own.
READ_AT_START = ("PYTHON", "TORCH", "THREADS", "LANG", "LC_", "LD_", "HOME", "TMPDIR", "TERM", "COLOR", "COLUMNS")


@contextmanager
def session():
    """Lets this process and its children start servers, which end with the block or with this process."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "session").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(_namespaces(), end="", file=lock, flush=True)
        with mock.patch.dict(os.environ, {FOLDER: folder}):
            yield


def cold():
    """A block in which every process is a new interpreter."""
    return mock.patch.dict(os.environ, {FOLDER: ""})


def popen(command, modules=COMMAND_MODULES, **options):
    """As `subprocess.Popen`, without pipes. `command` is a Python script, with its arguments."""
    if not _is_on():
        return subprocess.Popen(command, **options)
    return Process([os.fspath(part) for part in command], modules, **options)


def run(command, modules=COMMAND_MODULES, timeout=None, **options):
    """As `subprocess.run` with `capture_output` and `text`."""
    (out, their_out), (errors, their_errors) = os.pipe(), os.pipe()
    with open(out) as out, open(errors) as errors, ThreadPoolExecutor(2) as readers:
        with open(their_out, "w"), open(their_errors, "w"):
            process = popen(command, modules, **{"stdout": their_out, "stderr": their_errors} | options)
        texts = [readers.submit(stream.read) for stream in (out, errors)]
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, code, *(text.result() for text in texts))


def use_for_children():
    """Makes the product start its launchers in this way, and keep no server of its own between two tests' runs."""
    from fedwitness.simulation import kept_server, launcher_process

    start = launcher_process._start

    def start_launcher(server, streams, descriptors, environment):
        if server or not _is_on():
            return start(server, streams, descriptors, environment)
        return _fork([LAUNCHER], ["-u"], [LAUNCHER, *ENGINE], streams, descriptors, environment)

    launcher_process._start, kept_server.reused_imports = start_launcher, nullcontext


class Process:
    """A command that a server forked, with the methods of `subprocess.Popen`. It always leads a new session."""

    def __init__(self, command, modules, *, stdin=0, stdout=1, stderr=2, cwd=None, env=None, start_new_session=True):
        self.args = command
        streams = [stream if isinstance(stream, int) else stream.fileno() for stream in (stdin, stdout, stderr)]
        self._process = _fork(command, [], modules, streams, [], os.environ if env is None else env, cwd or ".")
        self.pid, self.poll = self._process.pid, self._process.poll

    @property
    def returncode(self):
        return self._process.returncode

    def wait(self, timeout=None):
        if timeout is not None and self.returncode is None and not is_readable(self._process.fileno(), timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self._process.wait()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _is_on():
    return (folder := os.environ.get(FOLDER)) and Path(folder, "session").read_text() == _namespaces()


def _fork(command, flags, modules, streams, descriptors, env, cwd="."):
    address = _server_for(flags, modules, env)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        network = os.open(NETWORK, os.O_RDONLY)
        try:
            requests.connect(str(address))
            return ForkServer(requests).start(command[0], streams, [network, *descriptors], env, command[1:], cwd)
        except Exception as error:
            raise RuntimeError(f"the server failed:\n{address.with_suffix('.log').read_text()}") from error
        finally:
            os.close(network)


def _namespaces():
    """The calling thread's namespaces that a forked process does not join, which is all but the network's."""
    return " ".join(sorted(os.readlink(link) for link in NETWORK.parent.iterdir() if link != NETWORK))


def _server_for(flags, modules, env):
    """Returns the address of the server for such a process, and starts that server if this is its first use."""
    folder = Path(os.environ[FOLDER])
    settings = sorted((name, value) for name, value in env.items() if any(part in name for part in READ_AT_START))
    address = folder / hashlib.sha256(repr((flags, modules, settings)).encode()).hexdigest()[:12]
    with (folder / "starting").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not address.exists():
            _start_server(address, flags, modules, env)
    return address


def _start_server(address, flags, modules, env):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(address))
        command = [sys.executable, "-P", *flags, SERVER, str(listener.fileno()), address, *modules]
        # On pipes, since Python decides only once, as it starts, whether its standard streams can seek.
        streams = {"input": b"", "capture_output": True}
        subprocess.run(command, env=env, pass_fds=[listener.fileno()], start_new_session=True, check=True, **streams)
