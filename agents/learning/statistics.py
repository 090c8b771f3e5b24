"""The running statistics of observations and rewards that a learner keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.learning.normalizers import (
    Moments,
    RewardScaler,
    normalized,
    normalizers_for,
    scaled_rewards,
)
from rollcast.proto.spaces import Leaves

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent


class Statistics:
    def __init__(self, agent: NeuralAgent, rank: Rank) -> None:
        self._agent = agent
        self._collective = rank.collective
        features = agent.features
        self._moments = {
            name: Moments(math.prod(features.encoders[index].shape))
            for name, index in features.normalized_inputs.items()
        }
        self.tables = {name: moments.table for name, moments in self._moments.items()}
        """The observations' statistics, which a policy needs too."""
        scales_rewards = getattr(agent.config, "normalize_rewards", False)
        self._reward_scaler = RewardScaler(rank) if scales_rewards else None

    def add_observations(self, rollout: Rollout, groups: int) -> None:
        """Add a round's observations. `rollout` joins this rank's `groups` rollouts."""
        if not self._moments:
            return
        features = self._agent.features
        inputs = features(rollout.observations())
        for name, index in features.normalized_inputs.items():
            samples = inputs[index][: rollout.reward.size].reshape(*rollout.reward.shape, -1)
            if inputs[index].ndim > 2:  # successive images are much alike, and large
                samples = samples[:1]
            self._moments[name].merge(samples, groups, self._collective)

    def inputs(self, observation: Leaves) -> list[np.ndarray]:
        """Return a network's inputs, normalised by the current statistics."""
        features = self._agent.features
        return normalized(features(observation), normalizers_for(features, self.tables))

    def rewards(self, rollouts: Sequence[Rollout]) -> np.ndarray:
        """Return a round's [T, B] rewards. If they are scaled, they join the statistics first."""
        if self._reward_scaler:
            return self._reward_scaler(rollouts, self._agent.config.gamma)
        return np.hstack([rollout.reward for rollout in rollouts])

    def scale_rewards(self, reward: np.ndarray) -> np.ndarray:
        """Scale any rewards by the current statistics, if the agent scales them."""
        scaler = self._reward_scaler
        return scaled_rewards(reward, scaler.moments.table) if scaler else reward

    def state(self) -> NamedArrays:
        scaler = self._reward_scaler
        return self.tables | ({"return_moments": scaler.moments.table} if scaler else {})

    def restore(self, state: NamedArrays) -> None:
        for name, table in self.state().items():
            table[...] = state[name]

    def unfinished(self) -> NamedArrays:
        return {"running_returns": self._reward_scaler.returns} if self._reward_scaler else {}

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        for name, array in self.unfinished().items():
            array[...] = unfinished[name]
