"""Loads the agent and the policy of a run from one of its checkpoints."""

import sys
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from rollcast.accel.devices import load_backend
from rollcast.agents.common.interface import Agent, NamedArrays, Policy
from rollcast.agents.common.registry import make_agent
from rollcast.experiments.config.python_values import settings_for_test
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.trained_policy import TrainedPolicy
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.ownership import library_call


def trained_agent(config: Config, checkpoint: Checkpoint) -> tuple[Agent, Policy]:
    """Return a run's agent, and its policy on the CPU with the checkpoint's weights."""
    agent = make_agent(config.agent.model_dump(), checkpoint.description)
    if ":" not in config.agent.name:
        checkpoint.verify_built_in_policy()
    try:
        return agent, agent.policy(load_backend(), checkpoint.weights)
    except (KeyError, ValueError) as error:
        raise RollcastError(
            f"{checkpoint.path} does not fit the run's agent: {error}. Restore the `agent` "
            "section of config.yaml, and any code that it names, to what they were in training."
        ) from None


def policy_from(
    config: Config, description: Description, weights: NamedArrays, state: NamedArrays
) -> TrainedPolicy:
    """Return the policy of a run that is under way, from its learner's arrays."""
    agent = make_agent(config.agent.model_dump(), description)
    policy = agent.policy(load_backend(), weights)
    return TrainedPolicy(agent, policy, lambda: state, config.seed, [])


@library_call()
def load_policy(
    run: str | PathLike[str],
    *overrides: str | Mapping[str, Any],
    checkpoint: str | int | None = None,
    **keys: Any,
) -> TrainedPolicy:
    """Load a run's policy on the CPU.

    `checkpoint` is `best`, `last` or a number of steps. If the file of the run's own agent or
    network has moved, override `agent.name` or `agent.network`. If they were objects, pass them
    again as `agent` and `network`.
    """
    callers_folders = set(sys.path)
    folder = RunFolder.find_one(fspath(run))
    config = for_test(folder, settings_for_test(overrides, keys))
    chosen = folder.checkpoint(checkpoint)
    agent, policy = trained_agent(config, chosen)
    code_folders = [entry for entry in sys.path if entry not in callers_folders]
    return TrainedPolicy(agent, policy, lambda: chosen.state, config.seed, code_folders)
