"""What DDPG, TD3 and SAC share: an actor, its critics, and their target networks.

Networks and replay see actions in [-1, 1]. Only the environment sees them in its Box's bounds.
"""

from abc import abstractmethod
from typing import ClassVar, TypeVar, cast

import numpy as np
from gymnasium import Space, spaces
from pydantic import PositiveFloat

from rollcast.accel.backend import Arrays, Backend
from rollcast.accel.network import Encoder, Network
from rollcast.agents.acting.noise import NoiseConfig, exploration_noise
from rollcast.agents.common.interface import Context, NamedArrays, Policy, Rank
from rollcast.agents.fused.synced_optimizer import (
    SyncedOptimizer,
    pull_arrays,
    synced_initial_parameters,
)
from rollcast.agents.learning.replay import Batch
from rollcast.agents.off_policy import OffPolicyAgent, OffPolicyConfig, ReplayLearner
from rollcast.proto.codec import prefixed
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves
from rollcast.runtime.config import Fraction

_HIDDEN = (256, 256)


class ContinuousConfig(NoiseConfig, OffPolicyConfig):
    lr: PositiveFloat = 1e-3
    tau: Fraction = 0.005
    """How far the targets move towards the learned networks at each update."""


def critic_loss(
    values: Arrays, *, target: np.ndarray, weight: np.ndarray
) -> tuple[float, Arrays, np.ndarray]:
    """Return the sum of the critics' mean squared errors, its gradients, and the TD errors.

    The TD errors are the first critic's.
    """
    errors = [value[:, 0] - target for value in values]
    n = len(target)
    loss = sum(float(weight @ (error * error)) for error in errors) / n
    return loss, [(weight * error * (2 / n))[:, None] for error in errors], errors[0]


C = TypeVar("C", bound=ContinuousConfig)


class ContinuousAgent(OffPolicyAgent[C]):
    """An actor network, and a critic network that has a head for each critic."""

    critic_count: ClassVar[int]
    outputs_per_action: ClassVar[int] = 1

    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self._box = cast(spaces.Box, description.action_space)
        self.action_size = self._box.low.size
        encoders = self.features.encoders
        head = self.head(self.action_size * self.outputs_per_action, 0.01, _HIDDEN)
        self.actor = Network(encoders, (head,))
        self.acting_network = self.actor
        heads = (self.head(1, 0.1, _HIDDEN),) * self.critic_count
        self.critic = Network((*encoders, Encoder((self.action_size,))), heads)

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        is_box = isinstance(action_space, spaces.Box) and action_space.is_bounded()
        return is_box and np.dtype(action_space.dtype).kind == "f"

    def select_action(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Turn the actor's outputs into actions in [-1, 1]."""
        return np.tanh(outputs)

    def scale_to_bounds(self, action: np.ndarray) -> np.ndarray:
        """Map actions from [-1, 1] to the environment's Box."""
        low = self._box.low
        high = self._box.high
        scaled = (high / 2 + low / 2) + (high / 2 - low / 2) * action.reshape(-1, *low.shape)
        return np.minimum(np.maximum(scaled.astype(low.dtype), low), high)

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        return _Policy(self, backend, weights)


class _Policy(Policy):
    def __init__(self, agent: ContinuousAgent, backend: Backend, weights: NamedArrays) -> None:
        self._agent = agent
        self._warming_up = bool(weights["warming_up"][0])
        self._model = backend.model(agent.actor, weights["parameters"].copy())

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        agent = self._agent
        rng = context.rng
        action = agent.select_action(self._model.infer(agent.features(observation))[0], rng)
        if rng:
            if self._warming_up:
                action = rng.uniform(-1, 1, action.shape)
            action = action + exploration_noise(agent.config, action.shape, context, rng)
            action = np.minimum(np.maximum(action, -1), 1).astype(np.float32)
        return (agent.scale_to_bounds(action),), {"action": action}


class ContinuousLearner(ReplayLearner):
    """Updates the critics and the actor in turn, each with its own optimiser.

    The flat buffer holds the actor, then the critics, then `extra_parameters` numbers for a
    subclass.
    """

    agent: ContinuousAgent
    extra_parameters: ClassVar[int] = 0

    def __init__(self, agent: ContinuousAgent, rank: Rank) -> None:
        super().__init__(agent, rank)
        self.parameters = synced_initial_parameters(
            rank, agent.actor, agent.critic, extra_parameters=self.extra_parameters
        )
        self._target_parameters = self.parameters.copy()
        actor = slice(agent.actor.size)
        critic = slice(actor.stop, actor.stop + agent.critic.size)
        model = rank.backend.model
        self.actor = model(agent.actor, self.parameters[actor])
        self.critic = model(agent.critic, self.parameters[critic])
        self.target_actor = model(agent.actor, self._target_parameters[actor])
        self.target_critic = model(agent.critic, self._target_parameters[critic])
        first = agent.critic.first_head()
        self.first_critic = model(first, self.parameters[critic][: first.size])
        self.optimizers = {
            "actor": SyncedOptimizer(rank, agent.config, self.parameters[actor]),
            "critic": SyncedOptimizer(rank, agent.config, self.parameters[critic]),
        }

    @property
    def updates(self) -> int:
        return self.optimizers["critic"].count

    @abstractmethod
    def next_value(self, next_inputs: Arrays, rng: np.random.Generator) -> np.ndarray:
        """Return the [N] values to bootstrap from."""

    @abstractmethod
    def update_actor(self, inputs: Arrays, lr: float, rng: np.random.Generator) -> dict[str, float]:
        """Take one gradient step on the actor, and return its metrics."""

    def actor_is_due(self) -> bool:
        return True

    def min_target_q(self, next_inputs: Arrays, action: np.ndarray) -> np.ndarray:
        """Return the [N] minimum of the target critics' values."""
        return np.minimum.reduce(self.target_critic.infer([*next_inputs, action]))[:, 0]

    def learn(
        self, batch: Batch, weight: np.ndarray, lr: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        inputs = self.agent.features(batch.observation)
        next_inputs = self.agent.features(batch.next_observation)
        target = batch.reward + batch.discount * self.next_value(next_inputs, rng)
        values, tape = self.critic.forward([*inputs, batch.action])
        loss, d_values, error = critic_loss(values, target=target, weight=weight)
        self.optimizers["critic"].step(self.critic.backward(tape, d_values)[0], lr)
        metrics = {"train/critic_loss": loss}
        if self.actor_is_due():
            metrics |= self.update_actor(inputs, lr, rng)
            self.rank.backend.soft_update(
                self._target_parameters, self.parameters, self.agent.config.tau
            )
        return metrics, error

    def weights(self) -> NamedArrays:
        actor = self.parameters[: self.agent.actor.size]
        self.rank.backend.pull(actor)
        return {"parameters": actor.copy(), "warming_up": np.array([self.warming_up])}

    def state(self) -> NamedArrays:
        state = {"parameters": self.parameters, "target": self._target_parameters}
        for name, optimizer in self.optimizers.items():
            state |= prefixed(f"optimizer.{name}", optimizer.state)
        return pull_arrays(self.rank.backend, state)
