"""Turns signals into requests that a loop honours when it is safe to."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2
SAVE_SIGNAL = signal.SIGUSR1


@dataclass
class StopRequest:
    at_once: bool = False
    """Interrupt rather than wait to be asked, as suits work that has nothing to save."""
    signal: int = 0
    """The number of the signal that asked, or 0."""
    save: bool = False
    """Whether a checkpoint has been asked for, with no stop."""


@contextmanager
def deferred_stop(at_once: bool = False) -> Iterator[StopRequest]:
    """Note the first signal and carry on. A second Ctrl-C interrupts at once."""
    request = StopRequest(at_once)

    def note(number: int, _frame: object) -> None:
        if number == SAVE_SIGNAL:
            request.save = True
        elif request.at_once or request.signal == number == signal.SIGINT:
            request.at_once = False
            raise KeyboardInterrupt
        else:
            request.signal = number

    previous = {number: signal.signal(number, note) for number in (*STOP_SIGNALS, SAVE_SIGNAL)}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
