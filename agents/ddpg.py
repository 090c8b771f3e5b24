"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.continuous import ContinuousAgent, ContinuousConfig, ContinuousLearner


def ddpg_actor_loss(value: np.ndarray) -> tuple[float, np.ndarray]:
    """Return minus the critic's mean value of the actor's actions, and the gradient of that."""
    return -float(value.sum()) / len(value), np.full_like(value, -1 / len(value))


class DDPG(ContinuousAgent[ContinuousConfig]):
    Config = ContinuousConfig
    critic_count = 1

    def learner(self, rank: Rank) -> Learner:
        return DDPGLearner(self, rank)


class DDPGLearner(ContinuousLearner):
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
