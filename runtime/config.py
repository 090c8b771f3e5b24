"""The base of every configuration section."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from rollcast.runtime.loading import anchored

T = TypeVar("T")

Several = Annotated[list[T], BeforeValidator(lambda x: [x] if isinstance(x, str | int) else x)]
"""A list, which may be typed as its one item."""
Fraction = Annotated[float, Field(ge=0, le=1)]
CodeName = Annotated[str, AfterValidator(anchored)]
"""A name that may point into a file, as `file.py:Name` does."""


class Section(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
