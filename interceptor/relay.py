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
from .taps import Chunk, Direction, Flow, Tap, Turns, consult

MAX_NAMELESS = 256
_CROWDED_SECONDS = 1.0
_CHUNK_BYTES = 2**18
_BACKLOG = 4096


class _TapFailed(Exception):
    """Keeps a tap's own OSError apart from a connection that ends."""


@dataclass
class _Conversation:
    turns: Turns
    writers: dict[Direction, asyncio.StreamWriter]
    silenced: set[Direction] = field(default_factory=set)

    def reset(self) -> None:
        for writer in self.writers.values():
            with suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            writer.transport.abort()


class Relay:
    """Connects only the nodes in `doors`."""

    def __init__(self, listener: socket.socket, doors: Mapping[str, preamble.Door], taps: Sequence[Tap]) -> None:
        self._listener = listener
        self._doors = doors
        self._taps = taps
        self._flow_numbers = itertools.count()
        self._nameless: dict[asyncio.Timeout, float] = {}
        self._most_nameless = min(MAX_NAMELESS, os.sysconf("SC_OPEN_MAX") // 8)

    async def serve(self) -> None:
        """Relay until cancelled. If a tap raises, so does this: a broken attack must not pass for none."""
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        spared: list[asyncio.StreamWriter] = []

        async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._connect(reader, writer)
            except (preamble.BadPreamble, asyncio.IncompleteReadError, TimeoutError, ConnectionError):
                pass
            except Exception as error:
                if not failure.done():
                    cause = error.__cause__ if isinstance(error, _TapFailed) else None
                    failure.set_exception(cause or error)
                spared.append(writer)  # Closing it would look like the attack's own doing.
                return
            writer.close()

        server = await asyncio.start_server(connected, sock=self._listener, limit=_CHUNK_BYTES, backlog=_BACKLOG)
        try:
            await failure
        finally:
            server.close()

    async def _connect(self, from_caller: asyncio.StreamReader, to_caller: asyncio.StreamWriter) -> None:
        caller, callee, _ = preamble.decode(await self._first_bytes(from_caller))
        if caller not in self._doors or callee not in self._doors:
            raise preamble.BadPreamble("an end is not a node of this run")
        # asyncio does this itself only for sockets made with an explicit protocol number.
        to_caller.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        door = self._doors[callee]
        try:
            from_callee, to_callee = await asyncio.open_connection(*door.address, limit=_CHUNK_BYTES)
        except OSError as error:
            if door.secret:  # A node of the same run is on this host, so the fault is the relay's own.
                raise
            raise ConnectionRefusedError(str(error)) from None
        if door.secret:
            to_callee.write(preamble.encode(caller, callee, door.secret))
        flow = Flow(next(self._flow_numbers), caller, callee)
        conversation = _Conversation(Turns(flow), {"request": to_callee, "reply": to_caller})
        await asyncio.gather(
            self._carry(conversation, "request", from_caller), self._carry(conversation, "reply", from_callee)
        )
        to_callee.close()

    async def _first_bytes(self, reader: asyncio.StreamReader) -> bytes:
        """Silent callers are dropped sooner when there are many, or they would use up the open files."""
        now = asyncio.get_running_loop().time()
        async with asyncio.timeout(preamble.SECONDS) as timeout:
            self._nameless[timeout] = now
            if len(self._nameless) > self._most_nameless:
                oldest = next(iter(self._nameless))
                deadline = self._nameless.pop(oldest) + _CROWDED_SECONDS
                if not oldest.expired():
                    oldest.reschedule(deadline)
            try:
                return await reader.readexactly(preamble.SIZE)
            finally:
                self._nameless.pop(timeout, None)

    async def _carry(self, conversation: _Conversation, direction: Direction, reader: asyncio.StreamReader) -> None:
        writer = conversation.writers[direction]
        taps = [tap for tap in self._taps if tap.selects(conversation.turns.flow, direction)]
        with suppress(OSError):
            while data := await reader.read(_CHUNK_BYTES):
                if direction not in conversation.silenced:
                    writer.write(await self._judge(conversation, taps, conversation.turns.heard(direction, data)))
                    await writer.drain()
        # A drop swallows the close too, or the victim would learn at once what it can only time out on.
        if direction not in conversation.silenced or len(conversation.silenced) == 2:
            writer.close()

    async def _judge(self, conversation: _Conversation, taps: list[Tap], chunk: Chunk) -> bytes:
        try:
            seconds, fate = consult(taps, chunk)
        except Exception as error:
            raise _TapFailed from error
        if seconds:
            await asyncio.sleep(seconds)
        if isinstance(fate, Reset):
            conversation.reset()
            raise ConnectionResetError
        if isinstance(fate, Drop):
            conversation.silenced.add(chunk.direction)
            return b""
        return fate
