"""The relabelled goals of a `Replay`'s steps, with the reward and the ending for each."""

from dataclasses import replace

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.rollout import Rollout
from rollcast.proto.description import Description

_FIELDS = "goal", "reward", "terminated"


class RelabelledGoals:
    """Stores `goals` relabelled goals, rewards and endings for each slot of a `Replay`.

    A step gets its goals when its episode ends, and so never if a fault cuts that episode short.
    """

    def __init__(self, rows: int, envs: int, goals: int, description: Description) -> None:
        assert description.goal_leaves
        self.achieved_leaf, self.desired_leaf = description.goal_leaves
        space = description.observation_leaves[self.desired_leaf]
        self.rings = {
            "goal": np.zeros((rows, envs, goals, *space.shape), space.dtype),
            "reward": np.zeros((rows, envs, goals), np.float32),
            "terminated": np.zeros((rows, envs, goals), bool),
            "known": np.zeros((rows, envs), bool),
        }

    def as_if_achieved(self, rollout: Rollout) -> Rollout:
        """Return the rollout with each achieved goal as the desired one too."""
        frames = list(rollout.frames)
        frames[self.desired_leaf] = frames[self.achieved_leaf]
        return replace(rollout, frames=tuple(frames))

    def forget(self, row: np.ndarray, env: np.ndarray) -> None:
        self.rings["known"][row, env] = False

    def store(self, row: np.ndarray, env: np.ndarray, relabelled: NamedArrays) -> None:
        for name in _FIELDS:
            self.rings[name][row, env] = relabelled[name]
        self.rings["known"][row, env] = True
