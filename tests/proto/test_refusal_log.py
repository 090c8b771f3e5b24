"""A server's log of refused clients, with no socket or clock."""

from rollcast.proto.access.refusals import RefusalLog


def test_a_client_that_retries_is_logged_once_a_minute(caplog):
    refusals = RefusalLog()
    for now in range(70):
        refusals.add("10.0.0.7", "It is busy.", now)
    line = "Refused a client at 10.0.0.7: It is busy."
    assert caplog.messages == [line, "59 more refusals were left out of this log.", line]


def test_a_client_can_neither_flood_the_log_nor_start_a_line_of_it(caplog):
    refusals = RefusalLog()
    for number in range(100):
        refusals.add("", f"{number}\nServing a run.\u2028\x1b[2J" * 1000, now=0)
    assert len(caplog.messages) == 20
    assert all(line.isprintable() and len(line) < 400 for line in caplog.messages)
