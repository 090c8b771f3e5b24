"""`viewer --record`: writes the grid of environments to a video, in real time."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing

import cv2
import numpy as np

from rollcast.envserver.local.pictures import from_jpeg
from rollcast.proto.previews import Preview
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.signals import StopRequest
from rollcast.viewer.dashboard import Dashboard
from rollcast.viewer.video import Video

log = logging.getLogger(__name__)

_CELL_PIXELS = 256
_CAPTION_PIXELS = 24
_GAP_PIXELS = 4
_BACKGROUND_RGB = (13, 16, 23)
_TEXT_RGB = (225, 230, 240)
_SETTLE_S = 1.5
"""How long to wait for all of a run's groups to open, since the first frame fixes the grid."""
_GIVE_UP_S = 10.0


def record(dashboard: Dashboard, file: str, seconds: float | None, stop: StopRequest) -> float:
    """Record until stopped, or until no environment is in use. Return the video's seconds."""
    with closing(Video(file, dashboard.fps)) as video:
        tile_ids = _wait_for_pictures(dashboard, stop)
        first = next(dashboard.tiles[tile_id] for tile_id in tile_ids if tile_id in dashboard.tiles)
        cell_size = _cell_size(first.preview)
        log.info("Recording %d environments. Ctrl-C ends the video.", len(tile_ids))
        started = time.monotonic()
        last_active = started
        while not stop.signal:
            now = time.monotonic()
            if seconds and now - started >= seconds:
                break
            dashboard.request_pictures()
            if dashboard.state["tiles"]:
                last_active = now
                frame_number = int((now - started) * dashboard.fps)
                if frame_number >= video.frames:
                    tiles = map(dashboard.tiles.get, tile_ids)
                    previews = [tile.preview if tile else None for tile in tiles]
                    video.add(_draw_grid(previews, cell_size), frame_number)
            elif _has_ended(dashboard) or now - last_active > _GIVE_UP_S:
                break
            dashboard.update()
        return video.frames / dashboard.fps


def _cell_size(preview: Preview) -> tuple[int, int]:
    """Return the (width, height) of a cell that has the picture's proportions."""
    height, width = from_jpeg(preview.frames[0]).shape[:2]
    longest = max(height, width)
    return round(_CELL_PIXELS * width / longest) or 1, round(_CELL_PIXELS * height / longest) or 1


def _draw_grid(previews: Sequence[Preview | None], cell_size: tuple[int, int]) -> np.ndarray:
    """Lay the pictures out in a square grid, each with its step and return below it."""
    columns = math.ceil(len(previews) ** 0.5)
    rows = math.ceil(len(previews) / columns)
    width, height = cell_size
    column_pitch = width + _GAP_PIXELS
    row_pitch = height + _CAPTION_PIXELS
    grid_width = columns * column_pitch + _GAP_PIXELS
    grid_height = rows * row_pitch + _GAP_PIXELS
    grid = np.empty((grid_height, grid_width, 3), np.uint8)
    cv2.rectangle(grid, (0, 0), (grid_width, grid_height), _BACKGROUND_RGB, cv2.FILLED)
    for index, preview in enumerate(previews):
        if preview is None:
            continue
        top = _GAP_PIXELS + index // columns * row_pitch
        left = _GAP_PIXELS + index % columns * column_pitch
        picture = cv2.resize(from_jpeg(preview.frames[0]), cell_size)
        grid[top : top + height, left : left + width] = picture
        caption = f"step {preview.length}  return {preview.episode_return:.4g}"
        origin = (left + 2, top + height + 16)
        cv2.putText(
            grid, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.42, _TEXT_RGB, 1, cv2.LINE_AA
        )
    return grid


def _wait_for_pictures(dashboard: Dashboard, stop: StopRequest) -> list[str]:
    """Wait until the grid has settled after its first picture, and return its tiles' ids."""
    started = time.monotonic()
    settled_at = math.inf
    log.info("Waiting for environments to be played.")
    while not stop.signal:
        dashboard.request_pictures()
        dashboard.update()
        tile_ids = [tile["id"] for tile in dashboard.state["tiles"]]
        now = time.monotonic()
        if any(tile_id in dashboard.tiles for tile_id in tile_ids):
            settled_at = min(settled_at, now + _SETTLE_S)
            if now > settled_at:
                return tile_ids
        elif problem := _why_no_pictures(dashboard, overdue=now - started > _GIVE_UP_S):
            raise RollcastError(f"There is nothing to record. {problem}")
    raise RollcastError("Stopped before there was anything to record.")


def _has_ended(dashboard: Dashboard) -> bool:
    if run := dashboard.state["run"]:
        return run["state"] != "running"
    return dashboard.state["servers"][0]["state"] == "idle"


def _why_no_pictures(dashboard: Dashboard, overdue: bool) -> str | None:
    """Return the reason that no picture will ever come, or None if one still may."""
    run = dashboard.state["run"]
    servers = dashboard.state["servers"]
    if run and run["state"] not in ("queued", "running"):
        return "The run has ended. `rollcast test RUN --video FILE.mp4` films its policy."
    if run and run["health"]["status"] == "running" and not servers:
        return "Its env servers give no pictures."
    is_replacing_actor = any(server["inline"] and server["state"] == "gone" for server in servers)
    if overdue and servers and all(x["problem"] for x in servers) and not is_replacing_actor:
        return f"{servers[0]['problem']} Check that the server is up, and its address."
    return None
