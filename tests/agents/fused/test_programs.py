"""The programs of dense agents, against the NumPy learners that other networks and devices use."""

from dataclasses import replace

import numpy as np
import pytest
from rollouts import agent_for, collect, recipe

from rollcast.accel.devices import load_backend
from rollcast.agents import Rank
from rollcast.agents.common.interface import DivergedError
from rollcast.envserver.recipe import Recipe
from rollcast.learner.collective import SingleRank

ENVS = 5
CARTPOLE = Recipe("CartPole-v1")
PENDULUM = Recipe("Pendulum-v1")
MASKED = recipe("Recall", masked="observation")
ROUND = {"unroll": 61, "hidden": [21, 9], "entropy_coef": 0.1, "lr": 3e-3}
EPOCHS = ROUND | {"minibatch": 280, "epochs": 3}  # two shards, and then a batch that fills neither
REPLAY = {"unroll": 4, "warmup_steps": 8, "minibatch": 70, "hidden": [21, 9], "lr": 3e-3}
REPLAY |= {"buffer_size": 300, "updates_per_step": 0.3}
CASES = {
    "ppo": ("ppo", CARTPOLE, EPOCHS | {"clip": 0.01}),
    "ppo with truncations": ("ppo", recipe("Counter"), EPOCHS | {"activation": "relu"}),
    "ppo with masks": ("ppo", MASKED, EPOCHS),
    "ppo that stops early": ("ppo", CARTPOLE, EPOCHS | {"target_kl": 1e-4, "epochs": 9}),
    "ppo on a box": ("ppo", recipe("Match", space="box"), EPOCHS),
    "ppo on several choices": ("ppo", recipe("Match", space="multi_discrete"), EPOCHS),
    "ppo on bits": ("ppo", recipe("Match", space="multi_binary"), EPOCHS | {"bias": False}),
    "a2c in several blocks": ("a2c", PENDULUM, ROUND | {"unroll": 300, "max_grad_norm": None}),
    "impala": ("impala", CARTPOLE, ROUND | {"hidden": []}),
    "dqn": ("dqn", CARTPOLE, REPLAY | {"target_every": 4, "huber_delta": 0.5}),
    "dqn with masks": ("dqn", MASKED, REPLAY | {"double": True}),
    "apex": ("apex", CARTPOLE, REPLAY | {"target_every": 4}),
    "ddpg": ("ddpg", PENDULUM, REPLAY | {"tau": 0.1}),
    "td3": ("td3", recipe("Match", space="box"), REPLAY | {"tau": 0.1, "policy_delay": 4}),
    "sac": ("sac", recipe("Match", space="box"), REPLAY | {"tau": 0.1, "temperature": 0.5}),
    "sac with priorities": ("sac", PENDULUM, REPLAY | {"prioritized": True}),
}


class WithoutPrograms:
    """The CPU's backend, which learners then take for another device's."""

    def __getattr__(self, name):
        return getattr(load_backend(), name)


def learners_and_rounds(name, task, settings, *backends):
    agent = agent_for(task, name, **settings)
    learners = [agent.learner(Rank(backend, SingleRank(), 0, ENVS)) for backend in backends]
    policy = agent.policy(load_backend(), learners[0].weights())
    return learners, collect(task, ENVS, agent.config.unroll, 3, 1, policy)


def assert_learn_alike(fused, general, rollout, steps):
    expected = general.update([rollout], steps)
    assert fused.update([rollout], steps) == pytest.approx(
        expected, rel=1e-3, abs=2e-5, nan_ok=True
    )
    for key, array in general.state().items():
        scale = abs(array).max() if key.startswith("optimizer") else 0.1
        np.testing.assert_allclose(fused.state()[key], array, 1e-3, 2e-4 * scale, err_msg=key)
    return expected


@pytest.mark.parametrize("case", CASES)
def test_a_program_learns_what_numpy_does(case):
    (fused, general), rollouts = learners_and_rounds(
        *CASES[case], load_backend(), WithoutPrograms()
    )
    assert fused.update_path != general.update_path
    start = general.state()["parameters"].copy()
    for number, rollout in enumerate(rollouts):
        metrics = assert_learn_alike(fused, general, rollout, number * rollout.reward.size)
    assert abs(general.state()["parameters"] - start).max() > 2e-3
    if "stops early" in case:
        assert metrics["train/n_updates"] < 3 * 9


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("ppo", {"minibatch": 50, "epochs": 2, "value_coef": 2.0, "max_grad_norm": 0.01}),
        ("dqn", {"minibatch": 9, "target_every": 1, "double": True, "huber_delta": 0.1}),
        ("td3", {"policy_delay": 1, "target_noise": 1.0, "tau": 0.5}),
        ("sac", {"learn_temperature": False}),
    ],
)
def test_a_program_follows_settings_that_change_between_rounds(case, change):
    (fused, general), rollouts = learners_and_rounds(
        *CASES[case], load_backend(), WithoutPrograms()
    )
    assert_learn_alike(fused, general, rollouts[0], 0)
    fused.agent.config = fused.agent.config.model_copy(update=change)
    assert_learn_alike(fused, general, rollouts[1], rollouts[0].reward.size)


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("ppo", CARTPOLE, {"unroll": 256, "minibatch": 600, "epochs": 8}),
        ("reinforce", CARTPOLE, {"unroll": 256}),
        ("dqn", CARTPOLE, REPLAY | {"hidden": [128, 128], "updates_per_step": 2}),
        ("sac", PENDULUM, REPLAY | {"hidden": [64, 64], "minibatch": 256}),
    ],
    ids=["ppo", "reinforce", "dqn", "sac"],
)
def test_the_number_of_threads_changes_no_bit(name, task, settings):
    backends = [load_backend(threads=threads) for threads in (1, 2, 5)]
    learners, rollouts = learners_and_rounds(name, task, settings, *backends)
    for learner in learners:
        for number, rollout in enumerate(rollouts):
            metrics = learner.update([rollout], number * rollout.reward.size)
        assert metrics["train/n_updates"] > 0
        for key, array in learner.state().items():
            np.testing.assert_array_equal(array, learners[0].state()[key], err_msg=key)


@pytest.mark.parametrize("case", ["ppo", "dqn", "sac"])
def test_a_gradient_that_is_not_finite_is_never_applied(case):
    (learner,), rollouts = learners_and_rounds(*CASES[case], load_backend(threads=2))
    before = {key: array.copy() for key, array in learner.state().items()}
    with pytest.raises(DivergedError):
        learner.update([replace(rollouts[0], reward=rollouts[0].reward * np.nan)], 0)
    np.testing.assert_equal(learner.state(), before)
