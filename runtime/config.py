"""The base of every configuration section."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from rollcast.runtime.imports import with_absolute_path

T = TypeVar("T")

OneOrMore = Annotated[list[T], BeforeValidator(lambda x: [x] if isinstance(x, str | int) else x)]
"""A list, which may be typed as its one item."""
Fraction = Annotated[float, Field(ge=0, le=1)]
CodeName = Annotated[str, AfterValidator(with_absolute_path)]
"""A name that may point into a file, as `file.py:Name` does."""


def _absolute(file: str) -> str:
    """So that it means the same from any folder. Links stay, or a venv's Python would be lost."""
    return str(Path(file).expanduser().absolute())


FilePath = Annotated[str, AfterValidator(_absolute)]
Program = Annotated[str, AfterValidator(lambda name: _absolute(name) if "/" in name else name)]


class Section(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


def broken_rule(problem: Mapping[str, Any]) -> str:
    """Return one of pydantic's complaints as a clause, in a user's words."""
    rule = problem["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    return rule[0].lower() + rule[1:]
