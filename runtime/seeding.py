"""Random streams, keyed by seed and purpose and never by the process that draws from them."""

import hashlib

import numpy as np


def stream(seed: int, purpose: str, *key: int) -> np.random.Generator:
    """Return the generator for one use, such as `stream(seed, "act", group, epoch, k)`."""
    digest = hashlib.sha256(_name(seed, purpose, *key)).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))


def random_words(count: int, seed: int, purpose: str, *key: int) -> np.ndarray:
    """Return random int64s for one use, without the cost of starting a generator."""
    digest = hashlib.shake_128(_name(seed, purpose, *key)).digest(8 * count)
    return np.frombuffer(bytearray(digest), np.int64)


def _name(*parts: object) -> bytes:
    return ":".join(map(str, parts)).encode()


def env_seeds(count: int, seed: int, purpose: str, *key: int) -> list[int]:
    """Return one seed per environment, small enough for simulators that take a C int."""
    return stream(seed, purpose, *key).integers(2**31 - 1, size=count).tolist()
