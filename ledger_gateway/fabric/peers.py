"""Chooses the peer that an organisation calls: its own, or another while that one is down or behind."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeVar

from fedwitness.chaincode.refusal import Refusal

from ..ledger import LedgerUnavailable
from .connection import Connection
from .messages import Message, Proposal
from .msp import MspSigner
from .peer import FabricError, Peer

Result = TypeVar("Result")

# With the calls then under way, this stays under the time that a node waits for its gateway.
RETRY_SECONDS = 40.0
# A stream is opened anew this often. That finds a peer that hangs or lags, and the own one when it is back.
_STREAM_SECONDS = 5.0
_BLOCK_SECONDS = 60.0
_NO_END = 2**63


class Peers:
    """Calls a connection's peers with failover, and retries for up to `retry_seconds`."""

    def __init__(self, connection: Connection, retry_seconds: float = RETRY_SECONDS) -> None:
        self.signer = MspSigner.from_folder(connection.msp, connection.msp_id or _msp_id_of_own_peer(connection))
        self._retry_seconds = retry_seconds
        self._peers = [Peer(address, connection, self.signer) for address in connection.peers]
        self._has_block = dict.fromkeys(self._peers, -1)
        self._unreachable: set[Peer] = set()
        self._closed = threading.Event()

    def attempt(self, action: Callable[[Peer], Result], at_least: int = 0) -> Result:
        """Try `action` on one peer after another, until it works or the contract refuses.

        Only a peer that has block `at_least` is asked: one that lags would refuse what is right.
        """
        deadline, pause = time.monotonic() + self._retry_seconds, 0.01
        failure: FabricError | str = f"no peer has block {at_least}"
        while not self._closed.is_set():
            for peer in sorted(self._peers, key=self._unreachable.__contains__):
                try:
                    if self._has_block[peer] >= at_least or self._probe(peer) >= at_least:
                        return action(peer)
                except FabricError as error:
                    if error.chaincode_refusal:
                        reason, _, message = error.chaincode_refusal.partition(": ")
                        raise Refusal(reason, message) from None
                    if error.is_unreachable:
                        self._unreachable.add(peer)
                    failure = error
                if time.monotonic() > deadline:
                    raise LedgerUnavailable(str(failure))
            self._closed.wait(pause := min(2 * pause, 0.5))
        raise LedgerUnavailable("the connection to Fabric was closed")

    def follow_blocks(self, receive: Callable[[Message], None]) -> None:
        """Pass each block to `receive`, once and in order, until closed. It reconnects after any break."""
        number, seconds = 0, _STREAM_SECONDS
        while not self._closed.is_set():
            try:
                peer, newest = self._furthest()
                if newest < number - 1:
                    raise FabricError(f"no peer has block {number - 1}")
                first = number
                for block in peer.blocks(first, _NO_END, seconds):
                    self._has_block[peer] = max(self._has_block[peer], number)
                    receive(block)
                    number += 1
                # One large block on a slow link can take longer than a stream lasts.
                seconds = 2 * seconds if first == number <= newest else _STREAM_SECONDS
            except FabricError:
                self._closed.wait(0.2)
            except ValueError:  # What gRPC raises for a call on a closed channel.
                if not self._closed.is_set():
                    raise

    def blocks_so_far(self) -> Iterator[Message]:
        """Yield the channel's blocks from 0 to the newest at the time of the call."""
        last, number, seconds = self.newest_block(), 0, _STREAM_SECONDS

        def page(peer: Peer) -> list[Message]:
            return list(peer.blocks(number, min(last, number + 99), seconds))

        while number <= last:
            blocks = self.attempt(page, last)
            if not blocks and seconds > _BLOCK_SECONDS:
                raise LedgerUnavailable(f"no peer delivered block {number} in {seconds:.0f} s")
            number, seconds = number + len(blocks), _STREAM_SECONDS if blocks else 2 * seconds
            yield from blocks

    def newest_block(self) -> int:
        return self.attempt(lambda _: self._furthest()[1])

    def close(self) -> None:
        self._closed.set()
        for peer in self._peers:
            peer.close()

    def _furthest(self) -> tuple[Peer, int]:
        """Return the peer with the most blocks, and its last.

        The own one is asked last, so a busy channel favours it.
        """
        last_blocks, failure = {}, None
        for peer in reversed(self._peers):
            try:
                last_blocks[peer] = self._probe(peer)
            except FabricError as error:
                self._unreachable.add(peer)
                failure = error
        if not last_blocks:
            raise FabricError(str(failure))
        return max(reversed(last_blocks.items()), key=lambda pair: pair[1])

    def _probe(self, peer: Peer) -> int:
        self._has_block[peer] = last = peer.last_block()
        self._unreachable.discard(peer)
        return last


def _msp_id_of_own_peer(connection: Connection) -> str:
    """Find the MSP id, which an MSP folder does not hold. A peer names its own when it refuses an unknown one."""
    unknown_signer = MspSigner.from_folder(connection.msp, "unknown")
    with closing(Peer(connection.peers[0], connection, unknown_signer)) as peer:
        try:
            peer.endorse(Proposal.new(unknown_signer, connection.channel, connection.chaincode, [b"ledgerInfo"]))
        except FabricError as error:
            if not error.msp_id:
                raise LedgerUnavailable(str(error)) from None
            return error.msp_id
    return unknown_signer.msp_id
