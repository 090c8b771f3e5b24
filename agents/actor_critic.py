"""What on-policy agents share: a policy head and a value head, and a round laid out for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rollcast.accel.backend import Arrays, Backend
from rollcast.accel.network import Dense, Head, Network, initial_parameters
from rollcast.agents.descent import Schedule, scheduled
from rollcast.agents.distributions import distribution_for
from rollcast.agents.interface import Agent, AgentConfig, Collective, Context, Named, Policy
from rollcast.agents.normalizers import Moments, RewardScaler, Standardizer
from rollcast.agents.rollout import Rollout, side_by_side
from rollcast.proto.codec import prefixed
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves
from rollcast.runtime.config import Fraction
from rollcast.runtime.seeding import stream


class ActorCriticConfig(AgentConfig):
    lr: PositiveFloat = 3e-4
    lr_schedule: Schedule = "constant"
    gamma: Fraction = 0.99
    entropy_coef: NonNegativeFloat = 0.0
    value_coef: NonNegativeFloat = 0.5
    max_grad_norm: PositiveFloat | None = 0.5
    hidden: tuple[PositiveInt, ...] | None = None
    """Each head's own layers. None gives 64-64, or none after the image encoder."""
    activation: Literal["tanh", "relu"] = "tanh"
    normalize_observations: bool = False
    normalize_rewards: bool = False


C = TypeVar("C", bound=ActorCriticConfig)


class ActorCritic(Agent[C]):
    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self.distribution = distribution_for(description.action_space)
        hidden = config.hidden
        if hidden is None:
            hidden = () if self.features.has_images else (64, 64)
        tower = tuple(Dense(units, config.activation) for units in hidden)
        policy = Head(
            (*tower, Dense(self.distribution.units, gain=0.01)), self.distribution.constants
        )
        self.network = Network(self.features.encoders, (policy, Head((*tower, Dense(1, gain=1)))))
        self.acting_network = self.network.first_head()

    def policy(self, backend: Backend, weights: Named) -> Policy:
        return _Policy(self, backend, weights)


class _Policy:
    def __init__(self, agent: ActorCritic, backend: Backend, weights: Named) -> None:
        self._features, self._distribution = agent.features, agent.distribution
        self._model = backend.model(agent.acting_network, weights["parameters"].copy())
        moments = weights.get("observation_moments")
        self._standardize = None if moments is None else Standardizer(moments)

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, Named]:
        inputs = self._features(observation)
        if self._standardize:
            inputs[0] = self._standardize(inputs[0])
        (params,) = self._model.infer(inputs)
        sample = self._distribution.sample(params, context.rng)
        return (self._distribution.to_action(sample),), {"sample": sample, "params": params}


@dataclass(frozen=True)
class Round:
    """A round as the current weights see it. Arrays are [T, B] or, if flat, [T * B, ...]."""

    inputs: Arrays
    """Flat."""
    sample: np.ndarray
    """Flat."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    log_prob: np.ndarray
    behaviour_log_prob: np.ndarray
    """Under the policy that acted, which may be older."""


class ActorCriticLearner:
    def __init__(self, agent: ActorCritic, backend: Backend, collective: Collective, seed: int):
        self.agent, self.collective = agent, collective
        config, vector_size = agent.config, agent.features.vector_size
        self.parameters = initial_parameters(agent.network, stream(seed, "weights"))
        collective.broadcast(self.parameters)
        self.model = backend.model(agent.network, self.parameters)
        self.optimizer = backend.adam(self.parameters, epsilon=1e-5)
        normalize = config.normalize_observations and vector_size
        self._moments = Moments(vector_size) if normalize else None
        self._scale_rewards = RewardScaler(config.gamma) if config.normalize_rewards else None

    def learning_rate(self, steps: int) -> float:
        config = self.agent.config
        return scheduled(config.lr, config.lr_schedule, steps, config.schedule_steps)

    def prepare(self, rollouts: Sequence[Rollout]) -> Round:
        """Bring the normalisers up to date with a round, and then evaluate it."""
        rollout, groups = side_by_side(rollouts), len(rollouts)
        shape, size, reward = rollout.reward.shape, rollout.reward.size, rollout.reward
        if self._scale_rewards:
            reward = self._scale_rewards(reward, rollout.age[:-1] == 0, groups, self.collective)
        inputs = self.agent.features(rollout.observations())
        if self._moments:
            self._moments.merge(inputs[0][:size].reshape(*shape, -1), groups, self.collective)
        inputs = self._standardized(inputs)

        params, values = self.model.infer(inputs)
        values = values.reshape(-1, shape[1])
        next_value = values[1:].copy()
        if rollout.truncated.any():
            last = self.agent.features(rollout.final_observations(rollout.truncated))
            next_value[rollout.truncated] = self.model.infer(self._standardized(last))[1][:, 0]

        sample, acted = (_flat(rollout.recorded[name]) for name in ("sample", "params"))
        score = self.agent.distribution.score
        return Round(
            inputs=[x[:size] for x in inputs],
            sample=sample,
            reward=reward,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            value=values[:-1],
            next_value=next_value,
            log_prob=score(params[:size], sample).log_prob.reshape(shape),
            behaviour_log_prob=score(acted, sample).log_prob.reshape(shape),
        )

    def spread(self) -> dict[str, float]:
        """Return the policy's standard deviation as a metric, if it has one."""
        if not self.agent.distribution.constants:
            return {}
        log_std = self.parameters[self.agent.network.span("head.0.constants")]
        return {"train/std": float(np.exp(log_std).mean())}

    def weights(self) -> Named:
        weights = {"parameters": self.parameters[: self.agent.acting_network.size].copy()}
        if self._moments:
            weights["observation_moments"] = self._moments.table.copy()
        return weights

    def state(self) -> Named:
        state = {"parameters": self.parameters, **prefixed("optimizer", self.optimizer.state)}
        if self._moments:
            state["observation_moments"] = self._moments.table
        if self._scale_rewards:
            state["return_moments"] = self._scale_rewards.moments.table
        return state

    def _standardized(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if self._moments:
            return [Standardizer(self._moments.table)(inputs[0]), *inputs[1:]]
        return inputs


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])
