"""What the commands that serve or attach have in common."""

import logging
import sys
from pathlib import Path

from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.addresses import Address


def log_to_console() -> None:
    logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("rollcast").setLevel(logging.INFO)


def find_target(text: str) -> Address | RunFolder:
    if ":" in text and not Path(text).expanduser().exists():
        return Address.parse(text)
    return RunFolder.find_one(text)
