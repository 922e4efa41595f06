"""A user-space TCP relay that shows selected bytes to taps and does what they decide."""

import asyncio
import itertools
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from . import preamble
from .actions import Drop, Reset
from .taps import Chunk, Direction, Flow, OffsetTracker, Tap, apply_taps

MAX_PENDING_PREAMBLES = 256
_GRACE_SECONDS = 1.0
_CHUNK_BYTES = 2**18
_BACKLOG = 4096


class _TapFailed(Exception):
    """Wraps a tap's error, so that a tap's own OSError is not taken for a connection that ends."""


@dataclass
class _Connection:
    offsets: OffsetTracker
    writers: dict[Direction, asyncio.StreamWriter]
    dropping: set[Direction] = field(default_factory=set)

    def reset(self) -> None:
        for writer in self.writers.values():
            with suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            writer.transport.abort()


class Relay:
    """Forwards connections between the nodes in `upstreams`, and no others, through `taps`."""

    def __init__(
        self, listener: socket.socket, upstreams: Mapping[str, preamble.Upstream], taps: Sequence[Tap]
    ) -> None:
        self._listener = listener
        self._upstreams = upstreams
        self._taps = taps
        self._flow_numbers = itertools.count()
        self._pending_preambles: dict[asyncio.Timeout, float] = {}
        self._max_pending = min(MAX_PENDING_PREAMBLES, os.sysconf("SC_OPEN_MAX") // 8)

    async def serve(self) -> None:
        """Relay until cancelled. If a tap raises, so does this: a broken attack must not pass for none."""
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        left_open: list[asyncio.StreamWriter] = []

        async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._connect(reader, writer)
            except (preamble.BadPreamble, asyncio.IncompleteReadError, TimeoutError, ConnectionError):
                pass
            except Exception as error:
                if not failure.done():
                    cause = error.__cause__ if isinstance(error, _TapFailed) else None
                    failure.set_exception(cause or error)
                left_open.append(writer)  # Closing it would look like the attack's own doing.
                return
            writer.close()

        server = await asyncio.start_server(connected, sock=self._listener, limit=_CHUNK_BYTES, backlog=_BACKLOG)
        try:
            await failure
        finally:
            server.close()

    async def _connect(self, from_caller: asyncio.StreamReader, to_caller: asyncio.StreamWriter) -> None:
        caller, callee, _ = preamble.decode(await self._read_preamble(from_caller))
        if caller not in self._upstreams or callee not in self._upstreams:
            raise preamble.BadPreamble("an end is not a node of this run")
        # asyncio does this itself only for sockets made with an explicit protocol number.
        to_caller.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        upstream = self._upstreams[callee]
        try:
            from_callee, to_callee = await asyncio.open_connection(*upstream.address, limit=_CHUNK_BYTES)
        except OSError as error:
            if upstream.secret:  # A node of the same run is on this host, so the fault is the relay's own.
                raise
            raise ConnectionRefusedError(str(error)) from None
        if upstream.secret:
            to_callee.write(preamble.encode(caller, callee, upstream.secret))
        flow = Flow(next(self._flow_numbers), caller, callee)
        connection = _Connection(OffsetTracker(flow), {"request": to_callee, "reply": to_caller})
        await asyncio.gather(
            self._forward(connection, "request", from_caller), self._forward(connection, "reply", from_callee)
        )
        to_callee.close()

    async def _read_preamble(self, reader: asyncio.StreamReader) -> bytes:
        """Read a caller's preamble.

        When many are pending the oldest times out early, or they would use up the files.
        """
        now = asyncio.get_running_loop().time()
        async with asyncio.timeout(preamble.SECONDS) as timeout:
            self._pending_preambles[timeout] = now
            if len(self._pending_preambles) > self._max_pending:
                oldest = next(iter(self._pending_preambles))
                deadline = self._pending_preambles.pop(oldest) + _GRACE_SECONDS
                if not oldest.expired():
                    oldest.reschedule(deadline)
            try:
                return await reader.readexactly(preamble.SIZE)
            finally:
                self._pending_preambles.pop(timeout, None)

    async def _forward(self, connection: _Connection, direction: Direction, reader: asyncio.StreamReader) -> None:
        writer = connection.writers[direction]
        taps = [tap for tap in self._taps if tap.selects(connection.offsets.flow, direction)]
        with suppress(OSError):
            while data := await reader.read(_CHUNK_BYTES):
                if direction not in connection.dropping:
                    writer.write(await self._filter(connection, taps, connection.offsets.chunk_of(direction, data)))
                    await writer.drain()
        # A drop hides the close too, or the victim would learn at once what it can only time out on.
        if direction not in connection.dropping or len(connection.dropping) == 2:
            writer.close()

    async def _filter(self, connection: _Connection, taps: list[Tap], chunk: Chunk) -> bytes:
        try:
            seconds, outcome = apply_taps(taps, chunk)
        except Exception as error:
            raise _TapFailed from error
        if seconds:
            await asyncio.sleep(seconds)
        if isinstance(outcome, Reset):
            connection.reset()
            raise ConnectionResetError
        if isinstance(outcome, Drop):
            connection.dropping.add(chunk.direction)
            return b""
        return outcome
