"""Encrypts a stream to one node's pinned key: a fresh P-256 key, ECDH, HKDF-SHA256 and AES-256-GCM.

A sealed stream is the fresh public key, the ciphertext and the tag. Neither end holds more than a piece in memory.
"""

import re
from collections.abc import Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ..weights import UnusableModel
from .contexts import Body, ServeContext

_POINT_BYTES, _TAG_BYTES = 33, 16
OVERHEAD = _POINT_BYTES + _TAG_BYTES
_PATH = re.compile(r"/sealed/([0-9a-f]{64})")


def path_of(sha256: str) -> str:
    """Return the path at which a client hands another its file of this digest, sealed for the server."""
    return f"/sealed/{sha256}"


def serve(path: str, context: ServeContext) -> Body | None:
    """Answer another client's request for such a path."""
    body = context.own_file(asked[1]) if (asked := _PATH.fullmatch(path)) else None
    return body and (body[0] + OVERHEAD, sealed(body[1], context.task.public_key))


def sealed(pieces: Iterator[bytes], public_key: str) -> Iterator[bytes]:
    """Encrypt a stream to this public key."""
    fresh = ec.generate_private_key(ec.SECP256R1())
    point = fresh.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    encryptor = _cipher(fresh, bytes.fromhex(public_key), point).encryptor()
    yield point
    yield from map(encryptor.update, pieces)
    yield encryptor.finalize() + encryptor.tag


def unsealed(pieces: Iterator[bytes], key: ec.EllipticCurvePrivateKey) -> Iterator[bytes]:
    """Decrypt a sealed stream. Its tag is checked last, so use nothing until this ends without `UnusableModel`."""
    held, decryptor = b"", None
    try:
        for piece in pieces:
            held += piece
            if decryptor is None and len(held) >= _POINT_BYTES:
                point, held = held[:_POINT_BYTES], held[_POINT_BYTES:]
                decryptor = _cipher(key, point, point).decryptor()
            if decryptor:
                yield decryptor.update(held[:-_TAG_BYTES])
                held = held[-_TAG_BYTES:]
        if decryptor is None:
            raise InvalidTag
        yield decryptor.finalize_with_tag(held)
    except (InvalidTag, ValueError):
        raise UnusableModel("damaged", "the sealed file was altered on its way") from None


def _cipher(own: ec.EllipticCurvePrivateKey, other: bytes, fresh_point: bytes) -> Cipher[modes.GCM]:
    secret = own.exchange(ec.ECDH(), ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), other))
    key = HKDF(SHA256(), 32, None, b"fedwitness sealed model 1" + fresh_point).derive(secret)
    return Cipher(algorithms.AES(key), modes.GCM(bytes(12)))  # The key is used once, so its nonce may be fixed.
