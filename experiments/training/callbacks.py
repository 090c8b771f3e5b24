"""Connects a rank to the run's callbacks, and restores what they changed before a resume."""

from rollcast.agents.common.interface import Agent, Learner
from rollcast.experiments.callbacks.runner import CallbackRunner
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.training.start_point import StartPoint
from rollcast.learner.collective import World, on_all_ranks
from rollcast.learner.steering import Changes, Notify, Steering


def named_callbacks(config: Config, world: World) -> Notify | None:
    """On rank 0, make the callbacks that the configuration names."""
    return CallbackRunner(config.callbacks) if config.callbacks and world.rank == 0 else None


def make_steering(
    config: Config,
    notify: Notify | None,
    start: StartPoint,
    folder: RunFolder,
    agent: Agent,
    learner: Learner,
    world: World,
) -> Steering:
    changes = Changes()
    if resumed := start.resumed:
        saved = on_all_ranks(world, lambda: resumed.changes)
        changes = saved.resumed_with(config.agent.model_dump(mode="json"))
    introduction = None
    if config.callbacks:
        introduction = {
            "path": str(folder.path.absolute()),
            "config": config.model_dump(),
            "description": agent.description.to_data(),
        }
    return Steering(notify, introduction, changes, agent, learner, world)
