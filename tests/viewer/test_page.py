"""The viewer's page and its videos, in a real browser."""

import json
import logging
import re
import shutil
from contextlib import closing
from urllib.error import HTTPError

import numpy as np
import psutil
import pytest
from games import NIM
from playwright.sync_api import expect, sync_playwright
from processes import ALONE, ENVS, ROOT, free_port, until
from small_runs import FRAGILE, PACED, SMALL
from viewing import client_of, frames_of, get_json, start_viewer

from rollcast.experiments.monitoring.event_log import append_event

pytestmark = [pytest.mark.subprocess, pytest.mark.needs("chromium")]

expect.set_options(timeout=60_000)
IS_RED = """image => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(image, 0, 0, 1, 1);
    const [red, green, blue] = context.getImageData(0, 0, 1, 1).data;
    return red > 240 && green + blue < 20;
}"""
KEEP_NOTICES = """() => {
    const notice = document.querySelector("#notice");
    window.notices = new Set();
    new MutationObserver(() => notices.add(notice.textContent))
        .observe(notice, { childList: true, subtree: true });
}"""
FIRST_MARKS_X = "svg => svg.querySelector('.mark line').x1.baseVal.value"
SLOW = ENVS.with_name("slow.py")
SOON_MS = 20_000
"""Less than the 30 s after which any silent run is taken for dead."""
HTML = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium)) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    """A browser tab, which fails the test if its script raises."""
    errors = []
    with closing(browser.new_page()) as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def assert_plays(page, video):
    page.goto(video.as_uri())
    page.wait_for_function("document.querySelector('video').readyState >= 2")
    assert page.evaluate("document.querySelector('video').videoWidth") >= 200


def assert_fits_a_phone(page):
    for width in (320, 375):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for card in page.locator(".card:visible").all():
            assert card.evaluate("card => card.scrollWidth <= card.clientWidth")
    page.set_viewport_size({"width": 1280, "height": 720})


def test_the_page_follows_a_server_as_it_goes_and_comes_back(shell, page):
    named_like_html = shell.folder / "<img src=x onerror=alert(1)>&amp;.py"
    named_like_html.write_text(ENVS.read_text())
    painters = f"{named_like_html}:Painter", "--envs=4", "--workers=1"
    server = shell.serve(*painters)
    page.goto(start_viewer(shell, server.address).url)
    expect(page.locator("#notice")).to_contain_text("No run is using this server")
    expect(page.locator("#title")).to_have_text(f"{named_like_html}:Painter")

    tiles = page.locator("#grid .tile")
    with client_of(server):
        expect(tiles).to_have_count(4)
        expect(tiles.last).to_contain_text(re.compile(r"step \d.*return \d"))
        until(lambda: tiles.last.locator("img").evaluate(IS_RED))
        assert page.locator("img").count() == 4

        tiles.last.click()
        expect(page.locator("dialog img")).to_be_visible()
        assert page.locator("dialog img").bounding_box()["height"] > 500
        page.keyboard.press("Escape")
        expect(page.locator("dialog img")).to_be_hidden()

        tiles.last.click()
        page.get_by_role("button", name="Close").click(timeout=SOON_MS)
        expect(page.locator("dialog img")).to_be_hidden()

        (worker,) = server.descendants("server.worker")
        worker.suspend()
        expect(page.locator("#state")).to_have_text("not answering")
        worker.resume()
        expect(page.locator("#state")).to_have_text("serving")

        server.kill()
        expect(page.locator("#notice")).to_contain_text("has gone")
        expect(tiles).to_have_count(0)

    with client_of(shell.serve(*painters, "--bind", server.address)):
        expect(page.locator("#state")).to_have_text("serving")
        expect(tiles).to_have_count(4)
        until(lambda: tiles.last.locator("img").evaluate(IS_RED))


