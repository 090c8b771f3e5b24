"""The `tune` section: how a search chooses, runs and compares its trials."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rollcast.runtime.config import Section
from rollcast.runtime.progress import RETURN


class TuneConfig(Section):
    method: Literal["tpe", "random", "population"] = "tpe"
    trials: PositiveInt = Field(default=30, le=10_000)
    seconds: PositiveFloat | None = None
    """The time after which no trial or generation begins."""
    jobs: PositiveInt | None = None
    """How many trials run side by side. None means one for each core, or 8 on Slurm."""
    metric: str = RETURN
    direction: Literal["maximize", "minimize"] = "maximize"
    prune: bool = True
    best: NonNegativeInt = 3
    """How many of the best trials are trained again on fresh seeds."""
    seeds: PositiveInt = Field(default=3, le=1000)
    population: int = Field(default=8, ge=2, le=1000)
    generations: PositiveInt = Field(default=10, le=1000)

    @property
    def sign(self) -> int:
        return 1 if self.direction == "maximize" else -1
