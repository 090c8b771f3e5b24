"""The fused learners of DDPG and TD3, and what SAC's shares with them."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.common.neural import ACTOR_LR
from rollcast.agents.fused.off_policy import FusedReplayLearner
from rollcast.agents.fused.synced_optimizer import (
    SyncedOptimizer,
    pull_arrays,
    runs_as_program,
    synced_initial_parameters,
)
from rollcast.agents.learning.replay import Transitions
from rollcast.agents.networks import architectures
from rollcast.proto.codec import prefixed

if TYPE_CHECKING:
    from rollcast.agents.common.off_policy import OffPolicy
    from rollcast.agents.td3 import TD3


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


def ddpg_actor_loss(value: np.ndarray) -> tuple[float, np.ndarray]:
    """Return minus the critic's mean value of the actor's actions, and the gradient of that."""
    return -float(value.sum()) / len(value), np.full_like(value, -1 / len(value))


class ContinuousLearner(FusedReplayLearner):
    """Updates the critics and the actor in turn, each with its own optimiser.

    The flat buffer holds the actor, then the critics, then `extra_parameters` numbers for a
    subclass. The targets' buffer has the same layout, whichever parts of it an agent uses.
    """

    program_name: ClassVar[str]
    """The class in `programs/continuous.py` that makes the same update."""
    critic_count: ClassVar[int]
    outputs_per_action: ClassVar[int] = 1
    extra_parameters: ClassVar[int] = 0

    def __init__(self, agent: OffPolicy, rank: Rank) -> None:
        super().__init__(agent, rank)
        actor_network = architectures.actor(agent, self.outputs_per_action)
        critic_network = architectures.critics(agent, self.critic_count)
        self._actor_network = actor_network
        self._critic_network = critic_network
        self.parameters = synced_initial_parameters(
            rank, actor_network, critic_network, extra_parameters=self.extra_parameters
        )
        self._target_parameters = self.parameters.copy()
        actor = slice(actor_network.size)
        critic = slice(actor.stop, actor.stop + critic_network.size)
        model = rank.backend.model
        self.actor = model(actor_network, self.parameters[actor])
        self.critic = model(critic_network, self.parameters[critic])
        self.target_critic = model(critic_network, self._target_parameters[critic])
        self.optimizers = {
            "actor": SyncedOptimizer(rank, agent, self.parameters[actor]),
            "critic": SyncedOptimizer(rank, agent, self.parameters[critic]),
        }
        self._averaged = critic
        """The part of the targets that follows the parameters."""
        if runs_as_program(rank.backend, critic_network):
            from rollcast.agents.fused.programs import continuous

            program = getattr(continuous, self.program_name)
            parts = actor_network, critic_network, self.optimizers, self._target_parameters
            self.use_program(lambda size: program(agent, rank, size, *parts))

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
        self, batch: Transitions, weight: np.ndarray, steps: int, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        config = self.agent.config
        target = batch.reward + batch.discount * self.next_value(batch.next_inputs, rng)
        values, tape = self.critic.forward([*batch.inputs, batch.action])
        loss, d_values, error = critic_loss(values, target=target, weight=weight)
        gradient, _ = self.critic.backward(tape, d_values)
        self.optimizers["critic"].step(gradient, config.scheduled("lr", steps))
        metrics = {"train/critic_loss": loss}
        if self.actor_is_due():
            metrics |= self.update_actor(batch.inputs, config.scheduled(ACTOR_LR, steps), rng)
            averaged = self._target_parameters[self._averaged], self.parameters[self._averaged]
            self.rank.backend.soft_update(*averaged, config.tau)
        return metrics, error

    def weights(self) -> NamedArrays:
        actor = self.parameters[: self._actor_network.size]
        self.rank.backend.pull(actor)
        return {"parameters": actor.copy()} | self.acting_state()

    def state(self) -> NamedArrays:
        state = {"parameters": self.parameters, "target": self._target_parameters}
        for name, optimizer in self.optimizers.items():
            state |= prefixed(f"optimizer.{name}", optimizer.state)
        return pull_arrays(self.rank.backend, state) | self.statistics.state()


class DDPGLearner(ContinuousLearner):
    program_name = "DDPGUpdate"
    critic_count = 1

    def __init__(self, agent: OffPolicy, rank: Rank) -> None:
        super().__init__(agent, rank)
        actor = self._actor_network
        first = self._critic_network.first_head()
        self.target_actor = rank.backend.model(actor, self._target_parameters[: actor.size])
        self.first_critic = rank.backend.model(first, self.parameters[actor.size :][: first.size])
        self._averaged = slice(None)

    def next_value(self, next_inputs: Arrays, rng: np.random.Generator) -> np.ndarray:
        return self.min_target_q(next_inputs, np.tanh(self.target_actor.infer(next_inputs)[0]))

    def update_actor(self, inputs: Arrays, lr: float, rng: np.random.Generator) -> dict[str, float]:
        (outputs,), actor_tape = self.actor.forward(inputs)
        action = np.tanh(outputs)
        (value,), critic_tape = self.first_critic.forward([*inputs, action])
        loss, d_value = ddpg_actor_loss(value)
        d_action = self.first_critic.backward(critic_tape, [d_value], to_inputs=True)[1][-1]
        gradient, _ = self.actor.backward(actor_tape, [d_action * (1 - action * action)])
        self.optimizers["actor"].step(gradient, lr)
        return {"train/actor_loss": loss}


class TD3Learner(DDPGLearner):
    agent: TD3
    program_name = "TD3Update"
    critic_count = 2

    def next_value(self, next_inputs: Arrays, rng: np.random.Generator) -> np.ndarray:
        config = self.agent.config
        action = np.tanh(self.target_actor.infer(next_inputs)[0])
        noise = config.target_noise * rng.standard_normal(action.shape, np.float32)
        noise = noise.clip(-config.target_noise_clip, config.target_noise_clip)
        return self.min_target_q(next_inputs, (action + noise).clip(-1, 1))

    def actor_is_due(self) -> bool:
        return self.optimizers["critic"].count % self.agent.config.policy_delay == 0
