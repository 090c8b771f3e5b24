"""Gathers the steps of a group's environments into whole episodes."""

from collections.abc import Callable

import numpy as np

from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.data.datasets import Episode
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step


class RecordingPolicy(Policy):
    """Acts with `policy`, and gives `keep` each environment's first `quotas` episodes."""

    def __init__(self, policy: Policy, quotas: list[int], keep: Callable[[Episode], None]) -> None:
        self._policy = policy
        self._left = list(quotas)
        self._keep = keep
        self._frames: list[list[Leaves]] = [[] for _ in quotas]
        self._actions: list[list[Leaves]] = [[] for _ in quotas]
        self._rewards: list[list[float]] = [[] for _ in quotas]

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        action, recorded = self._policy.act(observation, context)
        for env in np.flatnonzero(self._left):
            self._frames[env].append(tuple(leaf[env, -1].copy() for leaf in observation))
            self._actions[env].append(tuple(leaf[env].copy() for leaf in action))
        return action, recorded

    def see(self, step: Step) -> None:
        """Record the result of the latest actions, and hand over any episode that has ended."""
        for env in np.flatnonzero(self._left):
            self._rewards[env].append(step.reward[env])
        for row, env in enumerate(np.flatnonzero(step.terminated | step.truncated)):
            if self._left[env]:
                self._left[env] -= 1
                last = tuple(leaf[row] for leaf in step.final_observation)
                frames = _stacked([*self._frames[env], last])
                ending = bool(step.terminated[env]), bool(step.truncated[env])
                rewards = np.array(self._rewards[env])
                self._keep(Episode(frames, _stacked(self._actions[env]), rewards, *ending))
                for steps in (self._frames, self._actions, self._rewards):
                    steps[env].clear()


def _stacked(rows: list[Leaves]) -> Leaves:
    return tuple(map(np.array, zip(*rows, strict=True)))