def test_a_run_is_shown_and_recorded_while_it_lasts_and_its_curves_stay(shell, page):
    command, run = shell.under_way(*ALONE, "layout.ranks=2", run="my run")
    assert "watch        viewer 'my run'\n" in command.output
    recorder = shell.start("viewer", run.path, "--record=run.mp4", "--fps=2")
    port = free_port()
    viewer = start_viewer(shell, run.path, "--port", port, "--fps=2")
    assert f"ssh -L {port}:127.0.0.1:{port} " in viewer.output
    page.goto(viewer.url)
    page.evaluate(KEEP_NOTICES)
    expect(page.locator("#state")).to_have_text("running")
    expect(page.locator("#grid .tile")).to_have_count(8)
    expect(page.locator("#processes .row")).to_have_count(4)  # actors and ranks
    expect(page.locator("#speed-chart polyline")).to_be_attached()
    recorder.wait_for("Recording 8")

    command.terminate()
    command.finish(143)
    assert "Recorded" in recorder.finish()
    assert frames_of(shell.folder / "run.mp4")[-1].std() > 10
    expect(page.locator("#state")).to_have_text("stopped")
    assert not re.search("layout.bind|socket|gone", page.evaluate("[...notices].join()"))

    page.goto(start_viewer(shell, run.path).url)
    expect(page.locator("#return-chart polyline")).to_be_attached()
    expect(page.locator("#counters")).to_contain_text(f"{run.summary['steps']:,}")
    shown_return = float(page.locator("#return").inner_text())
    assert shown_return == pytest.approx(run.summary["mean_return"], rel=1e-3)


def test_the_page_tells_what_goes_wrong_with_a_runs_processes(shell, cli, page):
    command, run = shell.under_way(*ALONE, f"environment.id={ENVS}:Counter", PACED, *SMALL)
    viewer_arguments = run.path, "--port", free_port(), "--fps=1", "--envs=2"
    viewer = start_viewer(shell, *viewer_arguments)
    page.goto(viewer.url)
    page.evaluate(KEEP_NOTICES)
    state = page.locator("#state")
    notice = page.locator("#notice")
    expect(state).to_have_text("running")
    expect(page.locator("#title")).to_contain_text("ppo on ")
    expect(page.locator("#stage")).to_have_text("environment")
    expect(page.locator("#grid .tile")).to_have_count(2)
    expect(page.locator(".numbers").first.locator("b")).to_have_text([re.compile(r"^\d+$")] * 3)
    assert_fits_a_phone(page)

    (worker,) = command.descendants("server.worker")
    worker.kill()
    expect(page.locator("#events .fault").first).to_contain_text("worker died")
    expect(page.locator("#events .cause")).to_contain_text("Worker 0 was killed by signal 9")
    expect(page.locator("#events .recovery", has_text="Recovered in")).to_be_visible()
    expect(page.locator("#return-chart .mark.bad")).to_have_count(1)

    (worker,) = command.descendants("server.worker")
    worker.suspend()
    expect(notice).to_contain_text(f"worker (pid {worker.pid}) is stopped", timeout=SOON_MS)
    expect(state).to_have_text("stalled")
    expect(page.locator("#speed")).to_have_text("0")
    expect(page.locator("#grid .tile").first).to_contain_text("No answer")
    expect(page.locator("#processes .good")).to_have_count(0)
    worker.resume()
    expect(page.locator("#events li").first).to_contain_text("after a stall")
    expect(state).to_have_text("running")
    expect(page.locator("#grid")).not_to_contain_text("No answer")
    expect(page.locator("#processes .good").first).to_be_visible()

    viewer.kill()
    expect(state).to_have_text("disconnected")
    expect(page.locator("#processes .good")).to_have_count(0)
    start_viewer(shell, *viewer_arguments)
    expect(state).to_have_text("running")

    (rank,) = psutil.Process(command.pid).children()
    reached = run.read("live.json")["steps"]
    rank.kill()
    expect(page.locator("#events .start")).to_have_count(2)
    expect(state).to_have_text("running")
    # With no checkpoint the run began again, so the worker's death and the stall are discarded.
    (mark,) = get_json(f"{viewer.url}state")["run"]["marks"]
    assert "killed by signal 9" in mark["text"]
    assert mark["steps"] >= reached > 0
    expect(page.locator("#return-chart .mark")).to_have_count(1)
    expect(page.locator("#events .fault.discarded")).to_contain_text("worker died")

    (rank,) = psutil.Process(command.pid).children()
    rank.suspend()
    expect(state).to_have_text("silent", timeout=SOON_MS)
    expect(page.locator("#processes .good")).to_have_count(0)
    command.kill()
    rank.kill()
    expect(state).to_have_text("killed", timeout=SOON_MS)
    assert "1 failed" in cli.run("rollcast", "info", run.path, "--format=csv")
    assert "layout.bind" not in page.evaluate("[...notices].join()")


