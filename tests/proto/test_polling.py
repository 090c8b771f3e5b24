"""When a wait spins, and which coroutines it wakes."""

import os
import socket
import threading
from contextlib import ExitStack
from functools import partial

import pytest
import zmq
from processes import until

from rollcast.proto import connection, polling
from rollcast.proto.connection import Scheduler
from rollcast.proto.polling import SPIN_S, Poller
from rollcast.proto.sockets import new_socket


@pytest.fixture
def spins(monkeypatch):
    """Return a function that waits in vain on a given machine, and says whether it spun."""
    read_end, write_end = os.pipe()
    yields = []
    monkeypatch.setattr(os, "sched_yield", lambda: yields.append(threading.get_ident()))
    monkeypatch.setattr(polling, "SPIN_S", 100 * SPIN_S)  # long enough on a busy machine

    def spins(poller, cores, runnable, timeout_s=SPIN_S, spin=True):
        monkeypatch.setattr(polling, "core_count", lambda: cores)
        monkeypatch.setattr(polling, "_runnable_threads", lambda: runnable)
        yields.clear()
        poller.watch(read_end)
        assert not poller.wait(timeout_s, spin)
        return threading.get_ident() in yields

    yield spins
    os.close(read_end)
    os.close(write_end)


@pytest.mark.parametrize(
    ("cores", "runnable", "expected"),
    [(2, 2, True), (8, 1, True), (2, 3, False), (1, 1, False), (1.5, 1, False), (8, 0, False)],
)
def test_a_wait_spins_only_with_a_core_for_every_runnable_thread(spins, cores, runnable, expected):
    assert spins(Poller(), cores, runnable) == expected


def test_a_wait_does_not_spin_after_a_long_one_or_unless_asked(spins):
    poller = Poller()
    assert not spins(poller, 2, 1, spin=False)
    assert spins(poller, 2, 1)
    assert not spins(poller, 2, 1)


def test_the_machines_own_figures_are_read():
    assert polling._runnable_threads() >= 1
    assert 0 < polling.core_count() <= len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
        ({}, float("inf")),
    ],
)
def test_a_containers_quota_is_read_from_either_version_of_cgroups(tmp_path, files, quota):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert polling.cpu_quota(tmp_path) == quota


def test_sockets_and_files_wake_only_the_coroutines_that_wait_on_them(monkeypatch):
    monkeypatch.setattr(connection, "TICK_S", 30)
    resumed = []

    def waiter(name, item, read):
        yield item
        resumed.append(name)
        return read()

    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(new_socket(zmq.PAIR)) for _ in range(2))
        ours.bind("inproc://polling")
        theirs.connect("inproc://polling")
        pairs = [list(map(stack.enter_context, socket.socketpair())) for _ in range(2)]
        scheduler = Scheduler()
        waiters = [waiter("socket", ours, ours.recv)]
        waiters += [waiter(n, a.fileno(), partial(a.recv, 9)) for n, (a, _) in enumerate(pairs)]
        for coroutine in waiters:
            scheduler.add(coroutine)
        for coroutine in scheduler.wait():
            scheduler.resume(coroutine)
        for index, sender in [(2, pairs[1][1]), (0, theirs), (1, pairs[0][1])]:
            threading.Timer(0.02, sender.send, [b"news"]).start()
            assert until(scheduler.wait) == [waiters[index]]
            with pytest.raises(StopIteration, match="news"):
                scheduler.resume(waiters[index])
    assert resumed == [1, "socket", 0]
    assert not scheduler.awaited
