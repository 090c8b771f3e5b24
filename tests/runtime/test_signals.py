"""Turning signals into requests to stop."""

LOSES_A_SIGNAL = """
import signal, time
from rollcast.runtime.signals import deferred_stop
class Finalised:
    def __del__(self): signal.raise_signal(signal.SIGTERM)
try:
    with deferred_stop(at_once=True):
        Finalised()
        for _ in range(2000):  # a signal that comes just before a sleep does not cut it short
            time.sleep(0.01)
except KeyboardInterrupt:
    print("stopped")
"""


def test_a_signal_that_lands_in_a_finaliser_still_stops(shell):
    assert shell.run("python", "-c", LOSES_A_SIGNAL) == "stopped\n"


def test_it_still_stops_if_the_signal_is_sent_again_too_soon(shell):
    """On a busy machine, the timer can fire before the call that started it has returned."""
    slow_start = (
        "import threading, time\n"
        "start = threading.Timer.start\n"
        "delays = [0.2]\n"
        "threading.Timer.start = lambda t: start(t) or (delays and time.sleep(delays.pop()))"
    )
    assert shell.run("python", "-c", slow_start + LOSES_A_SIGNAL) == "stopped\n"
