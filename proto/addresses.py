"""Addresses as users type them, and the private folder for sockets on one machine."""

import ipaddress
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollcast.runtime.errors import RollcastError

_TCP = re.compile(r"(?:tcp://)?(?P<host>[\w.*-]+|\[[0-9a-f:.]+\]):(?P<port>\d+|\*)", re.I | re.A)
_MAX_FOLDER_BYTES = 40  # a socket's path, up to three folders deeper, has to fit in about 100


@dataclass(frozen=True)
class Address:
    """A TCP host and port (0 lets the system pick), or an ipc path."""

    host: str = ""
    port: int = 0
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        if text.startswith("ipc://") and text != "ipc://":
            return cls(path=text.removeprefix("ipc://"))
        match = _TCP.fullmatch(text)
        port = int(match["port"].replace("*", "0")) if match else -1
        if not match or not 0 <= port <= 65535:
            raise RollcastError(
                f"{text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:5555, "
                "or ipc://PATH."
            )
        host = match["host"].lower()
        return cls("127.0.0.1" if host == "localhost" else host, port)

    @property
    def is_private(self) -> bool:
        """Whether the address is loopback or ipc, so that only this machine can reach it."""
        try:
            return bool(self.path) or ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    @property
    def from_outside(self) -> "Address":
        """The address that another machine connects to: a wildcard host becomes the host name."""
        is_wildcard = self.host in ("*", "0.0.0.0", "[::]")
        return Address(socket.gethostname(), self.port) if is_wildcard else self

    def __str__(self) -> str:
        return f"ipc://{self.path}" if self.path else f"tcp://{self.host}:{self.port or '*'}"


def parse_ports(text: str) -> range:
    """Parse `FIRST-LAST`, or a single port."""
    if match := re.fullmatch(r"\s*(\d{1,5})\s*(?:[-:]\s*(\d{1,5})\s*)?", text, re.A):
        first = int(match[1])
        last = int(match[2] or match[1])
        if 0 < first <= last <= 65535:
            return range(first, last + 1)
    raise RollcastError(f"{text!r} is no range of ports. Write FIRST-LAST, such as 5556-5587.")


def short_temporary_folder() -> str:
    """Return the system's temporary folder, unless a socket's path in it would be too long."""
    folder = tempfile.gettempdir()
    return folder if len(folder.encode()) <= _MAX_FOLDER_BYTES else "/tmp"


@contextmanager
def ipc_folder(inside: str | None = None) -> Iterator[Path]:
    """Make a temporary folder for socket files, which only this user can enter."""
    folder = Path(tempfile.mkdtemp(prefix="rollcast-", dir=inside or short_temporary_folder()))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
