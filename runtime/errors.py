"""The error that is shown to users as one message, with no traceback of ours."""

import difflib
import traceback
from collections.abc import Iterable


class RollcastError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` most likely misspells, if any is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or else all of them."""
    choices = sorted(choices)
    match = nearest(word, choices)
    return f"Did you mean {match}?" if match else f"Choose from {', '.join(choices)}."


def explain(error: BaseException) -> str:
    """Return the message of an error that has a good one, and the traceback of any other."""
    if isinstance(error, RollcastError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()
