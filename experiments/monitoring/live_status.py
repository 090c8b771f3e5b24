"""Writes `live.json`: the addresses and the state of a run's processes, while it runs."""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.files import read_json
from rollcast.runtime.run_files import LIVE, LIVE_FORMAT, identify_process

_WRITE_EVERY_S = 1.0


class LiveStatusWriter:
    """Rewrites the file every second from a thread, so that a long update does not look dead."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LIVE
        self.left_behind = read_json(self._path) or {}
        """The `live.json` that the run's last start left, which happens only if it was killed."""
        self._process = identify_process(os.getpid())
        self._describe: Callable[[], dict[str, Any]] = _setting_up
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def follow(self, describe: Callable[[], dict[str, Any]]) -> None:
        """From now on, write what `describe` returns. It is called on another thread."""
        self._describe = describe
        self._write()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._path.unlink(missing_ok=True)

    def _keep_writing(self) -> None:
        while not self._closed.wait(_WRITE_EVERY_S):
            self._write()

    def _write(self) -> None:
        partial = self._path.with_name(f".{LIVE}")
        with self._writing, suppress(OSError):  # saving a checkpoint reports a full disk
            document = {"format": LIVE_FORMAT, "time": time.time(), "process": self._process}
            partial.write_text(json.dumps(document | self._describe()))
            partial.replace(self._path)


def _setting_up() -> dict[str, Any]:
    return {"learner": None, "servers": [], "ranks": []}
