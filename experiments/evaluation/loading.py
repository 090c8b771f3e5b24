"""Loads the agent and the policy of a run from one of its checkpoints."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike, fspath
from typing import Any

from rollcast.accel.devices import load_backend
from rollcast.agents.bases.registry import make_agent
from rollcast.agents.common.interface import Agent, NamedArrays, Policy
from rollcast.agents.teams.agent import TeamsAgent
from rollcast.agents.teams.roster import team_part
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.python_values import settings_for_test
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.resizing import is_resized, weights_for
from rollcast.experiments.evaluation.trained_policy import TrainedPolicy
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.restore import check_fits
from rollcast.proto.description import Description
from rollcast.proto.spaces import parts_of
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.ownership import library_call


def trained_agent(
    config: Config, checkpoint: Checkpoint, description: Description | None = None
) -> tuple[Agent, Policy]:
    """Return a run's agent, and its policy on the CPU with the checkpoint's weights.

    `description` is that of the environment to play, if it may not be the run's own.
    """
    if description and not is_resized(checkpoint.description, description):
        check_fits(checkpoint, description)
        description = None  # a run on a data set keeps the bounds that it learned with
    agent = make_agent(config.agent.model_dump(), description or checkpoint.description)
    checkpoint.open_for(agent)
    if ":" not in config.agent.name:
        checkpoint.verify_built_in_policy()
    try:
        return agent, agent.policy(load_backend(), weights_for(agent, checkpoint))
    except (KeyError, ValueError) as error:
        raise RollcastError(
            f"{checkpoint.path} does not fit the run's agent: {error}. Restore the `agent` "
            "section of config.yaml, and any code that it names, to what they were in training."
        ) from None


def asked_instance(config: Config, settings: Settings, trained: Description) -> Description | None:
    """Describe the overridden environment, if the policy can score another number of actions."""
    scores = config.agent.points_at or "action_features" in parts_of(trained.observation_space)
    is_asked = any(key.startswith("environment.kwargs") for key in settings)
    return describe(config.environment.recipe) if scores and is_asked else None


def one_team(
    agent: Agent, team: str | None, option: str
) -> tuple[Agent, Callable[[NamedArrays], NamedArrays]]:
    """Return a team's agent, and the function that picks out its arrays.

    A run of one player is its own only team. `option` is how the user names a team.
    """
    if isinstance(agent, TeamsAgent):
        name = agent.team(team, option).name
        return agent.agents[name], partial(team_part, name)
    if team is not None:
        raise RollcastError(
            f"{agent.description.name} has one player, and no teams. Drop {option}."
        )
    return agent, dict


def policy_from(
    config: Config,
    description: Description,
    weights: NamedArrays,
    state: NamedArrays,
    team: str | None = None,
) -> TrainedPolicy:
    """Return the policy of a run that is under way, from its learner's arrays."""
    agent, own = one_team(make_agent(config.agent.model_dump(), description), team, "team=NAME")
    policy = agent.policy(load_backend(), own(weights))
    return TrainedPolicy(agent, policy, lambda: own(state), config.seed, [])


@library_call()
def load_policy(
    run: str | PathLike[str],
    *overrides: str | Mapping[str, Any],
    checkpoint: str | int | None = None,
    team: str | None = None,
    **keys: Any,
) -> TrainedPolicy:
    """Load a run's trained policy on the CPU, ready to `predict`.

    `checkpoint` is `best`, `last` or a number of steps. `team` is needed for a game that has
    several. If the file of the run's own agent or network has moved, override `agent.name` or
    `agent.network`. If they were objects, pass them again as `agent` and `network`.
    """
    callers_folders = set(sys.path)
    folder = RunFolder.find_one(fspath(run))
    settings = settings_for_test(overrides, keys)
    config = for_test(folder, settings)
    chosen = folder.checkpoint(checkpoint)
    instance = asked_instance(config, settings, chosen.description)
    agent, policy = trained_agent(config, chosen, instance)
    whole = agent
    agent, own = one_team(agent, team, "team=NAME")
    if chosen.description.roles:
        policy = agent.policy(load_backend(), own(chosen.weights))
    code_folders = [entry for entry in sys.path if entry not in callers_folders]

    def recipe() -> Recipe:
        if isinstance(whole, TeamsAgent):
            whole.check_searchable()
        return config.environment.recipe

    parts = agent, policy, lambda: own(chosen.state)
    return TrainedPolicy(*parts, config.seed, code_folders, recipe)
