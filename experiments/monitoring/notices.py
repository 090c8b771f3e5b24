"""Brings the agents' warnings, such as why code is not compiled, into a run's own log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Notices(logging.Handler):
    """Holds warnings until there is somewhere to send them."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._held: list[str] = []
        self._warn: Callable[[str], None] = self._held.append

    def emit(self, record: logging.LogRecord) -> None:
        self._warn(record.getMessage())

    def send_to(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        for text in self._held:
            warn(text)


@contextmanager
def collecting_notices() -> Iterator[Notices]:
    logger = logging.getLogger("rollcast.agents")
    notices = Notices()
    logger.addHandler(notices)
    try:
        yield notices
    finally:
        logger.removeHandler(notices)
