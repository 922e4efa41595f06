"""A fork server for the tests, whose forks run whole Python command lines.

`warm.py` starts it with the socket for requests, that socket's path, and the modules. It ends with the session.
"""

import ctypes
import fcntl
import gc
import importlib.util
import os
import runpy
import socket
import sys

from fedwitness.simulation.fork_server import serve


def end_with_session(address):
    with open(os.path.join(os.path.dirname(address), "session")) as session:
        (server := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).connect(address)
        fcntl.flock(session, fcntl.LOCK_SH)
        server.send(b"")


def join_network(namespace):
    is_another = not os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/net"))
    if is_another and ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "cannot join the client's network namespace")
    os.close(namespace)


def run(program):
    """Runs a script, or else the `main` of a module."""
    if os.path.isfile(program):
        sys.path.insert(0, os.path.dirname(program))
        runpy.run_path(program, run_name="__main__")
    else:
        importlib.import_module(program).main()


def main():
    requests, address, *modules = sys.argv[1:]
    if os.fork():
        return  # The client that started it need not stay to reap it.
    with open(f"{address}.log", "w") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    if not os.fork():
        os.close(int(requests))
        end_with_session(address)
        return
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    # By its path, since the tests are not on the product's import path.
    spec = importlib.util.spec_from_file_location("warm", os.path.join(os.path.dirname(__file__), "warm.py"))
    spec.loader.exec_module(warm := importlib.util.module_from_spec(spec))
    warm.use_for_children()
    if not (program := serve(socket.socket(fileno=int(requests)))):
        os._exit(0)
    gc.enable()
    join_network(int(sys.argv.pop(1)))
    run(program)


if __name__ == "__main__":
    main()
