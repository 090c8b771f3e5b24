"""What watching does to real servers: when they render, and what a broken renderer costs."""

import signal
import time
import urllib.error
from contextlib import closing

import pytest
from processes import ALONE, ENVS, until
from small_runs import SMALL
from viewing import client_of, first_previews, get_json, start_viewer

from rollcast.proto.addresses import Address
from rollcast.viewer import pollers
from rollcast.viewer.dashboard import Dashboard
from rollcast.viewer.run_reader import RunReader

PAINTERS = f"{ENVS}:Painter", "--envs=8", "--workers=1"


def count_renders(envs):
    """Step for half a second, and return how many pictures have been rendered so far."""
    for _ in range(10):
        time.sleep(0.05)
        *_, info = envs.step(envs.action_space.sample())
    return info["renders"].sum()


def wait_until_rendering_stops(envs):
    until(lambda: count_renders(envs) == count_renders(envs), timeout_s=8)


def test_a_server_renders_only_while_frames_are_being_read(shell):
    server = shell.serve(*PAINTERS)
    viewer = start_viewer(shell, server.address)
    with client_of(server) as envs:
        until(lambda: get_json(f"{viewer.url}state")["tiles"])
        assert count_renders(envs) == 0

        until(lambda: len(get_json(f"{viewer.url}frames")) == 8)
        assert count_renders(envs) > 0
        wait_until_rendering_stops(envs)

        get_json(f"{viewer.url}frames")
        viewer.send_signal(signal.SIGSTOP)
        try:
            wait_until_rendering_stops(envs)
        finally:
            viewer.send_signal(signal.SIGCONT)

    with pytest.raises(urllib.error.HTTPError, match="403"):
        get_json(f"{viewer.url}state", Host="rebound.invalid")


def test_a_worker_that_is_slow_to_start_is_not_called_unanswering(shell, monkeypatch):
    monkeypatch.setattr(pollers, "_MIN_OVERDUE_S", 0.2)
    gate = shell.folder / "gate"
    server = shell.serve(
        f"{ENVS.with_name('slow.py')}:Gated", f"--kwarg=gate={gate}", "--workers=1"
    )
    gate.touch()
    servers = f"environment.servers=[{server.address}]"
    command = shell.start(*ALONE, servers, *SMALL[3:], "training.steps=32", "run_dir=run")
    targets = {"starting": RunReader(shell.folder / "run"), "busy": Address.parse(server.address)}
    for expected, target in targets.items():
        with closing(Dashboard(target, max_envs=8, fps=30)) as dashboard:

            def delay(dashboard=dashboard):
                dashboard.request_pictures()
                dashboard.update()
                return {x["state"] for x in dashboard.state["servers"]} - {
                    "connecting",
                    "idle",
                    "serving",
                }

            assert until(delay) == {expected}
            assert {tile["unanswered_s"] for tile in dashboard.state["tiles"]} == {None}
    gate.unlink()
    command.finish()


def test_a_renderer_that_raises_gives_way_to_observations_with_no_restart(shell):
    server = shell.serve(*PAINTERS, "--kwarg=fault=raise")
    with client_of(server) as envs:
        (worker,) = server.descendants("worker")
        previews = first_previews(Address.parse(server.address), 8)
        assert not any(preview.rendered for preview in previews)
        *_, info = envs.step(envs.action_space.sample())
        assert info["renders"].sum() > 0  # these are still the environments that raised
        assert server.descendants("worker") == [worker]


def test_a_renderer_that_crashes_gives_way_to_observations_after_one_restart(shell):
    painter = f"environment.id={ENVS}:Painter", "environment.kwargs.fault=crash"
    small = "agent.epochs=1", "layout.workers=1", "layout.actors=1"
    command, run = shell.under_way(*ALONE, *painter, *small)
    previews = first_previews(RunReader(run.path), 8)
    assert not any(preview.rendered for preview in previews)
    command.terminate()
    command.finish(143)
    assert run.summary["restarts"] == 1
