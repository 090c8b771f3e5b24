"""Finds settings that are each valid, but cannot be used together."""

from rollcast.deploy.layout import partition_envs
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.schema import Config, has_trait
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError


def check_conflicts(config: Config, settings: Settings) -> None:
    """Raise for the first conflict. Real runs and dry runs both call this, so that they agree."""
    environment = config.environment
    is_inline = config.layout.envs == "inline"
    if environment.python and is_inline:
        raise RollcastError("environment.python needs servers. Leave layout.envs=inline out.")
    is_served = environment.servers or environment.python or config.layout.envs == "server"
    if config.agent.searches and is_served:
        raise RollcastError(
            f"{config.agent.name} searches in its actors, so they must make the environments. "
            "Leave out environment.servers, environment.python and layout.envs=server."
        )
    if not environment.servers:
        return
    if is_inline and config.executor.type != "debug":
        raise RollcastError(
            "layout.envs=inline makes environments in the actors, and environment.servers says "
            "that they are elsewhere. Leave one of the two out."
        )
    for key in settings:
        if has_trait(key, Trait.SET_ON_SERVER):
            raise RollcastError(
                f"{key} cannot reach environment.servers, which make their own environments. "
                "Give it to `envserver` instead."
            )


def check_divides(config: Config, ranks: int) -> None:
    """Raise if the sizes cannot be divided among the ranks, before any is started or queued.

    With `environment.servers`, the sizes wait for what the servers offer.
    """
    if not config.environment.servers:
        partition_envs(config.environment, config.agent, ranks)
