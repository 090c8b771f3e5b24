"""Turns signals into requests that a loop honours when it is safe to."""

import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Timer, current_thread, main_thread
from typing import Any

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP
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
        if number == signal.SIGHUP:
            _leave_the_terminal()
        if number == SAVE_SIGNAL:
            request.save = True
        elif request.at_once or request.signal == number == signal.SIGINT:
            request.at_once = False
            raise KeyboardInterrupt
        else:
            request.signal = number

    def swallowed(lost: Any) -> None:
        """Python drops an interrupt that lands in a finaliser, so that one is sent again."""
        if lost.exc_type is KeyboardInterrupt:
            request.at_once = True
            Timer(0.01, signal.pthread_kill, (main_thread().ident, signal.SIGINT)).start()
        else:
            usual(lost)

    usual = sys.unraisablehook
    sys.unraisablehook = swallowed
    try:
        with handling(note):
            yield request
    finally:
        sys.unraisablehook = usual


@contextmanager
def handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Take the signals that stop or save. Only the main thread is ever given any."""
    numbers = {*STOP_SIGNALS, SAVE_SIGNAL} if current_thread() is main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        numbers.discard(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _leave_the_terminal() -> None:
    """Writing to one that has closed would raise. A file or a pipe is kept."""
    for output in (1, 2):
        if stat.S_ISCHR(os.fstat(output).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
