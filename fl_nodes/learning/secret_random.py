"""Random numbers that nobody can predict without a key, for the batches and the noise of DP-SGD."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


class SecretRandom:
    """Draws from the AES-CTR stream of a 32-byte key. PyTorch's CPU generator has only 32 bits of seed."""

    def __init__(self, key: bytes) -> None:
        self._stream = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Draw numbers between 0 and 1, never either of the two, with 52 random bits each."""
        words = np.frombuffer(self._stream.update(bytes(8 * count)), "<u8")
        values: NDArray[np.float64] = (words >> 12 | np.float64(1).view(np.uint64)).view(np.float64)  # From 1 to 2.
        values -= 1 - 2.0**-53
        return values

    def generator(self) -> np.random.Generator:
        """Return a NumPy generator with a seed from this stream, for code that needs one."""
        return np.random.default_rng(int.from_bytes(self._stream.update(bytes(32))))
