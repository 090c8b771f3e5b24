"""A link to a real worker: steps through shared memory or ZeroMQ, faults, and reset options."""

import os
import resource
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from env_servers import link_to, thread_server
from processes import ENVS, until
from rollouts import recipe

from rollcast.envserver.server.group_host import GroupHost
from rollcast.proto.connection import NoReplyError, wait_for
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.errors import RollcastError

ACTION = (np.zeros(2, np.int64),)
WORKER = "rollcast.envserver.server.worker"


@pytest.fixture(scope="module")
def counters(module_shell):
    return module_shell.serve(f"{ENVS}:Counter", "--workers=1")


@pytest.fixture(scope="module")
def chores(module_shell):
    return module_shell.serve(f"{ENVS}:Chores", "--workers=1")


@pytest.fixture(params=["shared memory", "ZeroMQ"])
def shares(request, monkeypatch):
    shares = request.param == "shared memory"
    monkeypatch.setenv("ROLLCAST_SHARED_MEMORY", str(int(shares)))
    return shares


def blocks_of(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:rollcast-steps")


def play(link, first, last):
    """Take the steps from `first` to `last`, and return each one's observations and rewards."""
    steps = [wait_for(link.step(ACTION, seq)) for seq in range(first, last + 1)]
    return [(step.observation[0].tolist(), step.reward.tolist()) for step in steps]


def another_link(link):
    """Return what another actor would have for the same group."""
    return closing(type(link)(*list(vars(link).values())[:8]))


@pytest.fixture(scope="module")
def expected():
    """Twelve steps, from a server that knows nothing of channels and so ignores the offer."""
    with thread_server(recipe("Counter"), 2) as address, link_to(address) as link:
        wait_for(link.reset([0, 1]))
        return play(link, 1, 12)


def test_both_paths_give_the_same_steps_and_leave_nothing_open(counters, expected, shares):
    (worker,) = counters.descendants(WORKER)
    with link_to(counters.address) as link:
        wait_for(link.reset([0, 1]))
        assert play(link, 1, 1) == expected[:1]
        messages = link._worker._last_id
        assert play(link, 2, 12) == expected[1:]
        assert link._worker._last_id - messages == (0 if shares else 11)
        assert blocks_of(os.getpid()) == blocks_of(worker.pid) == shares
    assert blocks_of(os.getpid()) == 0
    until(lambda: blocks_of(worker.pid) == 0)


def test_no_action_is_applied_twice_out_of_order_or_in_an_old_epoch(counters, expected, shares):
    with link_to(counters.address) as link:
        wait_for(link.reset([0, 1]))
        assert play(link, 1, 3) + play(link, 3, 4) == expected[:3] + expected[2:4]
        with pytest.raises(RefusalError, match="expects seq 5, not 9"):
            play(link, 9, 9)
        with pytest.raises(RefusalError, match=r"needs the array 'action\.0'"):
            wait_for(link.step((np.zeros(1, np.int64),), 5))
        assert play(link, 5, 6) == expected[4:6]
        with another_link(replace(link, epoch=1)) as later:
            wait_for(later.reset([0, 1]))
            with pytest.raises(RefusalError, match="moved on to epoch 1"):
                play(link, 7, 7)
            assert play(later, 1, 3) == expected[:3]


def test_two_actors_take_turns_with_a_group(counters, expected):
    (worker,) = counters.descendants(WORKER)
    with link_to(counters.address) as first, another_link(first) as second:
        wait_for(first.reset([0, 1]))
        steps = play(first, 1, 3) + play(second, 4, 6) + play(first, 7, 12)
        assert steps == expected
        assert first._channel
        assert blocks_of(worker.pid) == 1


def test_an_abandoned_step_can_be_asked_for_again(counters, expected):
    with link_to(counters.address) as link:
        wait_for(link.reset([0, 1]))
        play(link, 1, 2)
        with closing(link.step(ACTION, 3)) as abandoned:
            next(abandoned)
        assert play(link, 3, 12) == expected[2:]


def test_a_worker_without_room_for_a_block_steps_over_zeromq(counters, expected):
    (worker,) = counters.descendants(WORKER)
    limits = worker.rlimit(resource.RLIMIT_FSIZE)
    worker.rlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with link_to(counters.address) as link:
            wait_for(link.reset([0, 1]))
            assert play(link, 1, 12) == expected
            assert blocks_of(worker.pid) == 0
    finally:
        worker.rlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("raise", RefusalError, "(?s)Traceback.*fell over"),
        ("crash", NoReplyError, "worker died"),
        ("freeze", NoReplyError, "A step took over 0.5 s"),
    ],
)
def test_a_fault_in_a_shared_step_is_reported_and_a_new_epoch_recovers(shell, fault, error, words):
    server = shell.serve(f"{ENVS}:Fragile", f"--kwarg=fault={fault}", "--workers=1")
    with link_to(server.address) as link:
        wait_for(link.reset([0, 1]))
        play(link, 1, 19)
        assert link._channel
        with pytest.raises(error, match=words):
            link.step_timeout_s = 0.5 if fault == "freeze" else 30
            play(link, 20, 20)
        if error is NoReplyError:
            server.wait_for("Starting another")
        link.step_timeout_s = 30
        link.start_new_epoch()
        wait_for(link.reset([0, 1]))
        play(link, 1, 3)
        assert link._channel


