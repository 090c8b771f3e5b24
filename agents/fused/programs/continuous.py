"""The programs of DDPG, TD3 and SAC: a step of the critics, one of the actor, and the targets.

Each critic is a list of its own. With two threads, a critic's weights, gradient and target then
stay in one core's cache. What one phase leaves for the next is kept by shard.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rollcast.accel.cpu.programs.kernel import Call, Copies
from rollcast.accel.cpu.programs.layers import DenseHead, layer_input
from rollcast.accel.cpu.programs.steps import add_target_average, new_gradient
from rollcast.accel.network import Network
from rollcast.agents.common.interface import Rank
from rollcast.agents.common.neural import ACTOR_LR
from rollcast.agents.fused.distributions import LOG_STD_RANGE
from rollcast.agents.fused.programs import continuous_kernels as kernels
from rollcast.agents.fused.programs.replay_update import ReplayUpdate
from rollcast.agents.fused.synced_optimizer import SyncedOptimizer
from rollcast.agents.learning.replay import Transitions


class ContinuousUpdate(ReplayUpdate, ABC):
    """`target` has the layout of the learner's flat buffer: the actor, and then the critics."""

    noise_draws = 0
    """How many arrays of standard normal noise, one for each action, an update takes."""

    def __init__(
        self,
        agent: Any,
        rank: Rank,
        size: int,
        actor_network: Network,
        critic_network: Network,
        optimizers: dict[str, SyncedOptimizer],
        target: np.ndarray,
    ) -> None:
        super().__init__(agent, rank, size)
        program = self.program
        split = self.split
        actor = optimizers["actor"].parameters
        critic = optimizers["critic"].parameters
        temperature = optimizers.get("temperature")
        self._optimizers = optimizers
        self._log_temperature = temperature.parameters if temperature else np.zeros(0, np.float32)
        self._targets = {
            "actor": target[: actor.size],
            "critic": target[actor.size :][: critic.size],
        }
        self._actor = DenseHead(program, split, actor_network, 0, actor, keeps_tape=True)
        self._critics = [
            DenseHead(program, split, critic_network, index, critic)
            for index in range(len(critic_network.heads))
        ]
        self._observation_size = actor_network.width
        self._action_size = critic_network.width - actor_network.width
        self.noise_shape = (self.noise_draws, size, self._action_size)
        self._actor_x = layer_input(program, split, actor_network.width)
        self._critic_x = layer_input(program, split, critic_network.width)
        self._action_features = slice(actor_network.width, critic_network.width)
        self._action = self._kept(self._action_size)
        self._noise = self._kept(self._action_size)
        self._log_prob = self._kept(1).part(0)
        self._values = [self._kept(1) for _ in self._critics]
        self._d_actions = [self._kept(self._action_size) for _ in self._critics]
        self._add_critic_step()
        self._add_actor_step()

    @abstractmethod
    def _next_action_calls(self) -> list[Call]:
        """Return the calls that turn the actor's input into the action to bootstrap from."""

    @abstractmethod
    def _add_actor_step(self) -> None:
        """Add the actor's gradient step, and the averaging of the targets."""

    def _numbers(self) -> dict[str, float]:
        return {"tau": self._agent.config.tau}

    def __call__(
        self, batches: Transitions, weight: np.ndarray, noise: np.ndarray, steps: int
    ) -> dict[str, tuple[float, int]]:
        draws = dict(zip(("next_noise", "noise"), noise.swapaxes(0, 1), strict=False))
        updates = self._fill_batches(batches, weight, **draws)
        actor = self._optimizers["actor"]
        actor_updates = actor.count
        count = self._optimizers["critic"].count
        config = self._agent.config
        rates = {"lr": config.scheduled("lr", steps), "actor_lr": config.scheduled(ACTOR_LR, steps)}
        totals = self.run(updates, count, config, **rates, **self._numbers())
        actor_updates = actor.count - actor_updates
        return {
            name: (total, updates if name == "train/critic_loss" else actor_updates)
            for name, total in totals.items()
        }

    def _kept(self, features: int) -> Copies:
        return self.program.scratch(features, self.split.block_rows, self.split.shards)

    def _read(self, name: str, x: Copies) -> Call:
        return self.gather(name, x.part(slice(self._observation_size)))

    def _value_calls(self, index: int, inputs: str, parameters: np.ndarray | None) -> list[Call]:
        """Return the calls that keep a critic's value of the actor's action."""
        critic = self._critics[index]
        return [
            self._read(inputs, self._critic_x),
            kernels.copy(self._action, self._critic_x.part(self._action_features)),
            *critic.forward(self._critic_x, parameters),
            kernels.copy(critic.output, self._values[index]),
        ]

    def _slope_calls(self, index: int) -> list[Call]:
        """Return the calls that keep that value, and its derivative for the action."""
        critic = self._critics[index]
        return [
            *self._value_calls(index, "inputs", None),
            kernels.set_to_one(critic.d_output.part(0)),
            *critic.backward_to_input(self._action_features, self._d_actions[index]),
        ]

    def _add_critic_step(self) -> None:
        program = self.program
        optimizer = self._optimizers["critic"]
        gradient = new_gradient(program, self.split, optimizer.parameters)
        critics = range(len(self._critics))
        acting = [self._read("next_inputs", self._actor_x), *self._next_action_calls()]
        program.add_phase(self.split, acting)
        target = self._targets["critic"]
        program.add_phase(
            self.split, *(self._value_calls(i, "next_inputs", target) for i in critics)
        )
        program.add_phase(self.split, *(self._critic_calls(i, gradient) for i in critics))
        self.add_step(gradient, optimizer)

    def _critic_calls(self, index: int, gradient: Copies) -> list[Call]:
        critic = self._critics[index]
        target = self.scratch(1).part(0)
        error = self.scratch(1)
        next_values = self._values[0].part(0), self._values[-1].part(0)
        bonus = self._log_prob, self._log_temperature
        totals = self.program.totals(self.split, "train/critic_loss")
        results = critic.d_output.part(0), error.part(0), totals
        return [
            self.gather("transition", self._transition),
            kernels.td_target(*next_values, *bonus, self._transition, target),
            self._read("inputs", self._critic_x),
            self.gather("action", self._critic_x.part(self._action_features)),
            *critic.forward(self._critic_x),
            kernels.critic_loss(critic.output.part(0), target, self._transition, *results),
            *([] if index else [self._keep_errors(error)]),
            *critic.backward(self._critic_x, gradient),
        ]

    def _add_average(self, name: str, period: int = 1) -> None:
        source = self._optimizers[name].parameters
        tau = self.program.number("tau")
        add_target_average(self.program, self._targets[name], source, tau, period)


