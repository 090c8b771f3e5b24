"""Pictures from real servers, in a real browser and in video files."""

import json
import re
import shutil
import signal
import time
import urllib.error
import urllib.request
from contextlib import closing

import av
import numpy as np
import pytest
from envs import SPACES
from playwright.sync_api import expect, sync_playwright
from processes import ALONE, ENVS, free_port, until
from rollouts import recipe

from rollcast.envserver.local.group import Group
from rollcast.envserver.local.pictures import from_jpeg, to_jpeg
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.monitoring.scalars import ProgressTable
from rollcast.viewer.runs import RunReader, reachable

expect.set_options(timeout=60_000)
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
RED = """image => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(image, 0, 0, 1, 1);
    const [red, green, blue] = context.getImageData(0, 0, 1, 1).data;
    return red > 240 && green + blue < 20;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with (
        sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=chromium)) as it,
    ):
        yield it


@pytest.fixture
def page(browser):
    errors = []
    with closing(browser.new_page()) as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def stopwatch(shell, *arguments):
    viewer = shell.start("viewer", *arguments)
    viewer.url = viewer.wait_for(r"(?s)Watch at (\S+).*ssh")[1]
    return viewer


def get(url, **headers):
    with DIRECT.open(urllib.request.Request(url, headers=headers), timeout=30) as reply:
        return json.load(reply)


def frames_of(video):
    with av.open(str(video)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def assert_plays(page, video):
    page.goto(video.as_uri())
    page.wait_for_function("document.querySelector('video').readyState >= 2")
    assert page.evaluate("document.querySelector('video').videoWidth") >= 200


@pytest.mark.parametrize("name", sorted(SPACES.keys() - {"text"}))
def test_any_observation_can_be_drawn(name):
    group = Group(recipe("Echo", observes=name, takes="discrete"), 8)
    group.reset(range(8))
    previews = group.look(range(8))
    assert not any(preview.rendered for preview in previews)
    assert len({from_jpeg(to_jpeg(preview.frames[0], 320)).tobytes() for preview in previews}) > 1


@pytest.mark.parametrize(
    "made",
    [
        Recipe("CartPole-v1"),
        Recipe("Acrobot-v1"),
        Recipe("TetrisSim-v0"),
        Recipe("ALE/Pong-v5", vectorize="scalar"),
    ],
    ids=lambda made: made.id,
)
def test_looking_renders_and_changes_nothing(made):
    with closing(Group(made, 2)) as watched, closing(Group(made, 2)) as unwatched:
        watched.reset([1, 2]), unwatched.reset([1, 2])
        for length in range(3):
            (preview,) = watched.look([1])
            assert preview.rendered and preview.length == length and preview.frames[0].std() > 0
            action = (np.zeros(2, np.int64),)
            np.testing.assert_equal(tuple(watched.step(action)), tuple(unwatched.step(action)))


def test_a_server_renders_only_while_frames_are_being_read(shell):
    _, run = shell.under_way(*ALONE, f"environment.id={ENVS}:Painter", "agent.epochs=1")
    viewer = stopwatch(shell, run.path)

    def renders_after_a_while():
        time.sleep(2)
        run.goes_on()
        return float(run.progress[-1]["info/renders"])

    until(lambda: get(f"{viewer.url}state")["tiles"])
    assert renders_after_a_while() == 0
    until(lambda: len(get(f"{viewer.url}frames")) == 8)
    assert 0 < renders_after_a_while() == renders_after_a_while()
    get(f"{viewer.url}frames")
    viewer.send_signal(signal.SIGSTOP)
    try:
        assert renders_after_a_while() == renders_after_a_while()
    finally:
        viewer.send_signal(signal.SIGCONT)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(f"{viewer.url}state", Host="rebound.invalid")


@pytest.mark.parametrize(("fault", "restarts"), [("raise", 0), ("crash", 1)])
def test_a_broken_renderer_gives_way_to_observations(shell, fault, restarts):
    painter = f"environment.id={ENVS}:Painter", f"environment.kwargs.fault={fault}"
    command, run = shell.under_way(*ALONE, *painter, "agent.epochs=1", "layout.workers=1")
    viewer = stopwatch(shell, run.path)
    until(lambda: len(get(f"{viewer.url}frames")) == 8)
    assert not any(frame["rendered"] for frame in get(f"{viewer.url}frames").values())
    command.terminate()
    command.finish(143)
    assert run.summary["restarts"] == restarts


def test_the_page_follows_a_server_as_it_goes_and_comes_back(shell, page):
    hostile = shell.folder / "<img src=x onerror=alert(1)>&amp;.py"
    hostile.write_text(ENVS.read_text())
    serving = f"{hostile}:Painter", "--envs", 4, "--workers", 1
    server = shell.serve(*serving)
    page.goto(stopwatch(shell, server.address).url)
    expect(page.locator("#notice")).to_contain_text("No run is using this server")
    expect(page.locator("#title")).to_have_text(f"{hostile}:Painter")

    patient = f"environment.servers=[{server.address}]", "environment.connect_timeout_s=100"
    shell.under_way(*ALONE, *patient)
    tiles = page.locator("#grid .tile")
    expect(tiles).to_have_count(4)
    expect(tiles.last).to_contain_text(re.compile(r"step \d.*return \d"))
    until(lambda: tiles.last.locator("img").evaluate(RED))
    assert page.locator("img").count() == 4
    tiles.last.click()
    expect(page.locator("dialog img")).to_be_visible()
    assert page.locator("dialog img").bounding_box()["height"] > 500
    page.keyboard.press("Escape")
    expect(page.locator("dialog img")).to_be_hidden()

    server.kill()
    expect(page.locator("#notice")).to_contain_text("has gone")
    expect(tiles).to_have_count(0)
    shell.serve(*serving, "--bind", server.address)
    expect(page.locator("#state")).to_have_text("serving")
    expect(tiles).to_have_count(4)
    until(lambda: tiles.last.locator("img").evaluate(RED))


def test_the_page_shows_a_run_while_it_lasts_and_its_curves_afterwards(shell, page):
    command, run = shell.under_way(*ALONE, "layout.ranks=2", run="my run")
    assert "watch        viewer 'my run'\n" in command.output
    viewer = stopwatch(shell, run.path, "--port", port := free_port())
    assert f"ssh -L {port}:127.0.0.1:{port} " in viewer.output
    page.goto(viewer.url)
    expect(page.locator("#state")).to_have_text("running")
    expect(page.locator("#grid .tile")).to_have_count(8)
    expect(page.locator("#processes .row")).to_have_count(6)  # servers, actors and ranks
    expect(page.locator("#speed-chart polyline")).to_be_attached()
    command.terminate()
    command.finish(143)
    expect(page.locator("#state")).to_have_text("stopped")
    page.goto(stopwatch(shell, run.path).url)
    expect(page.locator("#return-chart polyline")).to_be_attached()
    expect(page.locator("#counters")).to_contain_text(f"{run.summary['steps']:,}")
    assert float(page.locator("#return").inner_text()) == pytest.approx(
        run.summary["mean_return"], rel=1e-3
    )


def test_recordings_and_films_play_in_a_browser(shell, page):
    command, run = shell.under_way(*ALONE, f"environment.id={ENVS}:Painter")
    shell.run("viewer", run.path, "--record", "grid.mp4", "--seconds", 1, "--envs", 4)
    grid = frames_of(shell.folder / "grid.mp4")
    assert len(grid) > 1 and np.mean((grid[-1][..., 0] > 240) & (grid[-1][..., 2] < 20)) > 0.7
    until_the_end = shell.start("viewer", run.path, "--record", "rest.mp4")
    until_the_end.wait_for("Recording 8")
    command.terminate()
    assert "Recorded" in until_the_end.finish()
    assert "--video" in shell.run("viewer", run.path, "--record", "grid.mp4", status=1)
    assert len(frames_of(shell.folder / "grid.mp4")) == len(grid)

    film = "rollcast", "test", run.path, "--episodes", 1, "--video"
    assert "play.mp4" in shell.run(*film, "film.avi", status=1)
    total = float(shell.run(*film, "new/film.mp4").split("return ")[1].split()[0])
    length = len(frames_of(shell.folder / "new/film.mp4"))
    assert total == length * (length + 1) / 2
    for video in ("grid.mp4", "new/film.mp4"):
        assert_plays(page, shell.folder / video)


def test_a_curve_stays_short_and_follows_new_columns_and_resumes(tmp_path):
    table = ProgressTable(tmp_path / "progress.csv", 0)
    reader = RunReader(tmp_path)
    assert (reader.read()["state"], reader.read()["curve"]) == ("queued", [])
    (tmp_path / "failure.txt").write_text("It could not start.")
    assert reader.read()["state"] == "failed"
    for steps in range(1, 3001):
        returns = {"rollout/ep_rew_mean": -steps} if steps > 5 else {}
        table.write({"time/total_timesteps": steps, "time/time_elapsed": steps / 2, **returns})
        if steps in (3, 700):
            assert reader.read()["curve"][-1][0] == steps
    curve = reader.read()["curve"]
    assert (
        300 <= len(curve) <= 601 and curve[0] == [1, 0.5, None] and curve[-1] == [3000, 1500, -3000]
    )
    ProgressTable(tmp_path / "progress.csv", 100)
    assert reader.read()["curve"][-1] == [100, 50, -100]


def test_another_machines_private_addresses_are_never_tried():
    private = ["ipc:///dev/null", "tcp://127.0.0.1:5"]
    assert reachable({"host": "elsewhere", "addresses": private}) is None
    assert reachable({"host": "elsewhere", "addresses": [*private, "elsewhere:6"]}).port == 6