def test_a_stopped_worker_times_out_and_a_killed_server_leaves_nothing(shell):
    server = shell.serve(f"{ENVS}:Counter", "--workers=1")
    (worker,) = server.descendants(WORKER)
    with link_to(server.address, release=False) as link:
        wait_for(link.reset([0, 1]))
        play(link, 1, 2)
        files = [str(path.readlink()) for path in Path(f"/proc/{worker.pid}/fd").iterdir()]
        assert "/memfd:rollcast-steps (deleted)" in files
        assert not [name for name in files if name.startswith("/dev/shm")]
        worker.suspend()
        until(lambda: worker.status() == psutil.STATUS_STOPPED)
        link.step_timeout_s = 0.1
        with pytest.raises(NoReplyError, match=r"A step took over 0\.1 s"):
            play(link, 3, 3)
        worker.kill()
        server.wait_for("Starting another")
        link.step_timeout_s = 30
        link.start_new_epoch()
        wait_for(link.reset([0, 1]))
        play(link, 1, 2)
        assert link._channel
        server.send_signal(signal.SIGKILL)
        server.finish(-signal.SIGKILL)
    shell.assert_nothing_left()


def lengths(link, first, last):
    """Return the length of each episode of the first environment that ends within these steps."""
    steps = [wait_for(link.step(ACTION, seq)) for seq in range(first, last + 1)]
    return [length for step in steps for env, _, length in step.episodes if env == 0]


def test_reset_options_reach_every_later_reset_until_they_are_replaced(chores, shares):
    with link_to(chores.address) as link:
        link.set_reset_options({"task": 2})
        assert wait_for(link.reset([0, 1]))[0].tolist() == [[2], [2]]
        assert lengths(link, 1, 5) == [2, 2]
        link.set_reset_options({"task": np.int64(3), "map": np.eye(2)})
        assert lengths(link, 6, 13) == [2, 3, 3]
        assert wait_for(link.reset([0, 1], {"task": 1}, seq=14))[0].tolist() == [[1], [1]]
        assert lengths(link, 15, 19) == [1, 3]
        link.set_reset_options(None)
        assert lengths(link, 20, 71) == [3, 50]


def test_reset_options_follow_a_group_between_actors_and_into_a_new_epoch(chores, shares):
    with link_to(chores.address) as first, another_link(first) as second:
        first.set_reset_options({"task": 2})
        wait_for(first.reset([0, 1]))
        assert lengths(first, 1, 3) == [2]
        second.set_reset_options({"task": 3})
        assert lengths(second, 4, 8) == [2, 3]
        assert lengths(first, 9, 14) == [3, 2, 2]
        first.start_new_epoch()
        assert wait_for(first.reset([0, 1]))[0].tolist() == [[2], [2]]


def test_reset_options_must_be_a_map(chores):
    with link_to(chores.address) as link:
        link._reset_options = [1]
        with pytest.raises(RefusalError, match="`reset_options` must be a map or nil"):
            wait_for(link.reset([0, 1]))


def test_a_server_that_ignores_reset_options_is_an_error_only_once_they_are_set(monkeypatch):
    handle = GroupHost.handle

    def ignore_them(host, request):
        fields = {name: x for name, x in request.fields.items() if name != "reset_options"}
        return handle(host, request._replace(fields=fields))

    monkeypatch.setattr(GroupHost, "handle", ignore_them)
    with thread_server(recipe("Chores"), 2) as address, link_to(address) as link:
        wait_for(link.reset([0, 1]))
        play(link, 1, 2)
        link.set_reset_options({"task": 2})
        with pytest.raises(RollcastError, match="does not take reset options"):
            play(link, 3, 3)
