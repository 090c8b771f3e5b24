"""Writes `live.json`: the addresses and the state of a run's processes, while it runs."""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.run_files import LIVE, LIVE_FORMAT

_WRITE_EVERY_S = 1.0


class LiveStatusWriter:
    """Rewrites the file every second from a thread, so that a long update does not look dead."""

    def __init__(self, folder: Path, addresses: dict[str, Any]) -> None:
        self._path = folder / LIVE
        self._addresses = addresses
        self.ranks: list[dict[str, Any]] = []
        self._closed = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._path.unlink(missing_ok=True)

    def _keep_writing(self) -> None:
        while not self._closed.wait(_WRITE_EVERY_S):
            self._write()

    def _write(self) -> None:
        document = {"format": LIVE_FORMAT, "time": time.time(), "ranks": self.ranks}
        partial = self._path.with_name(f".{LIVE}")
        with suppress(OSError):  # saving a checkpoint reports a full disk
            partial.write_text(json.dumps(document | self._addresses))
            partial.replace(self._path)
