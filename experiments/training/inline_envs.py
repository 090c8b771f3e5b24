"""Decides whether a run's environments are stepped in its actors, as `layout.envs` asks."""

from typing import Any

from rollcast.actors.simulator_device import SimulatorDevice
from rollcast.agents.bases.offline import OfflineConfig
from rollcast.agents.bases.registry import find_agent
from rollcast.agents.data.datasets import describe_dataset
from rollcast.agents.data.stand_in import NO_ENVIRONMENT
from rollcast.deploy.layout import LayoutConfig
from rollcast.deploy.local import ProcessSupervisor
from rollcast.envserver.batched.kept import kept_torch_device
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.local.factory import describe, describe_built_in
from rollcast.experiments.config.schema import Config
from rollcast.experiments.training.batches import first_recipe
from rollcast.experiments.training.kernels import load_kernels
from rollcast.learner.collective import World, on_all_ranks
from rollcast.proto.description import Description
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError


def with_stand_in(config: Config) -> Config:
    """Give a run that has a data set and no environment a stand-in, with the data's spaces."""
    environment = config.environment
    agent = config.agent
    if environment.id or environment.servers or not isinstance(agent, OfflineConfig):
        return config
    limits = config.training
    needs = limits.episodes or limits.validation.interval or config.testing.after_training
    if needs or limits.target_return is not None:
        raise RollcastError(
            "With no environment there are no episodes, so no tests, validation, training.episodes "
            "or training.target_return. Leave those out, or give an environment."
        )
    agent_class: Any = find_agent(agent.name)
    description = describe_dataset(agent.dataset, agent.table, agent_class.reads_rewards)
    kwargs = {"description": description.to_data()}
    return updated(config, environment=updated(environment, id=NO_ENVIRONMENT, kwargs=kwargs))


def needs_servers(config: Config, is_listening: bool) -> bool:
    """Return whether the environments must run on servers, however cheap they are.

    A run that `is_listening` for other machines serves them, so that no guest waits for an actor.
    """
    if config.layout.envs != "auto":
        return config.layout.envs == "server"
    return bool(config.environment.is_elsewhere or config.layout.workers or is_listening)


def try_inline(
    config: Config, asked: EnvironmentConfig, actors: ProcessSupervisor, world: World
) -> Description | None:
    """Return the environment's description if it is to be inline, or None if it is to be served.

    The first of the prepared `actors` makes the environment, so that the rank never loads a
    simulator. Every rank must call this, and all get the same answer.
    """
    environment = config.environment
    recipe = on_all_ranks(world, lambda: first_recipe(config, asked, world.rank))
    if config.executor.type == "debug":
        description = on_all_ranks(world, lambda: describe(recipe))
        actors.simulator = SimulatorDevice(name) if (name := kept_torch_device()) else None
        return description
    if compiled := on_all_ranks(world, lambda: describe_built_in(recipe)):
        return compiled
    first = config.actors_of(world.rank)[0]
    timeout_s = environment.step_timeout_s
    timed_size = config.partition.group_size if config.layout.envs == "auto" else None
    on_all_ranks(world, lambda: actors.probe(first, recipe, timed_size, timeout_s))
    load_kernels(config, world)  # rather than wait idly
    description = on_all_ranks(world, lambda: actors.description_from(first, recipe.id, timeout_s))
    if not timed_size or all(world.gather_objects(actors.found_cheap(first, timeout_s))):
        return description
    actors.dismiss(first)  # it has loaded the simulator, or died of it
    return None


def as_saved(config: Config, asked: LayoutConfig) -> Config:
    """Return the configuration for `config.yaml`, where `layout.envs=auto` stays as it was asked.

    The run can then be resumed on servers, or repeated with a slower environment.
    """
    if config.environment.id == NO_ENVIRONMENT:
        config = updated(config, environment=updated(config.environment, id=None, kwargs={}))
    if asked.envs != "auto":
        return config
    workers = None if config.layout.envs == "inline" else config.layout.workers
    return updated(config, layout=updated(config.layout, envs="auto", workers=workers))
