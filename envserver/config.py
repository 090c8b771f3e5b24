"""The `environment` section of the configuration."""

import logging
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.proto.description import NORMALIZERS, Description
from rollcast.proto.step_options import MAX_RECOVERY_STEPS
from rollcast.runtime.config import CodeName, OneOrMore, Program, Section, Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import under_slurm

log = logging.getLogger(__name__)
SLURM_PATIENCE_S = 600.0
MAX_ENVS = 1 << 20
MAX_STEP_TIMEOUT_S = 1_000_000


class EnvironmentConfig(Section):
    id: Annotated[CodeName | None, Trait.DEFINES_ENVIRONMENT] = None
    kwargs: Annotated[dict[str, Any], Trait.SET_ON_SERVER, Trait.DEFINES_ENVIRONMENT] = {}
    wrappers: Annotated[OneOrMore[CodeName], Trait.SET_ON_SERVER, Trait.DEFINES_ENVIRONMENT] = []
    max_episode_steps: Annotated[
        PositiveInt | None, Trait.SET_ON_SERVER, Trait.DEFINES_ENVIRONMENT
    ] = None
    vectorize: Annotated[Literal["auto", "scalar"], Trait.SET_ON_SERVER] = "auto"
    isolate: Annotated[bool, Trait.SET_ON_SERVER] = False
    state: Annotated[bool, Trait.SET_ON_SERVER] = False
    """Whether a game sends its `state()`, for the critics to read."""
    keep_normalizers: Annotated[bool, Trait.NOT_REPEATED, Trait.NOT_COMPARED] = False
    """Whether Gymnasium's normalising wrappers stay on, though their statistics are not stored."""
    fully_observed: Annotated[bool, Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED] = False
    """Whether the user vouches that observations hide nothing, so a search may copy the state."""
    python: Annotated[Program | None, Trait.SET_ON_SERVER] = None
    """Another Python interpreter, which runs the environment in stand-alone servers."""
    count: Annotated[PositiveInt | None, Trait.AFFECTS_SIZES] = Field(default=None, le=MAX_ENVS)
    """Environments in the whole run. With `servers`, None takes all that they offer."""
    group_size: Annotated[PositiveInt | None, Trait.AUTO_SIZED] = None
    max_group_size: PositiveInt | None = None
    """The largest group to choose without `group_size`. The size must divide the count evenly.

    None means 4, or no limit for a batched simulator.
    """
    servers: Annotated[OneOrMore[str], Trait.AFFECTS_SIZES, Trait.MAY_CHANGE_ON_RESUME] = []
    connect_timeout_s: Annotated[PositiveFloat | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """How long to wait for a server. None means 5 seconds, or 10 minutes under Slurm."""
    step_timeout_s: Annotated[float, Trait.MAY_CHANGE_ON_RESUME] = Field(
        default=300.0, gt=0, le=MAX_STEP_TIMEOUT_S
    )
    max_restarts: Annotated[
        NonNegativeInt | None, Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED
    ] = None
    """The most faults to recover from. None allows any number, with progress between them."""
    recovery_steps: Annotated[int, Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED] = Field(
        default=30_000, ge=0, le=MAX_RECOVERY_STEPS
    )
    """The longest episode that is replayed after a fault or a resume. With 0, all are cut short."""

    @field_validator("servers")
    @classmethod
    def _distinct_addresses(cls, texts: list[str]) -> list[str]:
        addresses = [str(Address.parse(text)) for text in texts]
        for address in addresses:
            if addresses.count(address) > 1:
                raise RollcastError(f"environment.servers has {address} twice. List it once.")
        return addresses

    @property
    def addresses(self) -> list[Address]:
        return [Address.parse(text) for text in self.servers]

    @property
    def is_elsewhere(self) -> bool:
        """Whether the environments need processes other than the run's own."""
        return bool(self.servers or self.python or self.isolate)

    @property
    def patience_s(self) -> float:
        """How long to wait for a server. Slurm may start the servers much later than the run."""
        return self.connect_timeout_s or (SLURM_PATIENCE_S if under_slurm() else 5.0)

    @property
    def recipe(self) -> Recipe:
        if not self.id:
            raise RollcastError("There is no environment to make. Give environment.id=ID.")
        return Recipe(
            self.id,
            self.kwargs,
            self.wrappers,
            self.max_episode_steps,
            self.vectorize,
            self.isolate,
            state=self.state,
            keep_normalizers=self.keep_normalizers,
            fully_observed=self.fully_observed,
        )


def check_normalizers(environment: EnvironmentConfig, description: Description) -> None:
    """Raise unless the environment's server treats normalising wrappers as the run does."""
    kinds = description.kept_normalizers + description.removed_normalizers
    names = " and ".join(NORMALIZERS[kind] for kind in kinds)
    if environment.keep_normalizers and description.removed_normalizers:
        raise RollcastError(
            f"This run keeps {names}, which its server has removed. Start `envserver` without "
            "--remove-normalizers."
        )
    if not description.kept_normalizers:
        return
    problem = f"The statistics of {names} reach no checkpoint, test or export"
    if not environment.keep_normalizers:
        keys = " ".join(f"agent.normalize_{kind}=true" for kind in kinds)
        flag = "" if environment.python else ", or start `envserver` with --remove-normalizers"
        raise RollcastError(f"{problem}. Leave such wrappers out and set {keys}{flag}.")
    log.warning("%s, so they start afresh here. A new run would store its own.", problem)
