"""Starts the product's processes by forking a server that has done their imports, which are most of a small run's cost.

Each is still a real process that runs the real code, with its own files, environment and process group. But it is not
its caller's child, and does not have its caller's limits. A test of those, or of what a new interpreter does, starts
`COMMAND` with `subprocess`, or is marked `cold`. `pytest --cold` turns all of this off.
"""

import fcntl
import hashlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# The variable that names the folder of the servers' sockets. Without it, every process is a new interpreter.
FOLDER = "WARM_SERVERS"
SERVER = Path(__file__).with_name("warm_server.py")
NETWORK = Path("/proc/thread-self/ns/net")

RUNNER = ["fedwitness.simulation.runner", "fedwitness.reporting.run_page"]
COMMAND_MODULES = ["fedwitness.terminal.cli", "fedwitness.sweeps.jobs", *RUNNER]
ENGINE = ["fedwitness.fl_nodes.learning.torch_engine"]
LAUNCHER_MODULES = ["fedwitness.simulation.launcher", *ENGINE]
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
    """As `subprocess.Popen`, without pipes. `command` is a Python script, or the interpreter, with its arguments."""
    if not (folder := os.environ.get(FOLDER)) or Path(folder, "session").read_text() != _namespaces():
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
    """Makes the product, as far as it is imported, start its launchers and the runs of its sweeps in this way."""

    def start_launcher(command, **options):
        return popen(command, LAUNCHER_MODULES, **options)

    def run_job(command, stdout, text, **options):
        return run(command, RUNNER, stderr=2, **options)

    if launcher_process := sys.modules.get("fedwitness.simulation.launcher_process"):
        launcher_process.subprocess = SimpleNamespace(Popen=start_launcher)
    if jobs := sys.modules.get("fedwitness.sweeps.jobs"):
        jobs.subprocess = SimpleNamespace(run=run_job, PIPE=subprocess.PIPE)


class Process:
    """A process that a server forked, with the methods of `subprocess.Popen`. It always leads a new session."""

    def __init__(
        self, command, modules, *, stdin=0, stdout=1, stderr=2, pass_fds=(), cwd=None, env=None, start_new_session=True
    ):
        self.args, self.returncode = command, None
        program, flags = command[1:] if command[0] == sys.executable else command, []
        while program[0] in ("-P", "-u"):
            flags, program = [*flags, program[0]], program[1:]
        env = dict(os.environ if env is None else env)
        request = {"program": program, "cwd": os.path.abspath(cwd or "."), "env": env}
        streams = [stream if isinstance(stream, int) else stream.fileno() for stream in (stdin, stdout, stderr)]
        address = _server_for(flags, modules, env)
        network = os.open(NETWORK, os.O_RDONLY)
        try:
            with socket.socket(socket.AF_UNIX) as server:
                server.connect(str(address))
                socket.send_fds(server, [b"."], [network, *streams, *pass_fds])
                server.sendall(json.dumps(request | {"descriptors": [0, 1, 2, *pass_fds]}).encode() + b"\n")
                self._replies = server.makefile("rb", buffering=0)
            self.pid = int(self._replies.readline())
        except (ConnectionError, ValueError) as error:
            raise RuntimeError(f"the server failed:\n{address.with_suffix('.log').read_text()}") from error
        finally:
            os.close(network)

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            replies = select.poll()
            replies.register(self._replies, select.POLLIN)
            if not replies.poll(timeout and 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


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
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        command = [sys.executable, "-P", *flags, SERVER, str(listener.fileno()), address, *modules]
        # On pipes, since Python decides only once, as it starts, whether its standard streams can seek.
        streams = {"input": b"", "capture_output": True}
        subprocess.run(command, env=env, pass_fds=[listener.fileno()], start_new_session=True, check=True, **streams)
