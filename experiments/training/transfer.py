"""Starts a run from the weights of `init_from`'s, whose networks may be arranged in another way."""

from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rollcast.agents.bases.critics import WithCritics
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.bases.registry import is_same_agent, make_agent
from rollcast.agents.common.interface import Agent, Learner, NamedArrays
from rollcast.agents.common.layout import misplaced
from rollcast.agents.training.trained import transferred_state
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.resizing import (
    is_resized,
    weights_for,
    with_resized_statistics,
)
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.restore import check_fits, init_weights_from
from rollcast.proto.codec import unprefixed
from rollcast.proto.description import Description
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError

_BOUNDS_TOLERANCE = 0.05


def with_saved_frozen(
    config: Config, description: Description, source: Checkpoint | None
) -> Config:
    """Turn on `save_frozen` if the source run learned parameters that this one freezes."""
    if not (source and getattr(config.agent, "network", None)):
        return config
    agent = make_agent(config.agent.model_dump(), description)
    learned = {*_trained_names(config, agent, source), *unprefixed("buffers", source.state)}
    if learned.isdisjoint(agent.inventory().named("rebuilt")):
        return config
    return updated(config, agent=updated(config.agent, save_frozen=True))


def check_can_start(source: Checkpoint, config: Config, agent: Agent) -> None:
    """Raise unless the source's policy can play the agent's environment."""
    if is_resized(source.description, agent.description):
        theirs = _source_agent(config, agent.description)
        source.built_buffers.update(theirs.inventory().buffers)
        weights_for(theirs, source)
    else:
        check_fits(source, agent.description)


def start_from(source: Checkpoint, config: Config, agent: Agent, learner: Learner) -> None:
    """Load the source's state whole if it fits, and otherwise its networks by name."""
    if not isinstance(agent, NeuralAgent):
        source.open_for(agent)
        return init_weights_from(source, learner)
    _check_bounds(source.description, agent)
    inventory = agent.inventory()
    source.built_buffers.update(inventory.buffers)

    def transfer(trained: NamedArrays, fresh: NamedArrays) -> NamedArrays:
        theirs = _source_agent(config, source.description)
        if not isinstance(theirs, NeuralAgent):
            return trained  # which is then refused, with the array that does not fit
        is_same = is_same_agent(theirs.config.name, config.agent.name)
        whole = is_same and not is_resized(source.description, agent.description)
        trained = with_resized_statistics(agent, trained)
        return transferred_state(theirs, trained, source.layout, agent, fresh, whole)

    is_misplaced = bool(misplaced(_trained_names(config, agent, source), inventory.roles))
    saved = RunFolder.find_one(config.init_from or "").read_config()["agent"]
    for name in ("policy_keys", "critic_keys"):  # other keys may happen to have the same sizes
        is_misplaced |= set(saved.get(name, ())) != set(getattr(agent.config, name))
    return init_weights_from(source, learner, transfer, is_misplaced)


def _check_bounds(trained: Description, agent: Agent) -> None:
    """Raise if the source's action bounds differ, as they may if it took them from a data set."""
    old: Any = trained.action_space
    new: Any = agent.description.action_space
    are_boxes = isinstance(old, Box) and isinstance(new, Box) and old.shape == new.shape
    if isinstance(agent, WithCritics) and are_boxes:
        bounds = np.c_[new.low.ravel(), new.high.ravel()]
        margin = np.nan_to_num(_BOUNDS_TOLERANCE * np.ptp(bounds, 1, keepdims=True), posinf=0)
        if not np.isclose(np.c_[old.low.ravel(), old.high.ravel()], bounds, 0, margin).all():
            raise RollcastError(
                f"The run of init_from has the actions {old}, and {agent.config.name} would "
                f"stretch them over {new}. Go on with ppo, or give both runs the same bounds, with "
                "agent.table.bounds."
            )


def _source_agent(config: Config, description: Description) -> Agent:
    """Make the agent of `init_from`'s run. Code that this run also names is taken from here."""
    saved = RunFolder.find_one(config.init_from or "").read_config()["agent"]
    for key in ("name", "network"):
        ours = getattr(config.agent, key, None)
        if ours and ours.rpartition("/")[2] == str(saved.get(key)).rpartition("/")[2]:
            saved[key] = ours
    return make_agent(saved, description)


def _trained_names(config: Config, agent: Agent, source: Checkpoint) -> list[str]:
    if not source.layout:
        with suppress(RollcastError):  # its code has gone, so only the sizes can tell
            return _source_agent(config, agent.description).inventory().named("trained")
    return list(source.layout)
