"""The losses of PPO, DQN and SAC on two steps, against arithmetic that is written out."""

import math

import pytest
import torch
from gymnasium import spaces
from rollouts import alone
from torch import tensor

from rollcast.agents import DQN, PPO, SAC, Batch
from rollcast.agents.training.steps import Step
from rollcast.proto.description import Description

LINE = spaces.Box(-9, 9, (1,))


def logged(agent, parameters, batch, target=None):
    """Return the metrics of the second update, which is the compiled program's alone.

    The networks have no hidden layers, so each output is a weight times x, plus a bias.
    """
    trainer = agent.learner(alone()).trainer
    trainer.state()["parameters"][:] = parameters
    if target:
        trainer.state()["target"][:] = target
    step = Step("by hand", lambda _: trainer.minimize(Batch({}, **batch), trainer.losses))
    for _ in range(2):
        with trainer.round(0, {}):
            trainer.run([step], {})
            metrics = trainer.finish_round()
    return metrics


def make(agent_class, actions, **settings):
    config = agent_class.Config(name="", hidden=[], lr=1e-20, **settings)
    return agent_class(config, Description("", LINE, actions))


def test_ppo():
    agent = make(PPO, spaces.Discrete(2), clip=0.2, value_coef=0.5, entropy_coef=0.1)
    # The policy's probabilities are always 1/4 and 3/4, and the value is 2x + 1.
    parameters = [0, 0, 0, math.log(3), 2, 1]
    batch = {
        "observation": tensor([[1.0], [2.0]]),
        "action": tensor([1, 0]),
        "log_prob": tensor([0.5, 0.5]).log(),
        "advantage": tensor([2.0, 4.0]),
        "target": tensor([4.0, 2.0]),
    }
    # The ratios are 1.5, which is clipped to 1.2, and 0.5, which is not, as that would be a gain.
    gain = (1.2 * 2 + 0.5 * 4) / 2
    value_error = ((3 - 4) ** 2 + (5 - 2) ** 2) / 2
    entropy = math.log(4) / 4 + math.log(4 / 3) * 3 / 4
    metrics = logged(agent, parameters, batch)
    assert metrics["train/loss"] == pytest.approx(-gain + 0.5 * value_error - 0.1 * entropy, 1e-5)
    assert metrics["train/approx_kl"] == pytest.approx(-math.log(1.5 * 0.5) / 2, 1e-5)
    assert metrics["train/clip_fraction"] == 1


@pytest.mark.parametrize(("double", "next_value"), [(False, 6), (True, 2)])
def test_dqn(double, next_value):
    agent = make(DQN, spaces.Discrete(2), double=double)
    # The values are x and 3x, and the target network's are 3x and x.
    batch = {
        "observation": tensor([[1.0], [2.0]]),
        "action": tensor([0, 1]),
        "reward": tensor([3.0, 5.5]),
        "discount": tensor([0.5, 0.0]),
        "next_observation": tensor([[2.0], [7.0]]),
        "weight": tensor([0.5, 1.0]),
    }
    linear = (3 + 0.5 * next_value - 1) - 0.5  # an error beyond 1
    quadratic = (6 - 5.5) ** 2 / 2
    metrics = logged(agent, [1, 3, 0, 0], batch, target=[3, 1, 0, 0])
    assert metrics["train/loss"] == pytest.approx((0.5 * linear + quadratic) / 2, 1e-5)


def test_sac(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    agent = make(SAC, spaces.Box(-1, 1, (1,)))
    # The Gaussian has mean 0.25 and deviation 0.5, so with a draw of 1 the action is tanh(0.75).
    actor = [0, 0, 0.25, math.log(0.5)]
    critics = [1, 2, 0, 2, 1, 1]  # x + 2a, and 2x + a + 1
    targets = [1, 1, 0, 3, 0, 0]  # x + a, and 3x
    temperature = [math.log(0.2)]
    batch = {
        "observation": tensor([[1.0], [2.0]]),
        "action": tensor([[0.5], [-1.0]]),
        "reward": tensor([1.0, 3.0]),
        "discount": tensor([0.9, 0.0]),
        "next_observation": tensor([[2.0], [5.0]]),
        "weight": tensor([1.0, 1.0]),
    }
    action = math.tanh(0.75)
    entropy = 0.5 + math.log(0.5 * math.sqrt(2 * math.pi)) + math.log(1 - action**2)
    first = 1 + 0.9 * ((2 + action) + 0.2 * entropy)  # the first target network is the lower
    squared_errors = (2 - first) ** 2 + (0 - 3) ** 2 + (3.5 - first) ** 2 + (4 - 3) ** 2
    value = ((1 + 2 * action) + (2 + 2 * action)) / 2  # and so is the first critic
    metrics = logged(agent, actor + critics + temperature, batch, actor + targets + temperature)
    assert metrics["train/critic_loss"] == pytest.approx(squared_errors / 2, 1e-5)
    assert metrics["train/actor_loss"] == pytest.approx(-(value + 0.2 * entropy), 1e-5)
    assert metrics["train/temperature_loss"] == pytest.approx(math.log(0.2) * (entropy + 1), 1e-5)
