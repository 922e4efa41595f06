"""Mutual TLS 1.3 that trusts the consortium's authorities alone.

It uses the OpenSSL that `cryptography` brings. The `ssl` module needs a context for each identity, and with the
OpenSSL 3.0 of many systems its handshake takes four times as long.
"""

import logging
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL, crypto

from fedwitness.chaincode.envelope import Identity, read_identity
from fedwitness.chaincode.refusal import Refusal

from ..identity import Signer, TrustRoots, out_of_date
from .secure_socket import Result, SecureSocket, TlsError

# From OpenSSL's ssl.h.
_MODE_PARTIAL_WRITE, _MODE_NO_AUTO_CHAIN = 0x1, 0x8
_FAULTS = {code: name for name, code in vars(SSL.X509VerificationCodes).items() if name.startswith("ERR_")}
_CLOCK_FAULTS = ("ERR_CERT_NOT_YET_VALID", "ERR_CERT_HAS_EXPIRED")
# The alerts that OpenSSL sends for those. An unknown authority or a bad signature gives others.
_CLOCK_ALERTS = ("alert bad certificate", "alert certificate expired")
_LINGER_MILLISECONDS = 1000

_log = logging.getLogger(__name__)


class WrongPeer(ConnectionError):
    """The other end's certificate is not trusted, or does not hold the key that was expected."""


class OutOfDate(WrongPeer):
    """By this host's clock, the other end's certificate or its authority's is not yet valid, or has expired."""


class _Socket(SecureSocket):
    def _run_blocking(self, step: Callable[[SSL.Connection], Result]) -> Result:
        """Run a step, and explain an alert about this node's certificate. TLS 1.3 delivers it at the first read."""
        try:
            return super()._run_blocking(step)
        except TlsError as error:
            if str(error).endswith(_CLOCK_ALERTS):
                message = "the other end takes this node's certificate for expired or not yet valid. Check its clock"
                raise ConnectionError(message) from None
            raise


def accept(sock: socket.socket, me: Signer, roots: TrustRoots) -> tuple[SecureSocket, Identity]:
    """Run the server's side of the handshake, and return the secured socket and the caller's identity."""
    return _handshake(sock, me, roots, is_server=True)


def connect(sock: socket.socket, me: Signer, roots: TrustRoots, pinned_key: str | None) -> SecureSocket:
    """Run the client's side of the handshake, and require `pinned_key`. With None, accept any gateway's key."""
    secured, peer = _handshake(sock, me, roots, is_server=False)
    if not (peer.public_key == pinned_key if pinned_key else peer.unit == "gateway"):
        secured.close()
        expected = "the pinned one" if pinned_key else "a gateway's"
        raise WrongPeer(f"{peer.node_id!r} answered with a key that is not {expected}")
    return secured


def _handshake(sock: socket.socket, me: Signer, roots: TrustRoots, is_server: bool) -> tuple[SecureSocket, Identity]:
    session = SSL.Connection(_context(roots), sock)
    (session.set_accept_state if is_server else session.set_connect_state)()
    secured = _Socket(sock, session)
    try:
        session.use_certificate(me.identity.certificate)
        session.use_privatekey(me.key)
        secured.handshake()
        certificate = session.get_peer_certificate(as_cryptography=True)
        return secured, read_identity(certificate.public_bytes(Encoding.DER) if certificate else b"")
    except BaseException as error:
        fault = session.get_app_data() if isinstance(error, TlsError) else None
        if is_server and isinstance(fault, OutOfDate):
            _linger_for_alert(secured)
        secured.close()
        if fault:
            raise fault from None
        if isinstance(error, Refusal | ValueError | crypto.Error):
            raise WrongPeer(str(error)) from None
        raise


def _record_verify_error(
    session: SSL.Connection, certificate: crypto.X509, code: int, depth: int, is_good: int
) -> bool:
    if is_good:
        return True
    fault = _FAULTS.get(code, str(code))
    if fault in _CLOCK_FAULTS and (problem := out_of_date(certificate.to_cryptography(), datetime.now(UTC))):
        session.set_app_data(OutOfDate(problem))
        _warn_once(f"A connection was refused, since {problem}.")
    else:
        reason = fault.removeprefix("ERR_").replace("_", " ").lower()
        session.set_app_data(WrongPeer(f"certificate verify failed: {reason}"))
    return False


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    """Log a warning once. The end with the wrong clock may be the listener, which has no caller to raise to."""
    _log.warning("%s", message)


def _linger_for_alert(sock: socket.socket) -> None:
    """Wait briefly for the other end to close. Closing at once would reset the connection and lose the alert."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
        poll = select.poll()
        poll.register(sock, select.POLLHUP)
        poll.poll(_LINGER_MILLISECONDS)


@lru_cache(maxsize=16)
def _context(roots: TrustRoots) -> SSL.Context:
    """Build the TLS context. It checks no host name: a node is known by its pinned key, wherever it runs."""
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_tmp_ecdh(ec.SECP256R1())  # Attacks are promised that a handshake is shorter than 2,048 bytes.
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, _record_verify_error)
    context.set_mode(_MODE_NO_AUTO_CHAIN)  # Every peer has the authorities' certificates already.
    context.clear_mode(_MODE_PARTIAL_WRITE)
    # All identities share the context, so no session may be resumed.
    context.set_options(SSL.OP_NO_TICKET)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    store = context.get_cert_store()
    assert store is not None
    for root in roots.certificates:
        store.add_cert(crypto.X509.from_cryptography(root))
    return context
