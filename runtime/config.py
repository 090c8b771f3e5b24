"""The base class of every configuration section, and the types and traits of its fields."""

from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from rollcast.runtime.imports import with_absolute_path

T = TypeVar("T")

OneOrMore = Annotated[list[T], BeforeValidator(lambda x: [x] if isinstance(x, str | int) else x)]
"""A list. A single item may be given without brackets."""
Fraction = Annotated[float, Field(ge=0, le=1)]
CodeName = Annotated[str, AfterValidator(with_absolute_path)]
"""A name that may point into a file, as `file.py:Name` does."""


def _absolute(file: str) -> str:
    """Make a path absolute. Symbolic links are kept, since a venv's Python is one."""
    return str(Path(file).expanduser().absolute())


FilePath = Annotated[str, AfterValidator(_absolute)]
Program = Annotated[str, AfterValidator(lambda name: _absolute(name) if "/" in name else name)]


class Trait(Enum):
    """A fact about a setting, given on its field: `seed: Annotated[int, Trait.NOT_COMPARED]`.

    A trait on a section applies to every key in it.
    """

    HAS_PRESETS = auto()
    """The section has presets that ship with Rollcast, chosen by `section=NAME`."""
    AUTO_SIZED = auto()
    """If unset, the key is computed from the ranks and cores, and again when those change."""
    AFFECTS_SIZES = auto()
    """Overriding the key under `--config-path` recomputes the `AUTO_SIZED` keys."""
    NOT_REPEATED = auto()
    """`--config-path` does not copy the key from the earlier run."""
    SET_ON_SERVER = auto()
    """With `environment.servers`, the key is an option of `envserver` and not of the run."""
    DEFINES_ENVIRONMENT = auto()
    """The key changes observations or rewards, so test results and exports record it."""
    MAY_CHANGE_ON_RESUME = auto()
    """The key sets how a job runs, not what it learns, so a resumed sweep may override it."""
    FIXED_IN_RUN = auto()
    """An agent's key that is read once, to size a network or a buffer. A callback cannot set it."""
    MAY_CHANGE_IN_TEST = auto()
    """`rollcast test`, `rollcast export` and `load_policy` may override the key."""
    NOT_COMPARED = auto()
    """Runs that differ only in such keys are averaged together by `rollcast info`."""


class Section(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


S = TypeVar("S", bound=Section)


def updated(section: S, /, **changes: Any) -> S:
    """Return a copy with these fields changed. Unlike pydantic's `model_copy`, it is validated."""
    return section.model_validate(dict(section) | changes)


def broken_rule(problem: Mapping[str, Any]) -> str:
    """Turn one of pydantic's validation errors into a clause, such as "input should be a list"."""
    rule = problem["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    return rule[0].lower() + rule[1:]
