"""What counts as a stall, and what is only slow."""

from rollcast.experiments.monitoring.stalls import StallDetector


def after_rounds(wait_s, stopped=()):
    """Return a detector that has seen three rounds, its events, and the time."""
    events = []
    detector = StallDetector(lambda *event: events.append(event), lambda: list(stopped), now=0)
    now = 0
    for _ in range(3):
        detector.begin("learning", now + wait_s)
        now += wait_s + 1
        detector.begin("waiting", now)
    return detector, events, now


def test_an_unusual_wait_is_one_stall_until_the_next_round():
    detector, events, now = after_rounds(wait_s=0.1)
    assert detector.check(now + 4)["name"] == "waiting"
    detector.ranks_reported([{"awaited": [3]}], now + 5)
    assert detector.check(now + 6)["name"] == "stalled"
    detector.begin("saving", now + 7)
    detector.begin("waiting", now + 8)
    assert detector.check(now + 9)["name"] == "stalled"
    detector.begin("learning", now + 10)
    assert detector.check(now + 10)["name"] == "learning"
    (stall, cause), recovery = events
    assert stall == "stall"
    assert "group 3." in cause
    assert recovery == ("recovery", "Going again, after a stall of 10 s.")


def test_a_slow_simulator_has_not_stalled_unless_its_process_is_stopped():
    detector, events, now = after_rounds(wait_s=60)
    assert detector.check(now + 100)["name"] == "waiting"
    assert not events
    detector, events, now = after_rounds(wait_s=60, stopped=["An env worker (pid 7)"])
    assert "(pid 7) is stopped" in detector.check(now + 6)["cause"]


def test_a_long_update_or_first_round_is_not_a_stall():
    detector, events, now = after_rounds(wait_s=0.1)
    detector.begin("learning", now)
    assert detector.check(now + 600)["name"] == "learning"
    assert not events
    assert StallDetector(None, list, now=0).check(600)["name"] == "starting"


def test_frequent_checkpoints_do_not_hide_a_stall():
    detector, _, now = after_rounds(wait_s=0.1)
    for second in range(1, 8):
        detector.begin("saving", now + second)
        detector.begin("waiting", now + second + 0.1)
    assert detector.check(now + 7.5)["name"] == "stalled"