class DDPGUpdate(ContinuousUpdate):
    def _actor_period(self) -> int:
        return 1

    def _next_action_calls(self) -> list[Call]:
        calls = self._actor.forward(self._actor_x, self._targets["actor"])
        return [*calls, kernels.squash(self._actor.output, self._action)]

    def _add_actor_step(self) -> None:
        period = self._actor_period()
        optimizer = self._optimizers["actor"]
        gradient = new_gradient(self.program, self.split, optimizer.parameters)
        totals = self.program.totals(self.split, "train/actor_loss")
        critic = self._values[0].part(0), self._d_actions[0]
        calls = [
            self._read("inputs", self._actor_x),
            *self._actor.forward(self._actor_x),
            kernels.squash(self._actor.output, self._action),
            *self._slope_calls(0),
            kernels.ddpg_actor_loss(self._action, *critic, self._actor.d_output, totals),
            *self._actor.backward(self._actor_x, gradient),
        ]
        self.program.add_phase(self.split, calls, period=period)
        self.add_step(gradient, optimizer, period, "actor_lr")
        self._add_average("actor", period)
        self._add_average("critic", period)


class TD3Update(DDPGUpdate):
    noise_draws = 1

    def _actor_period(self) -> int:
        return self._agent.config.policy_delay

    def _numbers(self) -> dict[str, float]:
        config = self._agent.config
        noise = {"target_noise": config.target_noise, "noise_clip": config.target_noise_clip}
        return super()._numbers() | noise

    def _next_action_calls(self) -> list[Call]:
        numbers = map(self.program.number, ("target_noise", "noise_clip"))
        return [
            *super()._next_action_calls(),
            self.gather("next_noise", self._noise),
            kernels.smooth(self._action, self._noise, *numbers),
        ]


class SACUpdate(ContinuousUpdate):
    noise_draws = 2

    def _numbers(self) -> dict[str, float]:
        wanted = self._agent.config.target_entropy
        target_entropy = -self._action_size if wanted is None else wanted
        return super()._numbers() | {"target_entropy": target_entropy}

    def _next_action_calls(self) -> list[Call]:
        return self._sample_calls("next_noise", self._kept(self._action_size))

    def _sample_calls(self, noise: str, d_log_std: Copies) -> list[Call]:
        results = self._action, self._log_prob, d_log_std
        sample = kernels.squashed_gaussian(
            self._actor.output, self._noise, *LOG_STD_RANGE, *results
        )
        return [*self._actor.forward(self._actor_x), self.gather(noise, self._noise), sample]

    def _add_actor_step(self) -> None:
        program = self.program
        split = self.split
        optimizer = self._optimizers["actor"]
        gradient = new_gradient(program, split, optimizer.parameters)
        d_log_temperature = new_gradient(program, split, self._log_temperature)
        d_log_std = self._kept(self._action_size)
        read = self._read("inputs", self._actor_x)
        values = [value.part(0) for value in self._values]
        loss = kernels.sac_actor_loss(
            *values,
            self._log_prob,
            self._log_temperature,
            program.number("target_entropy"),
            d_log_temperature,
            program.totals(split, "train/actor_loss", "train/ent_coef", "train/entropy_loss"),
        )
        sample = self._noise, d_log_std, self._action
        backward = kernels.sac_actor_gradient(
            *sample, *values, *self._d_actions, self._log_temperature, self._actor.d_output
        )
        self._add_average("critic")  # now, while the critics' step has left them in the cache
        program.add_phase(split, [read, *self._sample_calls("noise", d_log_std)])
        program.add_phase(split, self._slope_calls(0), self._slope_calls(1))
        program.add_phase(
            split, [read, loss, backward, *self._actor.backward(self._actor_x, gradient)]
        )
        self.add_step(gradient, optimizer, lr_name="actor_lr")
        if self._agent.config.learn_temperature:
            self.add_step(d_log_temperature, self._optimizers["temperature"], lr_name="actor_lr")
