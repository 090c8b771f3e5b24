"""Helpers that `envserver`, `actor` and `viewer` share: logging, and reading a target."""

import logging
import sys
from pathlib import Path

from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.addresses import Address


def log_to_console() -> None:
    logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("rollcast").setLevel(logging.INFO)


def find_target(text: str) -> Address | RunFolder:
    """Read a command's target as an address or as a run's folder. A path that exists wins."""
    if ":" in text and not Path(text).expanduser().exists():
        return Address.parse(text)
    return RunFolder.find_one(text)
