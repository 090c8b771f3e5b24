"""Seeds the generators that `random`, `np.random` and `torch` share within a process.

Rollcast never draws from them, but an environment may. Groups in one process step in an order that
depends on timing, so each needs generators of its own for a run to repeat.
"""

import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rollcast.runtime.seeding import stream

# A step cannot say beforehand whether it will draw, so every step swaps the states. Copying their
# bytes takes a small fraction of the time of `getstate` and `setstate`.
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_STATE_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_PYTHON_MEMORY = (ctypes.c_char * _PYTHON_STATE_BYTES).from_address(
    id(_PYTHON) + object.__basicsize__
)
_NUMPY_STATE_BYTES = 4 * (624 + 1)  # the Mersenne Twister's words, and its position among them


class GlobalGenerators:
    """One set of the global generators' states, which each `with` block continues from.

    A block does not put the earlier states back: `preserved_global_generators` does. Torch's CPU
    generator is included from the first block that finds torch imported.
    """

    def __init__(self, purpose: str, seeds: Sequence[int | None] = (0,)) -> None:
        """Derive the states from `seeds`, or from the system's entropy if all are None."""
        key = [seed for seed in seeds if seed is not None]
        rng = stream(key[0], purpose, *key[1:]) if key else np.random.default_rng()
        python_seed, numpy_seed, self._torch_seed = rng.integers(2**63, size=3).tolist()
        random.seed(python_seed)
        self._python_state = _PYTHON_MEMORY.raw
        self._python_normal = None
        self._bit_generator = np.random.MT19937(numpy_seed)
        address = self._bit_generator.ctypes.state_address
        self._numpy_memory = (ctypes.c_char * _NUMPY_STATE_BYTES).from_address(address)
        self._numpy_state = self._numpy_memory.raw
        self._numpy_with_normal: Any = None
        """NumPy's whole state, if it holds the second of a pair of normal draws."""
        self._torch_state: Any = None

    def __enter__(self) -> None:
        _PYTHON_MEMORY.raw = self._python_state
        _PYTHON.gauss_next = self._python_normal
        self._numpy_memory.raw = self._numpy_state
        np.random.set_bit_generator(self._bit_generator)  # this drops any normal draw that it held
        if self._numpy_with_normal:
            np.random.set_state(self._numpy_with_normal)
        if self._torch_state is not None:
            sys.modules["torch"].default_generator.set_state(self._torch_state)
        elif torch := sys.modules.get("torch"):
            self._torch_state = torch.default_generator.manual_seed(self._torch_seed).get_state()

    def __exit__(self, *_: object) -> None:
        self._python_state = _PYTHON_MEMORY.raw
        self._python_normal = _PYTHON.gauss_next
        numpy_state = self._numpy_memory.raw
        if self._numpy_with_normal or numpy_state != self._numpy_state:
            self._numpy_state = numpy_state
            whole: Any = np.random.get_state(legacy=False)
            self._numpy_with_normal = whole if whole["has_gauss"] else None
        if self._torch_state is not None:
            self._torch_state = sys.modules["torch"].default_generator.get_state()


@contextmanager
def preserved_global_generators() -> Iterator[None]:
    """Put the global generators back as they were, when this block ends."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(np.random.set_bit_generator, np.random.get_bit_generator())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        else:
            stack.callback(_unseed_torch)
        yield


def _unseed_torch() -> None:
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
