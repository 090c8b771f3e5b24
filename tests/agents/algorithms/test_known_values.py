"""Each agent finds the best values of a small task, and does not once its update is broken."""

import numpy as np
import pytest
from bandit import greedy_reward
from delayed import BEST_VALUES, GAMMA, delayed, greedy_values, train
from rollouts import agent_for

REPLAY = {"unroll": 8, "warmup_steps": 128, "minibatch": 64, "lr": 1e-2, "schedule_steps": 1024}
REPLAY |= {"hidden": [16], "updates_per_step": 0.25, "lr_schedule": "linear", "buffer_size": 2000}
SOFT = REPLAY | {"tau": 0.1, "temperature": 0.01, "learn_temperature": False}
SOFT |= {"critic_warmup_steps": 384}
BOX = SOFT | {"hidden": [32], "critic_warmup_steps": 640, "schedule_steps": 1536, "noise_std": 1.0}
TD7 = REPLAY | {"critic_warmup_steps": 640, "schedule_steps": 1536, "noise_std": 1.0}
RAINBOW = REPLAY | {"target_every": 10, "min_return": -1, "max_return": 4, "atoms": 11, "n_step": 1}
PQN = {"unroll": 8, "minibatch": 32, "lr": 1e-2, "hidden": [16], "schedule_steps": 2048}
CASES = {
    "tqc": ("tqc", BOX | {"quantiles": 5, "dropped_quantiles": 1}),
    "crossq": ("crossq", BOX | {"critic_hidden": [32], "policy_delay": 1, "lr": 5e-3}),
    "td7": ("td7", TD7 | {"embedding_size": 16, "target_every": 10, "assessment_episodes": 0}),
    "discrete sac": ("sac", SOFT),
    "rainbow": ("rainbow", RAINBOW),
    "rainbow, not noisy": ("rainbow", RAINBOW | {"noisy": False, "double": False}),
    "rainbow, one value": ("rainbow", RAINBOW | {"distributional": False, "dueling": False}),
    "pqn": ("pqn", PQN | {"exploration_fraction": 0.5, "final_epsilon": 0.02}),
}


def solves(case, change=lambda agent_class: agent_class, seed=0):
    name, settings = CASES[case]
    task = delayed(continuous=name in ("tqc", "crossq", "td7"))
    agent = agent_for(task, name, gamma=GAMMA, **settings)
    agent = change(type(agent))(agent.config, agent.description)
    learner = train(agent, task, settings["schedule_steps"] // 128, seed)
    values = greedy_values(agent, learner)
    is_best = greedy_reward(agent, learner, task) == 1  # 2 in every second step
    return is_best and np.allclose(values, BEST_VALUES, atol=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_finds_the_best_values(case):
    assert solves(case)


def ignoring_terminations(agent_class):
    class Broken(agent_class):
        def rewards(self, nets, batch):
            batch.terminated = batch.terminated & False
            return batch.reward

        def targets(self, nets, rollout):
            return super().targets(nets, rollout.replace(terminated=rollout.terminated & False))

    return Broken


@pytest.mark.slow
@pytest.mark.parametrize("case", ["tqc", "crossq", "td7", "discrete sac", "rainbow", "pqn"])
def test_it_does_not_if_it_ignores_terminations(case):
    assert not solves(case, ignoring_terminations)
