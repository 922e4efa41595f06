"""Opens sockets by addresses of the form HOST:PORT."""

import socket

_BACKLOG = 4096


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def open_socket(address: str, timeout: float) -> socket.socket:
    sock = socket.create_connection(split_address(address), timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def listen_on(address: str) -> socket.socket:
    family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET
    return socket.create_server(split_address(address), family=family, backlog=_BACKLOG)


def listen_on_loopback() -> socket.socket:
    """Listen on a free port of 127.0.0.1."""
    return listen_on("127.0.0.1:0")


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