def test_the_page_has_a_curve_for_each_team_and_for_the_rating(shell, cli, page):
    teams = "agent.teams={one: first, two: second}", "agent.self_play.pool=2"
    run = cli.train(f"environment.id={NIM}", *teams, "agent.epochs=1", "training.steps=4096")
    page.goto(start_viewer(shell, run.path).url)
    titles = ["Elo rating against past versions", "Return of one", "Return of two"]
    expect(page.locator("#run h2:visible")).to_have_text(
        [*titles, "Steps per second", "Limited by"]
    )
    expect(page.locator(".game polyline")).to_have_count(3)
    shown = float(page.locator(".game output").nth(1).inner_text())
    assert shown == pytest.approx(float(run.progress[-1]["teams/one/ep_rew_mean"]), abs=0.051)
    assert_fits_a_phone(page)


def test_the_page_tells_how_a_run_ended(shell, cli, page):
    folder = shell.folder / "watched"
    shutil.copytree(ROOT / "tests/compatibility/format-1/ppo-recurrent", folder)
    page.goto(start_viewer(shell, folder).url)
    notice = page.locator("#notice")
    expect(notice).to_have_text("Reached the step limit.")
    expect(page.locator("#title")).to_have_text("ppo on CartPole-v1")
    # The figures are those in the run's train.log.
    expect(page.locator("#speed")).to_have_text("550")
    expect(page.locator("#bottleneck")).to_contain_text(re.compile(r"learning\s+More layout.ranks"))
    charts = page.locator("#return-chart"), page.locator("#speed-chart")
    for chart in charts:
        expect(chart).to_contain_text("Environment steps")
    first, second = (chart.locator(".x-tick").all_text_contents() for chart in charts)
    assert first == second != []

    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(summary | {"stop_reason": "target_return"}))
    expect(notice).to_have_text("Reached the target return.")

    table = "time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean\n12345678900,400000,7\n"
    (folder / "progress.csv").write_text(table)
    expect(page.locator("#return")).to_have_text("7")
    expect(page.locator("#return-chart circle")).to_be_visible()
    assert_fits_a_phone(page)

    shutil.rmtree(folder)
    expect(page.locator("#state")).to_have_text("missing")

    broken = shell.folder / "broken.py"
    broken.write_text(ENVS.read_text().replace("the simulator fell over", HTML + "x" * 200))
    always = f"environment.id={broken}:Fragile", "environment.kwargs.fault=raise"
    run = cli.train(*FRAGILE[1:], *always, "environment.max_restarts=1", status=1)
    run.path.rename(folder)
    expect(page.locator("#state")).to_have_text("failed")
    expect(notice).to_contain_text("has used its 1 restarts")
    expect(notice).to_contain_text(f"ZeroDivisionError: {HTML}")
    expect(page.locator("#events .fault summary").first).to_contain_text(HTML)
    assert page.locator("img").count() == 0
    assert_fits_a_phone(page)


def write_curve(folder, returns):
    rows = [f"{1000 * n},{n},{value}\n" for n, value in enumerate(returns, 1)]
    header = "time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean\n"
    (folder / "progress.csv").write_text("".join([header, *rows]))


def test_a_curve_can_be_read_at_any_scale_with_all_its_faults(shell, page):
    folder = shutil.copytree(ROOT / "tests/compatibility/format-1/sac", shell.folder / "run")
    page.goto(start_viewer(shell, folder).url)
    chart = page.locator("#return-chart")
    for returns, labels in [
        ([-12490.4, -12489.6], ["-12,490.4", "-12,490.2", "-12,490", "-12,489.8", "-12,489.6"]),
        ([0, 19000], ["0", "5K", "10K", "15K", "20K"]),
        ([1e-7, 3.4e-7], ["1E-7", "1.5E-7", "2E-7", "2.5E-7", "3E-7", "3.5E-7"]),
        ([-12495, -12490.5, -12471], [f"-12,{n}" for n in range(495, 469, -5)]),
    ]:
        write_curve(folder, returns)
        ticks = chart.locator(".y-tick")
        expect(ticks.filter(has_text=labels[-1])).to_have_count(1, timeout=SOON_MS)
        expect(ticks).to_have_text(labels, timeout=SOON_MS)
        assert chart.evaluate("svg => svg.getBBox().x") >= 0  # no label is cut off

    for number in range(125):
        append_event(folder, "fault", f"Crash {number}. {HTML}\n" + "traceback\n" * 300, number)
    expect(chart.locator(".mark")).to_have_count(125, timeout=SOON_MS)
    expect(page.locator("#events-note")).to_have_text("the latest 100 of 125")

    tooltip = page.get_by_role("tooltip")
    box = chart.bounding_box()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 50)
    expect(tooltip).to_have_text("-12,490.5 at step 2,000")
    page.mouse.move(box["x"] + chart.evaluate(FIRST_MARKS_X), box["y"] + 50)
    expect(tooltip).to_contain_text(re.compile(r"fault at step \d, and \d+ more: Crash \d. <img"))
    page.mouse.move(0, 0)
    expect(tooltip).to_be_hidden()


