"""Adjusts the configuration of a run that is resumed with a later end than it had."""

from rollcast.agents.common.interface import AgentConfig
from rollcast.agents.common.settings import NeuralConfig
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.schema import Config
from rollcast.learner.counters import RunCounters
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError


def extended(config: Config, saved: Config, typed: Settings, counters: RunCounters) -> Config:
    """Drop a target that a resumed run has met, and stretch its schedules to its new end."""
    training = config.training
    agent = config.agent
    if "agent.schedule_steps" in typed:
        training = updated(training, stretch_schedules=False)
    steps = training.steps
    is_longer = steps is not None and steps != saved.training.steps and steps > counters.steps
    if (
        is_longer
        and counters.meets(training.target_return)
        and "training.target_return" not in typed
    ):
        training = updated(training, target_return=None)
    falls = any(x in ("linear", "cosine") for key, x in agent if key.endswith("_schedule"))
    if training.stretch_schedules and falls:
        agent = updated(agent, schedule_steps=max(agent.schedule_steps or 0, steps or 0) or None)
    if (steps or float("inf")) > (saved.training.steps or float("inf")):
        _check_learns(agent, steps - 1 if steps else counters.steps)
    return updated(config, agent=agent, training=training)


def _check_learns(agent: AgentConfig, steps: int) -> None:
    if not isinstance(agent, NeuralConfig):
        return
    for name in ("lr", "clip"):
        if hasattr(agent, f"{name}_schedule") and not agent.scheduled(name, steps):
            is_shape = isinstance(getattr(agent, f"{name}_schedule"), str)
            end = f" at agent.schedule_steps={agent.schedule_steps}. Raise that"
            raise RollcastError(
                f"The run would go on with agent.{name} at 0, since its schedule ends"
                f"{end if is_shape else ' there. Add a later point'}, or set "
                f"agent.{name}_schedule=constant."
            )
