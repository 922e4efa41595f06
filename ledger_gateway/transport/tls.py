"""Mutual TLS 1.3 that trusts the consortium's authorities alone.

It uses the OpenSSL that `cryptography` brings. The `ssl` module needs a context for each identity, and with the
OpenSSL 3.0 of many systems its handshake takes four times as long.
"""

import socket
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL, crypto

from fedwitness.chaincode.envelope import Identity, read_identity
from fedwitness.chaincode.refusal import Refusal

from ..identity import Signer, TrustRoots
from .secure_socket import Garbled, SecureSocket

# From OpenSSL's ssl.h.
_MODE_PARTIAL_WRITE, _MODE_NO_AUTO_CHAIN = 0x1, 0x8
_FAULTS = {code: name for name, code in vars(SSL.X509VerificationCodes).items() if name.startswith("ERR_")}


class WrongPeer(ConnectionError):
    """The other end's certificate is not trusted, or does not hold the key that was expected."""


def accept(sock: socket.socket, me: Signer, roots: TrustRoots) -> tuple[SecureSocket, Identity]:
    return _shake_hands(sock, me, roots, is_server=True)


def connect(sock: socket.socket, me: Signer, roots: TrustRoots, pinned_key: str | None) -> SecureSocket:
    """With no `pinned_key`, any node will do that was admitted as a gateway."""
    secured, peer = _shake_hands(sock, me, roots, is_server=False)
    if not (peer.public_key == pinned_key if pinned_key else peer.unit == "gateway"):
        secured.close()
        expected = "the pinned one" if pinned_key else "a gateway's"
        raise WrongPeer(f"{peer.node_id!r} answered with a key that is not {expected}")
    return secured


def _shake_hands(sock: socket.socket, me: Signer, roots: TrustRoots, is_server: bool) -> tuple[SecureSocket, Identity]:
    session = SSL.Connection(_context(roots), sock)
    (session.set_accept_state if is_server else session.set_connect_state)()
    secured = SecureSocket(sock, session)
    try:
        session.use_certificate(me.identity.certificate)
        session.use_privatekey(me.key)
        secured.shake_hands()
        certificate = session.get_peer_certificate(as_cryptography=True)
        return secured, read_identity(certificate.public_bytes(Encoding.DER) if certificate else b"")
    except BaseException as error:
        secured.close()
        if isinstance(error, Garbled) and (fault := session.get_app_data()):
            raise WrongPeer(f"certificate verify failed: {fault}") from None
        if isinstance(error, Refusal | ValueError | crypto.Error):
            raise WrongPeer(str(error)) from None
        raise


def _note_fault(session: SSL.Connection, certificate: crypto.X509, code: int, depth: int, is_good: int) -> bool:
    if not is_good:
        session.set_app_data(_FAULTS.get(code, str(code)).removeprefix("ERR_").replace("_", " ").lower())
    return bool(is_good)


@lru_cache(maxsize=16)
def _context(roots: TrustRoots) -> SSL.Context:
    """No host name is checked: a node is known by its pinned key, wherever it runs."""
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_tmp_ecdh(ec.SECP256R1())  # Attacks are promised that a handshake is shorter than 2,048 bytes.
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, _note_fault)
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
