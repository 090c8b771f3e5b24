"""The cluster key: one CURVE key pair, which both ends of a connection must hold."""

import os
import re
import secrets
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from rollcast.runtime.errors import RollcastError

_LABEL = "rollcast-key-1"
_INSECURE_VARIABLE = "ROLLCAST_INSECURE"
_MAX_FILE_BYTES = 4096


class BadKeyError(RollcastError):
    """The key is missing or wrong, so retrying will not help."""


class Key(NamedTuple):
    """A CURVE key pair, with both halves in the Z85 encoding that ZeroMQ takes."""

    public: bytes
    secret: bytes


def key_path() -> Path:
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "rollcast", "key")
    path = Path(os.environ.get("ROLLCAST_KEY") or default)
    try:
        return path.expanduser()
    except RuntimeError:  # the user has no home, so there is no key, and `make_key` says what to do
        return Path("/nonexistent", *path.parts[1:])


def allow_insecure() -> None:
    """Turn off the key and the check of users, here and in every process that this one starts."""
    os.environ[_INSECURE_VARIABLE] = "1"


def is_insecure() -> bool:
    return os.environ.get(_INSECURE_VARIABLE) == "1"


def make_key(path: Path) -> bool:
    """Write a new key and return True. Return False if one exists, even from a concurrent call."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # its mode is 0600
            print(_LABEL, secrets.token_hex(32), file=draft, flush=True)
            os.link(draft.name, path)
    except OSError as error:
        if path.is_file():
            return False
        raise RollcastError(
            f"Cannot write the key {path}: {error.strerror}. Name another file in ROLLCAST_KEY."
        ) from None
    return True


def load_key() -> Key | None:
    """Read the key at `key_path()`, or return None if there is no such file."""
    path = key_path()
    try:
        with path.open(encoding="utf-8-sig") as file:
            found = re.fullmatch(
                rf"\s*{_LABEL}\s+([0-9a-f]{{64}})\s*", file.read(_MAX_FILE_BYTES), re.I
            )
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        found = None
    except OSError as error:
        raise BadKeyError(f"Cannot read the key {path}: {error.strerror}.") from None
    if not found:
        raise BadKeyError(
            f"{path} is not a key, which is one line of UTF-8: `{_LABEL}` and 64 hex digits. "
            "Copy it again, or move it away and run `rollcast keygen`."
        )
    if path.stat().st_mode & 0o077:
        _warn_readable_by_others(path)
    secret = z85.encode(bytes.fromhex(found[1]))
    return Key(zmq.curve_public(secret), secret)


@cache
def _warn_readable_by_others(path: Path) -> None:
    print(f"warning: Other users can read the key. Run `chmod 600 {path}`.", file=sys.stderr)
