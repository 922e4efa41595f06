"""Mutual TLS 1.3 that trusts the consortium's authorities alone."""

import errno
import socket
import ssl
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from fedwitness.chaincode.envelope import Identity, read_identity
from fedwitness.chaincode.refusal import Refusal

from ..identity import Signer, TrustRoots, has_issued, out_of_date

#: The HTTP status for a caller whose certificate is out of date. The number is nginx's.
CERTIFICATE_ERROR = 495
# X509_V_FLAG_NO_CHECK_TIME. `identify` checks the dates instead, since OpenSSL would not say what they are.
_NO_CHECK_TIME = 0x200000


class WrongPeer(ConnectionError):
    """The other end's certificate is not trusted, or does not hold the key that was expected."""


class OutOfDate(WrongPeer):
    """By this host's clock, the other end's certificate or its authority's is not yet valid, or has expired."""


class _AlertingSession(ssl.SSLObject):
    """Raises a fatal error one call late, so that the event loop first sends TLS's alert.

    Without the alert, a caller could not tell a request that was altered on its way from a holder that is down.
    """

    _failure: ssl.SSLError | None = None

    def do_handshake(self) -> None:
        self._alerting(super().do_handshake)

    def read(self, len: int = 1024, buffer: Any = None) -> Any:
        return self._alerting(super().read, len, buffer)

    def _alerting(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if self._failure:
            raise self._failure
        try:
            return step(*arguments)
        except ssl.SSLError as error:
            if error.errno != ssl.SSL_ERROR_SSL:
                raise
            self._failure = error
            raise ssl.SSLWantReadError from None


def connect(sock: socket.socket, me: Signer, roots: TrustRoots, pinned_key: str | None) -> ssl.SSLSocket:
    """Run the client's side of the handshake, and require `pinned_key`. With None, accept any gateway's key."""
    try:
        with sock:
            return _pinned(context(me, roots, is_server=False).wrap_socket(sock), roots, pinned_key)
    except ssl.SSLCertVerificationError as error:
        raise WrongPeer(f"certificate verify failed: {error.verify_message}") from None
    except OSError as error:
        if type(error) is not OSError or error.errno not in (errno.ENOTCONN, errno.EINVAL):
            raise
        raise ConnectionResetError("the other end closed the connection before the handshake") from None


def _pinned(secured: ssl.SSLSocket, roots: TrustRoots, pinned_key: str | None) -> ssl.SSLSocket:
    try:
        peer = identify(secured, roots)
        if not (peer.public_key == pinned_key if pinned_key else peer.unit == "gateway"):
            expected = "the pinned one" if pinned_key else "a gateway's"
            raise WrongPeer(f"{peer.node_id!r} answered with a key that is not {expected}")
    except BaseException:
        secured.close()
        raise
    return secured


def identify(session: ssl.SSLSocket | ssl.SSLObject, roots: TrustRoots) -> Identity:
    """Return who is at the other end after a handshake, or raise `WrongPeer`. No session is used without this."""
    try:
        peer = read_identity(session.getpeercert(binary_form=True) or b"")
    except Refusal as refusal:
        raise WrongPeer(str(refusal)) from None
    now = datetime.now(UTC)
    authorities = [out_of_date(root, now) for root in roots.certificates if has_issued(root, peer.certificate)]
    if not authorities:
        raise WrongPeer(f"no organisation issued the certificate of {peer.node_id!r}")
    if problem := (all(authorities) and authorities[0]) or out_of_date(peer.certificate, now):
        raise OutOfDate(problem)
    return peer


@lru_cache(maxsize=4096)
def context(me: Signer, roots: TrustRoots, *, is_server: bool) -> ssl.SSLContext:
    """Return a node's TLS context. It checks no host name: a node is known by its pinned key, wherever it runs."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname, made.verify_mode = False, ssl.CERT_REQUIRED
    made.verify_flags |= ssl.VerifyFlags(_NO_CHECK_TIME)
    made.set_ecdh_curve("prime256v1")  # Attacks are promised that a handshake is shorter than 2,048 bytes.
    if is_server:
        made.num_tickets, made.sslobject_class = 0, _AlertingSession
    made.load_verify_locations(cadata=b"".join(roots.der))
    try:
        _ = me.key  # It names the file if the key is not the certificate's.
        made.load_cert_chain(me.path)
    except ValueError as error:
        raise WrongPeer(str(error)) from None
    return made
