"""Reads a model off the wire, which works only without TLS."""

import http.client
import io

from safetensors import SafetensorError

from fedwitness.fl_nodes.exchange.transfers import MAX_OPEN
from fedwitness.fl_nodes.model_file import weights_from_bytes
from fedwitness.fl_nodes.weights import Weights
from fedwitness.interceptor.taps import Chunk

_SUCCESS = b"HTTP/1.1 200 "
_END_OF_HEAD = b"\r\n\r\n"


class Listener:
    """Reassembles HTTP replies in `heard`. One that breaks off is forgotten once `MAX_OPEN` newer ones have begun."""

    def __init__(self, heard: dict[int, bytearray]) -> None:
        self._heard = heard

    def hear(self, chunk: Chunk) -> bytes | None:
        """Return the body, once this chunk completes one."""
        flow = chunk.flow.number
        if chunk.offset == 0:
            self._heard[flow] = bytearray()
            if len(self._heard) > MAX_OPEN:
                del self._heard[next(iter(self._heard))]
        if (heard := self._heard.get(flow)) is None:
            return None
        heard += chunk.data
        if not _SUCCESS.startswith(heard[: len(_SUCCESS)]):
            del self._heard[flow]
        elif (end := heard.find(_END_OF_HEAD)) >= 0:
            headers = http.client.parse_headers(io.BytesIO(heard[heard.find(b"\n") + 1 : end]))
            start = end + len(_END_OF_HEAD)
            if headers["Content-Length"] == str(len(heard) - start):
                return bytes(self._heard.pop(flow)[start:])
        return None


def as_model(body: bytes | None) -> Weights | None:
    try:
        return weights_from_bytes(body) if body else None
    except (SafetensorError, KeyError):
        return None
