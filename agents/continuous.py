"""What DDPG, TD3 and SAC share: an actor, critics of its actions, and targets that trail them.

Networks and replay see actions in [-1, 1]. Only the environment sees them in its Box's bounds.
"""

from abc import abstractmethod
from typing import ClassVar, TypeVar, cast

import numpy as np
from gymnasium import Space, spaces
from pydantic import PositiveFloat

from rollcast.accel.backend import Arrays, Backend
from rollcast.accel.network import Encoder, Network
from rollcast.agents.interface import Context, NamedArrays, Policy, Rank
from rollcast.agents.noise import NoiseConfig, exploration_noise
from rollcast.agents.off_policy import OffPolicyAgent, OffPolicyConfig, ReplayLearner
from rollcast.agents.replay import Batch
from rollcast.agents.synced_optimizer import SyncedOptimizer, pulled, shared_start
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
    """Return the critics' summed mean squared errors, the gradients, and the first's errors."""
    errors = [value[:, 0] - target for value in values]
    n = len(target)
    loss = sum(float(weight @ (error * error)) for error in errors) / n
    return loss, [(weight * error * (2 / n))[:, None] for error in errors], errors[0]


C = TypeVar("C", bound=ContinuousConfig)


class ContinuousAgent(OffPolicyAgent[C]):
    critics: ClassVar[int]
    outputs_per_action: ClassVar[int] = 1

    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self._box = cast(spaces.Box, description.action_space)
        self.actions = self._box.low.size
        encoders = self.features.encoders
        head = self.head(self.actions * self.outputs_per_action, 0.01, _HIDDEN)
        self.actor = self.acting_network = Network(encoders, (head,))
        heads = (self.head(1, 0.1, _HIDDEN),) * self.critics
        self.critic = Network((*encoders, Encoder((self.actions,))), heads)

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        is_box = isinstance(action_space, spaces.Box) and action_space.is_bounded()
        return is_box and np.dtype(action_space.dtype).kind == "f"

    def choose(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Return the actions that the actor's outputs stand for."""
        return np.tanh(outputs)

    def in_bounds(self, action: np.ndarray) -> np.ndarray:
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
        action = agent.choose(self._model.infer(agent.features(observation))[0], rng)
        if rng:
            if self._warming_up:
                action = rng.uniform(-1, 1, action.shape)
            action = action + exploration_noise(agent.config, action.shape, context, rng)
            action = np.minimum(np.maximum(action, -1), 1).astype(np.float32)
        return (agent.in_bounds(action),), {"action": action}


class ContinuousLearner(ReplayLearner):
    """The flat buffer is the actor, then the critics, then `spare` numbers for a subclass."""

    agent: ContinuousAgent
    spare: ClassVar[int] = 0

    def __init__(self, agent: ContinuousAgent, rank: Rank) -> None:
        super().__init__(agent, rank)
        self.parameters = shared_start(rank, agent.actor, agent.critic, spare=self.spare)
        self._trailing = self.parameters.copy()
        actor = slice(agent.actor.size)
        critic = slice(actor.stop, actor.stop + agent.critic.size)
        model = rank.backend.model
        self.actor = model(agent.actor, self.parameters[actor])
        self.critic = model(agent.critic, self.parameters[critic])
        self.target_actor = model(agent.actor, self._trailing[actor])
        self.target_critic = model(agent.critic, self._trailing[critic])
        first = agent.critic.first_head()
        self.first_critic = model(first, self.parameters[critic][: first.size])
        self.descents = {
            "actor": SyncedOptimizer(rank, agent.config, self.parameters[actor]),
            "critic": SyncedOptimizer(rank, agent.config, self.parameters[critic]),
        }

    @property
    def updates(self) -> int:
        return self.descents["critic"].count

    @abstractmethod
    def next_value(self, after: Arrays, rng: np.random.Generator) -> np.ndarray:
        """Return the [N] values to bootstrap from."""

    @abstractmethod
    def improve_actor(
        self, inputs: Arrays, lr: float, rng: np.random.Generator
    ) -> dict[str, float]: ...

    def actor_is_due(self) -> bool:
        return True

    def lowest_target(self, after: Arrays, action: np.ndarray) -> np.ndarray:
        return np.minimum.reduce(self.target_critic.infer([*after, action]))[:, 0]

    def learn(
        self, batch: Batch, weight: np.ndarray, lr: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        inputs, after = map(self.agent.features, (batch.observation, batch.next_observation))
        target = batch.reward + batch.discount * self.next_value(after, rng)
        values, tape = self.critic.forward([*inputs, batch.action])
        loss, d_values, error = critic_loss(values, target=target, weight=weight)
        self.descents["critic"].step(self.critic.backward(tape, d_values)[0], lr)
        metrics = {"train/critic_loss": loss}
        if self.actor_is_due():
            metrics |= self.improve_actor(inputs, lr, rng)
            self.rank.backend.blend(self._trailing, self.parameters, self.agent.config.tau)
        return metrics, error

    def weights(self) -> NamedArrays:
        self.rank.backend.pull(actor := self.parameters[: self.agent.actor.size])
        return {"parameters": actor.copy(), "warming_up": np.array([self.warming_up])}

    def state(self) -> NamedArrays:
        state = {"parameters": self.parameters, "target": self._trailing}
        for name, descent in self.descents.items():
            state |= prefixed(f"optimizer.{name}", descent.state)
        return pulled(self.rank.backend, state)
