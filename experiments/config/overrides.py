"""Reads Hydra's `key=value` overrides."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollcast.runtime.errors import RollcastError

Settings = dict[str, Any]
"""Values by dotted key."""

WITH_OWN_PRESETS = ("agent", "environment", "executor")
"""Their keys choose a preset, so are dotted even when typed as `environment={id: ...}`."""
_WHOLE = "kwargs", "network_kwargs", "extra"
"""Their own keys may have dots in them."""
_MOST_JOBS = 10_000
_PLAIN_TEXT = re.compile(r"(?P<key>[\w.]+)=(?P<text>[^\[\]{}'\",]+)")


def parse(overrides: Sequence[str]) -> Settings:
    settings = {}
    for text in overrides:
        try:
            (override,) = OverridesParser.create().parse_overrides([text.strip()])
        except HydraException:
            # Hydra's grammar has no place for accents or brackets, but paths and names do.
            if not (plain := _PLAIN_TEXT.fullmatch(text.strip())):
                raise RollcastError(
                    f"Cannot read {text!r}. Write KEY=VALUE with no spaces around the =, and quote "
                    "a list whole, as in 'agent.hidden=[64,64]'."
                ) from None
            settings[plain["key"]] = plain["text"]
            continue
        if override.is_sweep_override():
            raise RollcastError(
                f"{text!r} gives several values. Sweep them with `rollcast train -m`, put a list "
                "in [brackets], or put text that has a comma in quotes."
            )
        key = override.key_or_group
        value = None if override.is_delete() else override.value()
        if isinstance(value, dict) and key in WITH_OWN_PRESETS:
            settings |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            settings[key] = value
    return settings


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Return the cross product of those that give several values."""
    choices = list(map(_choices, overrides))
    check_job_count(math.prod(map(len, choices)))
    return list(map(list, product(*choices)))


def check_job_count(jobs: int) -> None:
    if not 0 < jobs <= _MOST_JOBS:
        raise RollcastError(f"A sweep may have 1 to {_MOST_JOBS:,} jobs. Change its values.")


def _choices(text: str) -> list[str]:
    try:
        (override,) = OverridesParser.create().parse_overrides([text.strip()])
    except HydraException:
        return [text]  # `parse` takes it or explains
    if not override.is_sweep_override():
        return [text]
    try:
        values = islice(override.sweep_string_iterator(), _MOST_JOBS + 1)
        return [f"{override.get_key_element()}={value}" for value in values]
    except HydraException:
        raise RollcastError(f"Cannot sweep {text!r}. List its values, or use range(1,5).") from None


def flatten(document: Mapping[Any, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for key, value in document.items():
        if isinstance(value, Mapping) and str(key).rpartition(".")[2] not in _WHOLE:
            settings |= flatten(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def as_stored(settings: Settings) -> Settings:
    """Return them as they would be read back from JSON."""
    return json.loads(json.dumps(settings, default=str))


def is_dry_run(settings: Settings) -> bool:
    return "noop" in (settings.get("executor"), settings.get("executor.type"))


def escaped(value: Any) -> Any:
    """Return what `apply` will turn back into this value, even if its text has `${` in it."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def apply(base: Sequence[dict[str, Any]], settings: Settings) -> dict[str, Any]:
    """Merge the layers of `base` in turn, put `settings` on top, and resolve each `${key}`."""
    try:
        merged = OmegaConf.merge(*base)
        for key, value in settings.items():
            OmegaConf.update(merged, key, value)
        return OmegaConf.to_container(merged, resolve=True)  # type: ignore[return-value]
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise RollcastError(
            f"Cannot apply the overrides: {str(error).splitlines()[0]}. Check each key, and write "
            "a literal ${ as \\${."
        ) from None
