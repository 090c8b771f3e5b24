"""Writes an MP4 that browsers play: H.264 in 4:2:0, with its index at the front."""

import math
import os
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import writing

_MIN_PIXELS = 400
"""Smaller pictures are enlarged by a whole factor, until their longer side is at least this."""


class Video:
    """Writes a video to a hidden file, which replaces the named one only once it is whole."""

    def __init__(self, file: str, fps: float) -> None:
        self._path = Path(file).expanduser()
        self._rate = Fraction(fps).limit_denominator(1001)
        if self._path.suffix.lower() != ".mp4" or self._path.is_dir():
            raise RollcastError(
                f"A video is written as MP4, so give a file's name such as play.mp4, not {file}."
            )
        self._partial = self._path.with_name(f".{self._path.name}.{os.getpid()}").absolute()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
        except OSError as error:
            raise RollcastError(
                f"Cannot write {file}: {error.strerror}. Give another place."
            ) from None
        self._container = av.open(str(self._partial), "w", "mp4", {"movflags": "faststart"})
        self._stream: Any = None
        self.frames = 0

    def add(self, picture: np.ndarray, frame_number: int = 0) -> None:
        """Add a picture, scaled to the size of the first. A later `frame_number` skips frames."""
        if self._stream is None:
            self._stream = self._open_stream(*picture.shape[:2])
        frame = av.VideoFrame.from_ndarray(picture, "rgb24" if picture.ndim == 3 else "gray")
        frame = frame.reformat(
            self._stream.width, self._stream.height, "yuv420p", interpolation="POINT"
        )
        frame.pts = max(self.frames, frame_number)
        self.frames = frame.pts + 1
        try:
            with writing(self._path):
                self._container.mux(self._stream.encode(frame))
        except OSError:
            self._stream = None  # FFmpeg crashes if it is given more after a failed write
            raise

    def close(self) -> None:
        try:
            if self._stream:
                with writing(self._path):
                    self._container.mux(self._stream.encode())
                    self._container.close()
                    self._partial.replace(self._path)
        finally:
            with suppress(OSError):
                self._container.close()
            self._partial.unlink(missing_ok=True)

    def _open_stream(self, height: int, width: int) -> Any:
        stream = self._container.add_stream("libx264", self._rate, {"preset": "veryfast"})
        zoom = math.ceil(_MIN_PIXELS / max(height, width))
        # 4:2:0 needs even sides.
        stream.height = 2 * math.ceil(zoom * height / 2)
        stream.width = 2 * math.ceil(zoom * width / 2)
        stream.pix_fmt = "yuv420p"
        return stream
