"""Parses Hydra's `key=value` overrides, and applies them to nested settings."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import Any, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollcast.experiments.config.limits import check_override, check_references
from rollcast.experiments.config.schema import FIELDS, keys_with
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError

Settings = dict[str, Any]
"""Values by dotted key."""

_DICT_FIELDS = {
    key.rpartition(".")[2] for key, field in FIELDS.items() if get_origin(field.annotation) is dict
}
"""Fields such as `kwargs`, which are never flattened, since their own keys may have dots."""
_MOST_JOBS = 10_000
_PLAIN_TEXT = re.compile(r"(?P<key>[\w.]+)=(?P<text>[^\[\]{}'\",]+)")


def parse(overrides: Sequence[str]) -> Settings:
    """Turn `key=value` texts into values by dotted key."""
    settings = {}
    for text in overrides:
        check_override(text)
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
        if isinstance(value, dict) and key in keys_with(Trait.HAS_PRESETS):
            # Or `environment={id: ...}` would be taken for the name of a preset.
            settings |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            settings[key] = value
    return settings


def sweep_points(overrides: Sequence[str]) -> list[list[str]]:
    """Return one list of overrides for each combination of the comma-separated values."""
    choices = list(map(choices_in, overrides))
    check_job_count(math.prod(map(len, choices)))
    return list(map(list, product(*choices)))


def check_job_count(jobs: int) -> None:
    if not 0 < jobs <= _MOST_JOBS:
        raise RollcastError(f"A sweep may have 1 to {_MOST_JOBS:,} jobs. Change its values.")


def choices_in(text: str) -> list[str]:
    """Return an override for each of a sweep's values, or this one if it is no sweep."""
    check_override(text)
    try:
        (override,) = OverridesParser.create().parse_overrides([text.strip()])
    except HydraException:
        return [text]  # `parse` will accept it or say what is wrong
    if not override.is_sweep_override():
        return [text]
    try:
        values = islice(override.sweep_string_iterator(), _MOST_JOBS + 1)
        return [f"{override.get_key_element()}={value}" for value in values]
    except HydraException:
        raise RollcastError(f"Cannot sweep {text!r}. List its values, or use range(1,5).") from None


def flatten(document: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Turn nested sections into dotted keys."""
    settings: Settings = {}
    for key, value in document.items():
        if isinstance(value, Mapping) and str(key).rpartition(".")[2] not in _DICT_FIELDS:
            settings |= flatten(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def as_stored(settings: Settings) -> Settings:
    """Return the settings as they would be read back from JSON."""
    return json.loads(json.dumps(settings, default=str))


def is_dry_run(settings: Settings) -> bool:
    return "noop" in (settings.get("executor"), settings.get("executor.type"))


def escaped(value: Any) -> Any:
    """Escape each `${` in a value, so that `apply` does not take it for a reference to a key."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def unescaped(text: str) -> str:
    """Undo `escaped`."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def apply(base: Sequence[dict[str, Any]], settings: Settings) -> dict[str, Any]:
    """Merge the layers of `base` in turn, put `settings` on top, and resolve each `${key}`."""
    try:
        merged = OmegaConf.merge(*base)
        for key, value in settings.items():
            OmegaConf.update(merged, key, value)
        check_references(OmegaConf.to_container(merged))
        return OmegaConf.to_container(merged, resolve=True)  # type: ignore[return-value]
    except (OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
        raise RollcastError(
            f"Cannot apply the overrides: {str(error).splitlines()[0]}. Check each key, and write "
            "a literal ${ as \\${."
        ) from None
