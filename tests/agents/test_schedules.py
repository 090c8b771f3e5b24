"""Schedules of the learning rate, the clip range and the entropy bonus."""

import pytest
from configs import make_config
from rollouts import agent_for, play_and_learn, recipe

from rollcast.agents import PPO
from rollcast.experiments.config.overrides import parse
from rollcast.runtime.errors import RollcastError

POINTS = [[20, 0.5], [60, 0.1], [80, 0.3]]


@pytest.mark.parametrize("name", ["lr", "clip", "entropy_coef"])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.4] * 5),
        ("linear", [0.4, 0.3, 0.2, 0.1, 0]),
        ("cosine", [0.4, 0.2 + 0.02**0.5, 0.2, 0.2 - 0.02**0.5, 0]),
        (POINTS, [0.5, 0.45, 0.2, 0.25, 0.3]),
    ],
)
def test_a_schedule_gives_these_values(name, schedule, expected):
    config = PPO.Config(name="ppo", schedule_steps=100, **{name: 0.4, f"{name}_schedule": schedule})
    values = [config.scheduled(name, steps) for steps in (0, 25, 50, 75, 150)]
    assert values == pytest.approx(expected)


@pytest.mark.parametrize("fused", [True, False])
def test_an_update_uses_the_scheduled_values(fused):
    schedules = {"lr_schedule": POINTS, "clip_schedule": "linear", "schedule_steps": 100}
    schedules["entropy_coef_schedule"] = [[0, 0], [100, 4]]
    agent = agent_for(recipe("Counter"), unroll=16, epochs=1, fused=fused, **schedules)
    metrics = play_and_learn(agent, recipe("Counter"), steps=75)[1]
    assert metrics["train/learning_rate"] == pytest.approx(0.25)
    assert metrics["train/clip_range"] == pytest.approx(0.05)
    others = metrics["train/policy_gradient_loss"] + 0.5 * metrics["train/value_loss"]
    assert metrics["train/loss"] - others == pytest.approx(3 * metrics["train/entropy_loss"], 1e-3)


def test_points_are_typed_as_a_list_of_pairs():
    config = make_config(parse(["agent.lr_schedule=[[0,1e-3],[1e5,0]]"]))
    assert config.agent.lr_schedule == ((0, 1e-3), (100_000, 0))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("cosin", "constant, linear, cosine, or a list of"),
        ("[]", "a list of"),
        ("[0,1e-3]", "a list of"),
        ("[[0,-1]]", "nothing negative"),
        ("[[1e-3,0],[1e-4,500]]", "step, value"),
        ("[[5,1],[5,2]]", "later than the one before"),
    ],
)
def test_a_wrong_schedule_is_explained(typed, message):
    with pytest.raises(RollcastError, match=f"agent.lr_schedule.*{message}"):
        make_config(parse([f"agent.lr_schedule={typed}"]))
