"""Escapes users' text, so that it can be printed, stored or sent whatever characters it has."""

import re
from typing import Any

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_BACKSLASHES_OF_ESCAPE = re.compile(r"\\+(?=[\ud800-\udfff]|ud[89a-f])")


def printable(text: str, keep: str = "") -> str:
    """Write control characters and lone surrogates as Python escapes, except those in `keep`."""
    return _UNPRINTABLE.sub(lambda x: x[0] if x[0] in keep else ascii(x[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Like `printable`, for text of several lines, such as a traceback."""
    return printable(text, keep="\n\t")


def has_surrogates(text: str) -> bool:
    """Return whether UTF-8 cannot hold the text, as with a file's name in another encoding."""
    return bool(_SURROGATE.search(text))


def escape_surrogates(data: Any) -> Any:
    """Return plain data with each lone surrogate in its strings written as a Python escape.

    Text that already looks like such an escape has its backslashes doubled, so keys stay distinct.
    """
    if isinstance(data, str):
        doubled = _BACKSLASHES_OF_ESCAPE.sub(lambda backslashes: 2 * backslashes[0], data)
        return doubled.encode(errors="backslashreplace").decode()
    if isinstance(data, dict):
        return {escape_surrogates(key): escape_surrogates(part) for key, part in data.items()}
    if type(data) in (list, tuple):
        return [escape_surrogates(part) for part in data]
    return data
