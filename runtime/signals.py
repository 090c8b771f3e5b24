"""Turns Ctrl-C and SIGTERM into a request that a loop honours when it is safe to."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    at_once: bool = False
    """Interrupt rather than wait to be asked, as suits work that has nothing to save."""
    signal: int = 0
    """The number of the signal that asked, or 0."""


@contextmanager
def deferred_stop(at_once: bool = False) -> Iterator[StopRequest]:
    """Note the first signal and carry on. A second Ctrl-C interrupts at once."""
    request = StopRequest(at_once)

    def note(number: int, _frame: object) -> None:
        if request.at_once or request.signal == number == signal.SIGINT:
            request.at_once = False
            raise KeyboardInterrupt
        request.signal = number

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
