"""Sends one HTTP request on a socket and reads the response, within a deadline. llhttp parses it, through httptools."""

import socket
import string
import time
from collections.abc import Mapping
from urllib.parse import quote

import httptools

_MAX_HEAD_BYTES = 2**16
# A TLS record, which is the most that one read can give.
_READ_BYTES = 2**14


class BadResponse(Exception):
    """What came back is not an HTTP response."""


def request_bytes(path: str, headers: Mapping[str, str], body: bytes | None) -> bytes:
    """Build a POST if there is a body, or else a GET."""
    lines = [f"{'GET' if body is None else 'POST'} {quote(path, string.punctuation)} HTTP/1.1", "Host: fedwitness"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    if body is not None:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


class _Head:
    """Takes the parser's callbacks."""

    length: int | None = None
    is_complete = False
    # What came of the body with the last of the headers.
    body = b""

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise BadResponse("a second response followed the first")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-length":
            self.length = int(value)

    def on_headers_complete(self) -> None:
        self.is_complete = True

    def on_body(self, body: bytes) -> None:
        self.body += body


class Response:
    """Creating one sends the request, and reads the status and the headers.

    `silence` limits each wait for the other end, and `total` all of the exchange, in seconds. A socket's own timeout
    would start anew with each byte. Only a body whose `length` is stated can be read.
    """

    def __init__(self, sock: socket.socket, request: bytes, silence: float, total: float) -> None:
        self._socket = sock
        self._silence = silence
        self._deadline = time.monotonic() + total
        self._timeout = 0.0
        self._set_timeout()
        sock.sendall(request)
        parser, received = httptools.HttpResponseParser(head := _Head()), 0
        while not head.is_complete:
            if received >= _MAX_HEAD_BYTES:
                raise BadResponse("its headers do not end")
            received += len(data := self._receive(_READ_BYTES))
            try:
                parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                raise BadResponse(str(error.__context__ or error)) from None
        self.status, self.length, self._first = parser.get_status_code(), head.length, head.body
        self._left = (head.length or 0) - len(head.body)

    @property
    def is_read(self) -> bool:
        """Whether all of it has arrived, so that the socket is free for another request."""
        return self.length is not None and not self._left

    def read(self, size: int | None = None) -> bytes:
        """Return about `size` bytes of the body, or the rest of it. Raises `ConnectionError` if it ends too soon."""
        pieces, self._first = [self._first], b""
        end = 0 if size is None else max(0, self._left + len(pieces[0]) - size)
        while self._left > end:
            pieces.append(piece := self._receive(self._left - end))
            self._left -= len(piece)
        return b"".join(pieces)

    def _receive(self, most: int) -> bytes:
        self._set_timeout()
        if not (data := self._socket.recv(min(most, _READ_BYTES))):
            raise ConnectionError("the other end closed the connection")
        return data

    def _set_timeout(self) -> None:
        if (seconds := min(self._silence, self._deadline - time.monotonic())) <= 0:
            raise TimeoutError("timed out")
        if seconds != self._timeout:  # Setting it is a system call, and TLS is read 16 KiB at a time.
            self._socket.settimeout(seconds)
            self._timeout = seconds