def test_a_tile_keeps_its_number_beside_a_long_caption(shell, page):
    server = shell.serve(f"{SLOW}:make_costly_env", "--envs=16", "--workers=1")
    with client_of(server):
        page.goto(start_viewer(shell, server.address).url)
        page.set_viewport_size({"width": 460, "height": 700})
        tile = page.locator("#grid .tile").last
        expect(tile).to_contain_text("return -123,456,789")
        expect(tile.locator(".name")).to_have_text("env 15")
        for part in (".name", ".caption"):
            assert tile.locator(part).evaluate(
                "x => 0 < x.clientWidth && x.scrollWidth <= x.clientWidth"
            )


def test_a_sweeps_and_a_searchs_runs_are_shown_together_with_a_way_into_each(shell, page):
    sweep = shutil.copytree(ROOT / "tests/compatibility/format-1/sweep", shell.folder / "sweep")
    listed = json.loads((sweep / "sweep.json").read_text())
    listed["jobs"][1]["label"] = HTML
    (sweep / "sweep.json").write_text(json.dumps(listed))
    url = start_viewer(shell, sweep).url
    page.goto(url)
    links = page.locator("#runs a")
    expect(links).to_have_text(["agent.epochs=1 · seed 0", f"{HTML} · seed 0"])
    expect(page.locator("#state")).to_have_text("1 done, 1 queued")
    shutil.copytree(sweep / "config-0", sweep / "config-1", dirs_exist_ok=True)
    write_curve(sweep / "config-1/replica-0", [3, 77])
    expect(page.locator("#state")).to_have_text("2 done")
    expect(page.locator("#runs tr").last.locator(".number:visible")).to_have_text(["2,000", "77"])
    expect(page.locator("#overview-chart polyline")).to_have_count(2)
    assert_fits_a_phone(page)

    links.last.click()
    expect(page.locator("#title")).to_have_text(f"ppo on CartPole-v1 · {HTML}")
    expect(page.locator("#return")).to_have_text("77")
    page.get_by_role("link", name="The sweep").click()
    expect(links).to_have_count(2)
    with pytest.raises(HTTPError, match="404"):
        get_json(f"{url}state?run=config-0")

    search = shutil.copytree(ROOT / "tests/compatibility/format-1-later/search", shell.folder / "s")
    trials = json.loads((search / "search.json").read_text())["trials"]
    page.goto(start_viewer(shell, search).url)
    expect(links).to_have_count(len(trials))
    expect(links.first).to_contain_text("the starting settings")
    ((key, value),) = trials[1]["values"].items()
    expect(links.nth(1)).to_contain_text(f"{key}={value:.6g}")
    expect(page.locator("#runs .score").nth(1)).to_have_text(f"{trials[1]['score']:.4g}")


def test_recorded_grids_and_episodes_play_in_a_browser(shell, cli, page, caplog):
    caplog.set_level(logging.INFO, "rollcast")  # as `viewer` does; this undoes it afterwards
    grid_video = shell.folder / "grid.mp4"
    server = shell.serve(f"{ENVS}:Painter", "--envs=8", "--workers=1")
    with client_of(server):
        limits = "--seconds=1", "--envs=4"
        cli.run("rollcast", "viewer", server.address, "--record", grid_video, *limits)
    grid = frames_of(grid_video)
    assert len(grid) > 1
    is_red = (grid[-1][..., 0] > 240) & (grid[-1][..., 2] < 20)
    assert np.mean(is_red) > 0.7
    assert_plays(page, grid_video)

    # A run that has ended cannot be recorded, and trying leaves the earlier video as it was.
    run = cli.train(f"environment.id={ENVS}:Painter", "agent.unroll=8", "training.steps=64")
    assert "--video" in cli.run("rollcast", "viewer", run.path, "--record", grid_video, status=1)
    assert len(frames_of(grid_video)) == len(grid)

    test_with_video = "rollcast", "test", run.path, "--episodes=1", "--video"
    assert "play.mp4" in cli.run(*test_with_video, "episode.avi", status=1)
    episode_video = shell.folder / "new/episode.mp4"
    output = cli.run(*test_with_video, episode_video)
    episode_return = float(output.split("return ")[1].split()[0])
    length = len(frames_of(episode_video))
    assert episode_return == length * (length + 1) / 2  # step t pays t
    assert_plays(page, episode_video)
