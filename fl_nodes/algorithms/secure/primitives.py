"""Key agreement, key derivation and masks, all from `cryptography`."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from numpy.typing import NDArray

from fedwitness.chaincode.records import read_point

Words = NDArray[np.uint32]

#: A mask is made and added this many bytes at a time, so that it stays in the processor's cache.
PIECE_BYTES = 2**17
_ZEROS = memoryview(bytes(8 * PIECE_BYTES))
_point = lru_cache(4096)(read_point)


def derive(secret: bytes, *purpose: str | int, length: int = 32) -> bytes:
    """Derive a key with HKDF-SHA256. Each `purpose` gives an independent one."""
    info = json.dumps(["fedwitness secure aggregation 1", *purpose]).encode()
    return HKDF(hashes.SHA256(), length, None, info).derive(secret)


def derive_below(bound: int, secret: bytes, *purpose: str | int) -> int:
    """Derive a number below `bound`, which has at most 256 bits. 128 more bits leave no measurable bias."""
    return int.from_bytes(derive(secret, *purpose, length=48)) % bound


def encrypt(value: bytes, secret: bytes, *purpose: str | int) -> bytes:
    """Encrypt or decrypt 32 bytes with a derived pad. Use each `purpose` for one value only."""
    return (int.from_bytes(value) ^ int.from_bytes(derive(secret, *purpose))).to_bytes(32)


def sha256(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()


class KeyPair:
    """The P-256 key pair that follows from a secret."""

    def __init__(self, secret: bytes) -> None:
        curve = ec.SECP256R1()
        self._private = ec.derive_private_key(1 + derive_below(curve.group_order - 1, secret, "key"), curve)
        self.public = self._private.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint).hex()
        self._agreed: dict[str, bytes] = {}

    def agree(self, public: str) -> bytes:
        """Return the ECDH secret with that key. Raises ValueError if it is no point of the curve."""
        if public not in self._agreed:
            self._agreed[public] = self._private.exchange(ec.ECDH(), _point(public))
        return self._agreed[public]


class Stream:
    """The key stream of AES-256-CTR, under a key that is derived from a seed."""

    def __init__(self, seed: bytes, purpose: str) -> None:
        self._cipher = Cipher(algorithms.AES(derive(seed, purpose)), modes.CTR(bytes(16))).encryptor()

    def fill(self, buffer: NDArray[np.uint8]) -> None:
        """Write the next bytes, at most 8 * PIECE_BYTES of them."""
        self._cipher.update_into(_ZEROS[: len(buffer)], buffer.data)


def add_masks(words: Words, wide: int, seeds: Iterable[tuple[bytes, bool]]) -> None:
    """Add each seed's mask to `words` in place, or subtract it if its flag is false.

    The first `wide` pairs of words are 64-bit numbers, and carry from one word to the next.
    """
    streams = [(Stream(seed, "mask"), np.add if is_added else np.subtract) for seed, is_added in seeds]
    buffer = np.empty(PIECE_BYTES, np.uint8)
    for part in words[: 2 * wide].view("<u8"), words[2 * wide :]:
        for start in range(0, len(part), size := PIECE_BYTES // part.itemsize):
            piece = part[start : start + size]
            mask = (raw := buffer[: piece.nbytes]).view(part.dtype)
            for stream, combine in streams:
                stream.fill(raw)
                combine(piece, mask, out=piece)
