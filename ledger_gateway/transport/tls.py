"""Mutual TLS 1.3 that trusts the consortium's authorities alone."""

import socket
import ssl
from functools import lru_cache

from fedwitness.chaincode.envelope import Identity, read_identity
from fedwitness.chaincode.refusal import Refusal

from ..identity import Signer, TrustRoots


class WrongPeer(ConnectionError):
    """The other end has a good certificate, but not the key that was expected."""


def accept(sock: socket.socket, me: Signer, roots: TrustRoots) -> tuple[ssl.SSLSocket, Identity]:
    secured = _context(me, roots, ssl.PROTOCOL_TLS_SERVER).wrap_socket(sock, server_side=True)
    return secured, _peer(secured)


def connect(sock: socket.socket, me: Signer, roots: TrustRoots, pinned_key: str | None) -> ssl.SSLSocket:
    """With no `pinned_key`, any node will do that was admitted as a gateway."""
    secured = _context(me, roots, ssl.PROTOCOL_TLS_CLIENT).wrap_socket(sock)
    peer = _peer(secured)
    if not (peer.public_key == pinned_key if pinned_key else peer.unit == "gateway"):
        secured.close()
        expected = "the pinned one" if pinned_key else "a gateway's"
        raise WrongPeer(f"{peer.node_id!r} answered with a key that is not {expected}")
    return secured


def _peer(secured: ssl.SSLSocket) -> Identity:
    try:
        return read_identity(secured.getpeercert(binary_form=True) or b"")
    except Refusal as refusal:
        secured.close()
        raise WrongPeer(str(refusal)) from None


@lru_cache(maxsize=2048)
def _context(me: Signer, roots: TrustRoots, side: ssl._SSLMethod) -> ssl.SSLContext:
    # Not create_default_context, which would add the system's public authorities.
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # A node is known by its pinned key, wherever it runs.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=b"".join(roots.der))
    context.load_cert_chain(me.path)
    if side == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    return context
