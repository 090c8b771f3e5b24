"""TD3 (Fujimoto et al., 2018): DDPG with twin critics, smoothed targets and a delayed actor."""

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from rollcast.accel.backend import Arrays
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.continuous import ContinuousAgent, ContinuousConfig
from rollcast.agents.ddpg import DDPGLearner


class TD3Config(ContinuousConfig):
    policy_delay: PositiveInt = 2
    target_noise: NonNegativeFloat = 0.2
    target_noise_clip: NonNegativeFloat = 0.5


class TD3(ContinuousAgent[TD3Config]):
    Config = TD3Config
    critic_count = 2

    def learner(self, rank: Rank) -> Learner:
        return _Learner(self, rank)


class _Learner(DDPGLearner):
    agent: TD3

    def next_value(self, next_inputs: Arrays, rng: np.random.Generator) -> np.ndarray:
        config = self.agent.config
        action = np.tanh(self.target_actor.infer(next_inputs)[0])
        noise = config.target_noise * rng.standard_normal(action.shape, np.float32)
        noise = noise.clip(-config.target_noise_clip, config.target_noise_clip)
        return self.min_target_q(next_inputs, (action + noise).clip(-1, 1))

    def actor_is_due(self) -> bool:
        return self.optimizers["critic"].count % self.agent.config.policy_delay == 0
