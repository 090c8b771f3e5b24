"""Turns signals into stop and save requests, which a loop acts on when it is safe to."""

import os
import signal
import stat
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Timer, current_thread, main_thread
from typing import Any

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP
SAVE_SIGNAL = signal.SIGUSR1


@dataclass
class StopRequest:
    """The stop and save requests that signals have made so far."""

    at_once: bool = False
    """Whether a stop signal raises KeyboardInterrupt at once, for work that has nothing to save."""
    signal: int = 0
    """The number of the stop signal received, or 0."""
    save: bool = False
    """Whether a checkpoint has been asked for, with no stop."""


@contextmanager
def deferred_stop(at_once: bool = False) -> Iterator[StopRequest]:
    """Record signals in a StopRequest instead of exiting. A second Ctrl-C interrupts at once."""
    request = StopRequest(at_once)

    def record(number: int, frame: Any) -> None:
        if number == signal.SIGHUP:
            _detach_from_terminal()
        if number == SAVE_SIGNAL:
            request.save = True
        elif request.at_once and _is_within(frame, resend_lost_interrupt):
            _interrupt_soon()  # an interrupt raised there would be dropped too
        elif request.at_once or request.signal == number == signal.SIGINT:
            request.at_once = False
            raise KeyboardInterrupt
        else:
            request.signal = number

    def resend_lost_interrupt(unraisable: Any) -> None:
        """Send SIGINT again if Python dropped its KeyboardInterrupt, as it does in a finaliser."""
        if unraisable.exc_type is KeyboardInterrupt:
            request.at_once = True
            _interrupt_soon()
        else:
            previous_hook(unraisable)

    previous_hook = sys.unraisablehook
    sys.unraisablehook = resend_lost_interrupt
    try:
        with handle_stop_signals(record):
            yield request
    finally:
        sys.unraisablehook = previous_hook


@contextmanager
def handle_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for the stop and save signals. Off the main thread, this does nothing."""
    numbers = {*STOP_SIGNALS, SAVE_SIGNAL} if current_thread() is main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        numbers.discard(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _interrupt_soon() -> None:
    Timer(0.01, signal.pthread_kill, (main_thread().ident, signal.SIGINT)).start()


def _is_within(frame: Any, function: Callable[..., Any]) -> bool:
    """Return whether `frame` is of a call to `function`, or of anything that this has called."""
    return any(caller.f_code is function.__code__ for caller, _ in traceback.walk_stack(frame))


def _detach_from_terminal() -> None:
    """Send terminal output to /dev/null, as writing to a closed terminal raises. Files are kept."""
    for output in (1, 2):
        if stat.S_ISCHR(os.fstat(output).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
