"""A Python process that imports a program's modules once, and then forks a copy of itself for each run of it.

`warm.py` starts it with a listening socket, that socket's path, and the modules. It ends with the session.
"""

import ctypes
import fcntl
import gc
import importlib.util
import json
import os
import runpy
import select
import socket
import sys
from contextlib import suppress


def serve(listener, folder):
    """Returns only in a forked process, with the request that it is to run and that request's open files."""
    with listener, open(os.path.join(folder, "session")) as session:
        while not has_ended(session):
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if select.select([listener], [], [], 0.5)[0]:
                with listener.accept()[0] as client:
                    if not os.fork():
                        return fork_and_report(client)
    os._exit(0)


def has_ended(session):
    try:
        fcntl.flock(session, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def fork_and_report(client):
    """Forks the program's process, and tells the client its exit code. The client is not its parent, so cannot wait."""
    _, descriptors, _, _ = socket.recv_fds(client, 1, 64)
    with client.makefile("rb") as lines:
        request = json.loads(lines.readline())
    if not (child := os.fork()):
        os.setsid()
        client.sendall(b"%d\n" % os.getpid())
        return request, descriptors
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def join_network(namespace):
    is_another = not os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/net"))
    if is_another and ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "cannot join the client's network namespace")
    os.close(namespace)


def become(request, descriptors):
    """Takes on the files, folder and environment that a new process would have had."""
    numbers = request["descriptors"]
    aside = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(aside, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    importlib.invalidate_caches()
    # With the server's seeds, code that forgot to seed these would repeat, and pass the tests of repeatability.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def run(program):
    """Runs what follows the interpreter's flags on a command line."""
    if program[0] == "-c":
        sys.argv = ["-c", *program[2:]]
        exec(program[1], {"__name__": "__main__"})
    elif program[0] == "-m":
        sys.argv = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = program
        sys.path.insert(0, os.path.dirname(program[0]))
        runpy.run_path(program[0], run_name="__main__")


def main():
    listener, address, *modules = sys.argv[1:]
    if os.fork():
        return  # The client that started it need not stay to reap it.
    with open(f"{address}.log", "w") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    # By its path, since the tests are not on the product's import path.
    spec = importlib.util.spec_from_file_location("warm", os.path.join(os.path.dirname(__file__), "warm.py"))
    spec.loader.exec_module(warm := importlib.util.module_from_spec(spec))
    warm.use_for_children()
    gc.freeze()
    gc.enable()
    request, (network, *descriptors) = serve(socket.socket(fileno=int(listener)), os.path.dirname(address))
    join_network(network)
    become(request, descriptors)
    run(request["program"])


if __name__ == "__main__":
    main()
