"""Writing a video."""

from contextlib import closing

import numpy as np
import pytest
from full_disk import files_limited_to

from rollcast.runtime.errors import RollcastError
from rollcast.viewer.video import Video


def test_a_video_that_fills_the_disk_says_so_and_leaves_nothing(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(60, 400, 400), dtype=np.uint8)
    with (
        files_limited_to(1 << 20),
        pytest.raises(RollcastError, match=r"Cannot write .*play\.mp4: File too large"),
        closing(Video(str(tmp_path / "play.mp4"), fps=30)) as video,
    ):
        for picture in pictures:
            video.add(picture)
    assert not list(tmp_path.iterdir())
