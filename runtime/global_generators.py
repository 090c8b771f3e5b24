"""Seeds the generators that `random`, `np.random` and `torch` share within a process.

Rollcast never draws from them, but an environment may. Groups in one process step in an order that
depends on timing, so each needs generators of its own for a run to repeat.
"""

import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import string_at
from typing import Any, NamedTuple, Self

import numpy as np

from rollcast.runtime.seeding import stream

GENERATORS_LOCK = threading.RLock()
"""Guards the global generators, since an actor may be a thread beside the learner."""

_NUMPY_STATE_BYTES = 4 * (624 + 1)  # the Mersenne Twister's words, and its position among them


class _PythonState(NamedTuple):
    """A state of `random`, and the next word that it gives, if that identifies the state.

    A step cannot say beforehand whether it will draw, so every step swaps the states. `getstate`
    costs as much as a cheap step, while one draw shows that a state is still the same.
    """

    state: Any
    next_word: int | None = None


def _take_state(generator: Any, last: _PythonState) -> _PythonState:
    """Return the state of `random` or of a `Random`. This draws once, so `setstate` must follow."""
    word = generator.getrandbits(32)
    if word == last.next_word:
        return last
    version, twister, normal = generator.getstate()
    rewound = *twister[:-1], twister[-1] - 1  # the last is the position
    return _PythonState((version, rewound, normal), word if normal is None else None)


class GlobalGenerators:
    """One set of the global generators' states, which each `with` block continues from.

    A block puts the process's own states back, since an agent may draw from them between steps.
    A block inside another of the same set costs almost nothing. Torch's CPU generator is included
    from the first block that finds torch imported.
    """

    def __init__(self, purpose: str, seeds: Sequence[int | None] = (0,)) -> None:
        """Derive the states from `seeds`, or from the system's entropy if all are None."""
        key = [seed for seed in seeds if seed is not None]
        rng = stream(key[0], purpose, *key[1:]) if key else np.random.default_rng()
        python_seed, numpy_seed, self._torch_seed = rng.integers(2**63, size=3).tolist()
        self._outer_python = _PythonState(None)
        self._python_state = _take_state(random.Random(python_seed), self._outer_python)
        self._bit_generator = np.random.MT19937(numpy_seed)
        self._numpy_words = self._bit_generator.ctypes.state_address
        """The address of NumPy's state, which is read in place to notice a draw."""
        self._numpy_state = string_at(self._numpy_words, _NUMPY_STATE_BYTES)
        self._numpy_with_normal: Any = None
        """NumPy's whole state, if it holds the second of a pair of normal draws."""
        self._torch_state: Any = None
        self._torch: Any = None
        self._depth = 0
        self._first_states = self._python_state, self._numpy_state
        self._first_torch_state: Any = None

    @property
    def were_drawn_from(self) -> bool:
        """Whether any finished `with` block drew a random number."""
        first = self._first_torch_state
        torch_moved = first is not None and not first.equal(self._torch_state)
        return torch_moved or (self._python_state, self._numpy_state) != self._first_states

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            GENERATORS_LOCK.acquire()
            self._outer_python = _take_state(random, self._outer_python)
            self._outer_numpy = np.random.get_bit_generator()
            self._swap_in()
        if not self._torch and "torch" in sys.modules:
            self._swap_torch_in()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap_out()
            random.setstate(self._outer_python.state)
            np.random.set_bit_generator(self._outer_numpy)
            GENERATORS_LOCK.release()

    def hand_over(self, other: Self) -> None:
        """End this set's only block and begin one of `other`'s, at half the cost of two swaps."""
        self._swap_out()
        self._depth = 0
        other._depth = 1
        other._outer_python = self._outer_python
        other._outer_numpy = self._outer_numpy
        other._swap_in()
        if "torch" in sys.modules:
            other._swap_torch_in()

    def _swap_in(self) -> None:
        random.setstate(self._python_state.state)
        np.random.set_bit_generator(self._bit_generator)  # this drops any normal draw that it held
        if self._numpy_with_normal:
            np.random.set_state(self._numpy_with_normal)

    def _swap_torch_in(self) -> None:
        # Another thread may be half way through importing torch.
        self._torch = getattr(sys.modules.get("torch"), "default_generator", None)
        if self._torch:
            self._outer_torch = self._torch.get_state()
            if self._torch_state is None:
                self._torch.manual_seed(self._torch_seed)
                self._torch_state = self._torch.get_state()
                self._first_torch_state = self._torch_state
            else:
                self._torch.set_state(self._torch_state)

    def _swap_out(self) -> None:
        if self._python_state is self._first_states[0]:
            self._python_state = _take_state(random, self._python_state)
        else:  # it has drawn before, and so will probably go on
            self._python_state = _PythonState(random.getstate())
        numpy_state = string_at(self._numpy_words, _NUMPY_STATE_BYTES)
        if self._numpy_with_normal or numpy_state != self._numpy_state:
            self._numpy_state = numpy_state
            whole: Any = np.random.get_state(legacy=False)
            self._numpy_with_normal = whole if whole["has_gauss"] else None
        if self._torch:
            self._torch_state = self._torch.get_state()
            self._torch.set_state(self._outer_torch)
            self._torch = None


@contextmanager
def preserved_global_generators() -> Iterator[None]:
    """Put the global generators back exactly, with any normal draw that NumPy was holding."""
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
