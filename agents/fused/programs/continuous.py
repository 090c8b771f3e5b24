"""The programs of DDPG, TD3 and SAC: a step of the critics, one of the actor, and the targets."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rollcast.accel.cpu.programs.kernel import Call
from rollcast.accel.cpu.programs.layers import DenseHead, layer_input
from rollcast.accel.cpu.programs.steps import add_target_average, new_gradient
from rollcast.accel.network import Network
from rollcast.agents.common.interface import Rank
from rollcast.agents.fused.distributions import LOG_STD_RANGE
from rollcast.agents.fused.programs import continuous_kernels as kernels
from rollcast.agents.fused.programs.replay_update import ReplayUpdate
from rollcast.agents.fused.synced_optimizer import SyncedOptimizer
from rollcast.agents.learning.replay import Batch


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
        self._optimizers = optimizers
        actor = optimizers["actor"].parameters
        critic = optimizers["critic"].parameters
        self._targets = {
            "actor": target[: actor.size],
            "critic": target[actor.size :][: critic.size],
        }
        self._actor = DenseHead(program, split, actor_network, 0, actor)
        self._critics = [
            DenseHead(program, split, critic_network, index, critic)
            for index in range(len(critic_network.heads))
        ]
        self._actor_x = layer_input(program, split, actor_network.width)
        self._critic_x = layer_input(program, split, critic_network.width)
        self._action_features = slice(actor_network.width, critic_network.width)
        self._action_size = critic_network.width - actor_network.width
        self._action = self._critic_x.part(self._action_features)
        self.noise_shape = (self.noise_draws, size, self._action_size)
        self._noise = self.scratch(self._action_size)
        self._log_prob = self.scratch(1).part(0)
        temperature = optimizers.get("temperature")
        self._log_temperature = temperature.parameters if temperature else np.zeros(0, np.float32)
        self._add_critic_step()
        self._add_actor_step()

    @abstractmethod
    def _next_action_calls(self) -> list[Call]:
        """Return the calls that put the action to bootstrap from into the critics' input."""

    @abstractmethod
    def _add_actor_step(self) -> None:
        """Add the actor's gradient step, and the averaging of the targets."""

    def _numbers(self) -> dict[str, float]:
        return {"tau": self._agent.config.tau}

    def __call__(
        self, batches: Batch, weight: np.ndarray, noise: np.ndarray, lr: float
    ) -> dict[str, tuple[float, int]]:
        draws = dict(zip(("next_noise", "noise"), noise.swapaxes(0, 1), strict=False))
        updates = self._fill_batches(batches, weight, **draws)
        actor = self._optimizers["actor"]
        actor_updates = actor.count
        count = self._optimizers["critic"].count
        totals = self.run(updates, count, self._agent.config, lr=lr, **self._numbers())
        actor_updates = actor.count - actor_updates
        return {
            name: (total, updates if name == "train/critic_loss" else actor_updates)
            for name, total in totals.items()
        }

    def _read(self, name: str) -> list[Call]:
        """Return the calls that put observations into the actor's input and the critics'."""
        features = slice(self._action_features.start)
        return [self.gather(name, x.part(features)) for x in (self._actor_x, self._critic_x)]

    def _add_critic_step(self) -> None:
        optimizer = self._optimizers["critic"]
        gradient = new_gradient(self.program, self.split, optimizer.parameters)
        totals = self.program.totals(self.split, "train/critic_loss")
        target = self.scratch(1).part(0)
        error = self.scratch(1)
        values = [critic.output.part(0) for critic in self._critics]
        calls = [*self._read("next_inputs"), *self._next_action_calls()]
        for critic in self._critics:
            calls += critic.forward(self._critic_x, self._targets["critic"])
        bonus = self._log_prob, self._log_temperature
        calls += [
            self.gather("transition", self._transition),
            kernels.td_target(values[0], values[-1], *bonus, self._transition, target),
            self._read("inputs")[1],
            self.gather("action", self._action),
        ]
        for critic, value in zip(self._critics, values, strict=True):
            results = critic.d_output.part(0), error.part(0), totals
            calls += critic.forward(self._critic_x)
            calls.append(kernels.critic_loss(value, target, self._transition, *results))
            if critic is self._critics[0]:
                calls.append(self._keep_errors(error))
            calls += critic.backward(self._critic_x, gradient)
        self.program.add_phase(self.split, calls)
        self.add_step(gradient, optimizer)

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
        critic = self._critics[0]
        d_action = self.scratch(self._action_size)
        calls = [
            *self._read("inputs"),
            *self._actor.forward(self._actor_x),
            kernels.squash(self._actor.output, self._action),
            *critic.forward(self._critic_x),
            kernels.ddpg_actor_loss(critic.output.part(0), critic.d_output.part(0), totals),
            *critic.backward_to_input(self._action_features, d_action),
            kernels.squash_backward(self._action, d_action, self._actor.d_output),
            *self._actor.backward(self._actor_x, gradient),
        ]
        self.program.add_phase(self.split, calls, period=period)
        self.add_step(gradient, optimizer, period)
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
        return self._sample_calls("next_noise")

    def _sample_calls(self, noise: str) -> list[Call]:
        sample = kernels.squashed_gaussian(
            self._actor.output, self._noise, self._action, self._log_prob, *LOG_STD_RANGE
        )
        return [*self._actor.forward(self._actor_x), self.gather(noise, self._noise), sample]

    def _add_actor_step(self) -> None:
        program = self.program
        optimizer = self._optimizers["actor"]
        gradient = new_gradient(program, self.split, optimizer.parameters)
        d_log_temperature = new_gradient(program, self.split, self._log_temperature)
        d_actions = [self.scratch(self._action_size) for _ in self._critics]
        calls = [*self._read("inputs"), *self._sample_calls("noise")]
        for critic in self._critics:
            calls += critic.forward(self._critic_x)
        calls.append(
            kernels.sac_actor_loss(
                *(critic.output.part(0) for critic in self._critics),
                self._log_prob,
                self._log_temperature,
                program.number("target_entropy"),
                *(critic.d_output.part(0) for critic in self._critics),
                d_log_temperature,
                program.totals(
                    self.split, "train/actor_loss", "train/ent_coef", "train/entropy_loss"
                ),
            )
        )
        for critic, d_action in zip(self._critics[::-1], d_actions, strict=True):
            calls += critic.backward_to_input(self._action_features, d_action)
        sample = self._actor.output, self._noise, self._action
        calls.append(
            kernels.squashed_gaussian_backward(
                *sample, *d_actions, self._log_temperature, self._actor.d_output, *LOG_STD_RANGE
            )
        )
        calls += self._actor.backward(self._actor_x, gradient)
        self._add_average("critic")  # now, while the critics' step has left them in the cache
        program.add_phase(self.split, calls)
        self.add_step(gradient, optimizer)
        if self._agent.config.learn_temperature:
            self.add_step(d_log_temperature, self._optimizers["temperature"])
