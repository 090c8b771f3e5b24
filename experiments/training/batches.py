"""Sizes a run for a batched simulator, which gets one large group once it has been made."""

from dataclasses import replace

from rollcast.deploy.layout import partition_envs
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.local.group import wrong_size
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.config.resolve import with_sizes
from rollcast.experiments.config.schema import Config
from rollcast.proto.description import Description
from rollcast.runtime.seeding import env_seeds


def first_recipe(config: Config, asked: EnvironmentConfig, rank: int) -> Recipe:
    """Return the recipe that makes a batched simulator just as the rank's first group would.

    `asked` is the section before its sizes were filled in.
    """
    seed = env_seeds(1, config.seed, "reset", rank, 0, 0)[0]
    return replace(config.environment.recipe, batch=_wanted_size(config, asked), seed=seed)


def with_batch(config: Config, asked: EnvironmentConfig, made: Description, cores: int) -> Config:
    """Divide the run again, now that its ranks have made a batched simulator each."""
    if (wanted := _wanted_size(config, asked)) and wanted != made.batch:
        raise wrong_size(made.name, made.batch, wanted)
    partition = partition_envs(asked, config.agent, config.partition.ranks, batch=made.batch)
    return with_sizes(config, partition, cores)


def _wanted_size(config: Config, asked: EnvironmentConfig) -> int:
    if asked.group_size or asked.max_group_size:
        return config.partition.group_size
    return (asked.count or 0) // config.partition.ranks
