"""Watching a run whose environments are in its actors."""

import pytest
from processes import ALONE, ENVS, until
from viewing import first_previews, frames_of

from rollcast.envserver.local.pictures import from_jpeg
from rollcast.proto.addresses import Address
from rollcast.runtime.run_files import read_status
from rollcast.viewer.run_reader import RunReader

INLINE = *ALONE, "layout.envs=inline", "agent.epochs=1", "agent.unroll=16"
PAINTERS = f"environment.id={ENVS}:Painter"


def stop(command):
    command.terminate()
    command.finish(143)


def test_a_compiled_environment_is_shown_and_recorded_by_default(shell):
    command, run = shell.under_way(*ALONE)
    assert not command.descendants("envserver")
    previews = first_previews(RunReader(run.path), 8)
    assert all(preview.rendered for preview in previews)
    assert len({preview.frames[0].tobytes() for preview in previews}) > 1
    shell.run("viewer", run.path, "--record=run.mp4", "--seconds=1", "--envs=2")
    frames = frames_of(shell.folder / "run.mp4")
    assert frames[0].std() > 10
    assert (frames[0] != frames[-1]).any()
    stop(command)
    assert run.summary["restarts"] == 0


def test_each_actor_renders_only_for_a_viewer_and_is_reached_by_the_runs_address(shell):
    command, run = shell.under_way(*INLINE, PAINTERS, "layout.actors=2", "layout.bind=127.0.0.1:*")
    assert {float(row["info/renders"]) for row in until(lambda: run.progress)} == {0}
    _, second = read_status(run.path).servers
    over_tcp = first_previews(Address.parse(second["addresses"][-1]), 4)
    for preview in over_tcp + first_previews(RunReader(run.path), 8):
        assert from_jpeg(preview.frames[0]).mean(axis=(0, 1)) == pytest.approx([255, 0, 0], abs=2)
    until(lambda: float(run.progress[-1]["info/renders"]) > 0)
    stop(command)


@pytest.mark.parametrize(
    ("fault", "layout", "restarts"),
    [
        ("raise", "layout.actors=1", 0),
        ("crash", "layout.actors=1", 1),
        ("crash", "environment={isolate:true,count:1}", 1),
        ("crash", "executor=debug", 0),
    ],
)
def test_a_broken_renderer_cannot_end_a_run_that_has_no_restarts(shell, fault, layout, restarts):
    broken = PAINTERS, f"environment.kwargs.fault={fault}", "environment.max_restarts=0"
    command, run = shell.under_way(*INLINE, layout, *broken)
    (preview,) = first_previews(RunReader(run.path), 1)
    assert not preview.rendered
    rows = len(run.progress)
    until(lambda: len(run.progress) > rows + 1)
    stop(command)
    assert run.summary["restarts"] == restarts
    assert command.output.count("It was rendering for a viewer") == restarts
