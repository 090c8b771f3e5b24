"""`viewer --record`: the grid, in real time, as a video."""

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
from rollcast.viewer.scene import Scene
from rollcast.viewer.video import Video

log = logging.getLogger(__name__)

_SIDE = 256
_CAPTION = 24
_GAP = 4
_PAPER = (13, 16, 23)
_INK = (225, 230, 240)
_SETTLE_S = 1.5
"""For all of a run's groups to open, since the first frame fixes the grid."""
_GONE_S = 10.0


def mosaic(previews: Sequence[Preview | None], cell: tuple[int, int]) -> np.ndarray:
    """Lay out JPEG sights, each `cell` (width, height) with its step and return below."""
    columns = math.ceil(len(previews) ** 0.5)
    width, height = cell
    across = width + _GAP
    down = height + _CAPTION
    sheet = np.empty(
        (math.ceil(len(previews) / columns) * down + _GAP, columns * across + _GAP, 3), np.uint8
    )
    cv2.rectangle(sheet, (0, 0), sheet.shape[1::-1], _PAPER, cv2.FILLED)
    for index, preview in enumerate(previews):
        if preview:
            top = _GAP + index // columns * down
            left = _GAP + index % columns * across
            sheet[top : top + height, left : left + width] = cv2.resize(
                from_jpeg(preview.frames[0]), cell
            )
            caption = f"step {preview.length}  return {preview.total:.4g}"
            corner = (left + 2, top + height + 16)
            cv2.putText(
                sheet, caption, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.42, _INK, 1, cv2.LINE_AA
            )
    return sheet


def record(scene: Scene, file: str, seconds: float | None, stop: StopRequest) -> float:
    """Record until told to stop, or until nothing is being played. Return the video's length."""
    with closing(Video(file, scene.fps)) as video:
        names = _wait_for_pictures(scene, stop)
        shape = from_jpeg(
            next(scene.tiles[n] for n in names if n in scene.tiles).preview.frames[0]
        ).shape
        cell = (
            round(_SIDE * shape[1] / max(shape[:2])) or 1,
            round(_SIDE * shape[0] / max(shape[:2])) or 1,
        )
        log.info("Recording %d environments. Ctrl-C ends the video.", len(names))
        started = played = time.monotonic()
        while not stop.signal and (now := time.monotonic()) - started < (seconds or math.inf):
            scene.want()
            if scene.state["tiles"]:
                played = now
                if (at := int((now - started) * scene.fps)) >= video.frames:
                    tiles = map(scene.tiles.get, names)
                    video.add(mosaic([tile and tile.preview for tile in tiles], cell), at)
            elif _is_over(scene) or now - played > _GONE_S:
                break
            scene.turn()
        return video.frames / scene.fps


def _wait_for_pictures(scene: Scene, stop: StopRequest) -> list[str]:
    started = time.monotonic()
    settled = math.inf
    log.info("Waiting for environments to be played.")
    while not stop.signal:
        scene.want()
        scene.turn()
        names = [tile["id"] for tile in scene.state["tiles"]]
        now = time.monotonic()
        if any(name in scene.tiles for name in names):
            if now > (settled := min(settled, now + _SETTLE_S)):
                return names
        elif problem := _why_none_will_come(scene, now - started > _GONE_S):
            raise RollcastError(f"There is nothing to record. {problem}")
    raise RollcastError("Stopped before there was anything to record.")


def _is_over(scene: Scene) -> bool:
    if run := scene.state["run"]:
        return run["state"] != "running"
    return scene.state["servers"][0]["state"] == "idle"


def _why_none_will_come(scene: Scene, overdue: bool) -> str | None:
    run = scene.state["run"]
    servers = scene.state["servers"]
    if run and run["state"] not in ("queued", "running"):
        return "The run has ended. `rollcast test RUN --video FILE.mp4` films its policy."
    if run and run["state"] == "running" and not servers:
        return "The run's environments are inline. Start it without layout.envs=inline."
    if overdue and servers and all(server["problem"] for server in servers):
        return f"{servers[0]['problem']} Check that the server is up, and its address."
    return None
