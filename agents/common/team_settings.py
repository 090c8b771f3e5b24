"""The settings of the `agent` section that apply to games."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from rollcast.runtime.config import FilePath, Fraction, Section


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name):
        raise ValueError("a team's name should be up to 64 letters, digits, _ and -")
    return name


TeamName = Annotated[str, AfterValidator(_checked_name)]


class SelfPlayConfig(Section):
    pool: int = Field(default=0, ge=0, le=1000)
    """The number of past versions kept as opponents. 0 turns self-play off."""
    every_steps: PositiveInt = 50_000
    """The steps between additions of the current version to the pool, in place of the oldest."""
    against_past: Fraction = 0.5
    """The share of games against a past version. In the others, the current one has every seat."""


class FrozenConfig(Section):
    """Where a team that does not learn gets its policy."""

    run: FilePath
    checkpoint: str | int | None = None
    team: str | None = None
    """The team to take from that run. None means this team's name, or the only one that fits."""
    agent: dict[str, Any] = {}
    """That run's `agent` section, copied at the start so that the run is not needed again."""


Frozen = Annotated[FrozenConfig, BeforeValidator(lambda x: {"run": x} if isinstance(x, str) else x)]
