"""`live.json`: where a run's processes are and how they are doing, for as long as it runs."""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.run_files import LIVE, LIVE_FORMAT

_EVERY_S = 1.0


class LiveStatusWriter:
    """It has a thread, so that a long update is not taken for a dead run."""

    def __init__(self, folder: Path, whereabouts: dict[str, Any]) -> None:
        self._path = folder / LIVE
        self._whereabouts = whereabouts
        self.ranks: list[dict[str, Any]] = []
        self._done = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        self._path.unlink(missing_ok=True)

    def _keep_writing(self) -> None:
        while not self._done.wait(_EVERY_S):
            self._write()

    def _write(self) -> None:
        document = {"format": LIVE_FORMAT, "time": time.time(), "ranks": self.ranks}
        partial = self._path.with_name(f".{LIVE}")
        with suppress(OSError):  # a full disk is for the checkpoints to report
            partial.write_text(json.dumps(document | self._whereabouts))
            partial.replace(self._path)
