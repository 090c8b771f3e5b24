"""RollcastError, which users see as one message with no traceback, and helpers to word it."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class RollcastError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def not_utf8_error(file: str | Path, error: UnicodeDecodeError) -> RollcastError:
    """Return the error for a file in another encoding. It quotes the text up to the bad byte."""
    before = error.object[max(0, error.start - 30) : error.start + 1].splitlines()[-1]
    return RollcastError(
        f"{file} must be UTF-8, and is not at {repr(before)[1:]}. Save it as UTF-8."
    )


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` most likely misspells, if any is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice nearest to `word`, or else lists all choices."""
    choices = sorted(choices)
    match = nearest(word, choices)
    return f"Did you mean {match}?" if match else f"Choose from {', '.join(choices)}."


def explain(error: BaseException) -> str:
    """Return the message of a RollcastError, or the traceback of any other exception."""
    if isinstance(error, RollcastError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()
