"""Compiled learning does what the agent's torch code says, over whole rounds, or is not used."""

import itertools
import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from rollouts import agent_for, collect
from torch_devices import DeviceBackend
from whole_updates import (
    CARTPOLE,
    PENDULUM,
    agent_of,
    assert_same_learning,
    each_case,
    fingerprint,
    keyed_noise,
    learn,
    learner_of,
    rollouts_of,
)

from rollcast.accel.cpu.backend import CpuBackend
from rollcast.accel.devices import load_backend
from rollcast.agents import PPO, Categorical
from rollcast.agents.common.interface import DivergedError
from rollcast.runtime.config import updated

on_each_device = pytest.mark.parametrize("backend", [load_backend, DeviceBackend])


@pytest.mark.slow
@each_case
def test_a_compiled_update_is_the_eager_one(case, caplog):
    compiled = learner_of(agent_of(case))
    eager = learner_of(agent_of(case, fused=False))
    assert compiled.update_path == "compiled for cpu"
    assert eager.update_path == "eager torch on cpu"
    with keyed_noise():
        assert_same_learning(compiled, eager, rollouts_of(case))
    assert not caplog.text


def test_later_rounds_run_none_of_the_agents_python():
    learner = learner_of(agent_of("ppo"))
    first, *others = rollouts_of("ppo")
    learn(learner, [first])
    with patch.object(PPO, "loss", None), patch.object(PPO, "targets", None):
        assert learn(learner, others, 24)[-1]["train/n_updates"] == 4 * 9


def test_a_patched_distribution_is_the_one_that_is_compiled():
    with patch.object(Categorical, "entropy", lambda self: 7 + 0 * self.logits.sum(1)):
        history = learn(learner_of(agent_of("ppo")), rollouts_of("ppo", 2))
    assert history[-1]["train/entropy_loss"] == pytest.approx(-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("ppo", CARTPOLE, {"unroll": 256, "minibatch": 600, "epochs": 8}),
        ("reinforce", CARTPOLE, {"unroll": 256}),
        ("dqn", CARTPOLE, {"hidden": [128, 128], "minibatch": 70, "warmup_steps": 8}),
        ("sac", PENDULUM, {"hidden": [64, 64], "minibatch": 256, "warmup_steps": 8}),
    ],
    ids=["ppo", "reinforce", "dqn", "sac"],
)
def test_the_number_of_threads_changes_no_bit(name, task, settings):
    agent = agent_for(task, name, **settings)
    learners = [learner_of(agent, load_backend(threads=threads)) for threads in (1, 2, 5)]
    policy = agent.policy(load_backend(), learners[0].weights())
    rollouts = collect(task, 3, agent.config.unroll, 3, 1, policy)
    for learner in learners:
        assert learn(learner, rollouts)[-1]["train/n_updates"] > 0
        assert fingerprint(learner) == fingerprint(learners[0])


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("ppo", {"epochs": 2, "value_coef": 50.0, "max_grad_norm": None}),
        ("dqn", {"target_every": 1, "double": True, "huber_delta": 0.1}),
        ("td3", {"policy_delay": 1, "target_noise": 0.0, "tau": 0.5}),
        ("sac", {"learn_temperature": False}),
    ],
)
def test_a_changed_setting_reaches_a_compiled_update(case, change, backend):
    learners = learner_of(agent_of(case), backend()), learner_of(agent_of(case, fused=False))
    rollouts = rollouts_of(case)
    for learner in learners:
        with keyed_noise():
            learn(learner, rollouts[:2])
            learner.agent.config = updated(learner.agent.config, **change)
            learn(learner, rollouts[2:], 2 * rollouts[0].reward.size)
    np.testing.assert_allclose(*(x.state()["parameters"] for x in learners), atol=2e-5)


def test_a_changed_rate_compiles_nothing_again():
    learner = learner_of(agent_of("ppo"))
    first, second = rollouts_of("ppo", 2)
    learn(learner, [first])
    before = learner.state()["parameters"].copy()
    learner.agent.config = updated(learner.agent.config, lr=1e-9)
    with patch.object(PPO, "loss", None):
        learn(learner, [second], 24)
    assert 0 < abs(learner.state()["parameters"] - before).max() < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo", "dqn", "sac"])
@pytest.mark.parametrize("good_rounds", [0, 2])
def test_a_gradient_that_is_not_finite_is_never_applied(case, good_rounds):
    learner = learner_of(agent_of(case), load_backend(threads=2))
    rollouts = rollouts_of(case)
    learn(learner, rollouts[:good_rounds])
    before = learner.state()["parameters"].copy()
    if case != "ppo":
        learner.replay.rings()["reward"][:] = np.nan
    with pytest.raises(DivergedError):
        learner.update([replace(rollouts[2], reward=rollouts[2].reward * np.nan)], 24)
    np.testing.assert_equal(learner.state()["parameters"], before)


def test_a_program_that_disagrees_with_torch_is_not_trusted(caplog):
    backend = CpuBackend(1)
    backend.run = lambda programs, first=0: None
    rollouts = rollouts_of("ppo")
    assert_same_learning(
        learner_of(agent_of("ppo"), backend), learner_of(agent_of("ppo", fused=False)), rollouts
    )
    assert "gave other results when compiled" in caplog.text


class ReadsAValue(PPO):
    def loss(self, nets, batch):
        loss = super().loss(nets, batch)
        return loss / (1 + abs(loss.item()))


class SelectsRows(PPO):
    def loss(self, nets, batch):
        good = nets["value"](batch.observation)[batch.advantage > 0]
        return super().loss(nets, batch) + good.sum()


class CountsItsCalls(PPO):
    calls = 0

    def loss(self, nets, batch):
        self.calls += 1
        extra = nets["value"](batch.observation).mean() if self.calls % 7 == 0 else 0
        return super().loss(nets, batch) + extra


class CountsInADict(PPO):
    def loss(self, nets, batch):
        counts = vars(self).setdefault("counts", {"calls": 0})
        counts["calls"] += 1
        return super().loss(nets, batch) * (5 if counts["calls"] % 7 == 0 else 1)


class CountsInAModule(PPO):
    def loss(self, nets, batch):
        nets["value"].calls = getattr(nets["value"], "calls", 0) + 1
        return super().loss(nets, batch) * (5 if nets["value"].calls % 7 == 0 else 1)


class DrawsInPython(PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) * (5 if random.random() < 0 else 1)


class AnnealsInPython(PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) + self.steps / 10 * nets["value"](batch.observation).mean()


class KeepsATensorForEachRound(PPO):
    def targets(self, nets, rollout):
        self.kept = (*getattr(self, "kept", ()), rollout.value.mean())
        return super().targets(nets, rollout)

    def loss(self, nets, batch):
        return super().loss(nets, batch) + self.kept[-1] * nets["value"](batch.observation).mean()


CALLS = {"loss": 0}


class CountsInAGlobal(PPO):
    def loss(self, nets, batch):
        CALLS[id(self)] = CALLS.get(id(self), 0) + 1
        return super().loss(nets, batch) * (5 if CALLS[id(self)] % 7 == 0 else 1)


class UsesNumPy(PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) * float(batch.reward.numpy().std() + 1)


class UsesAnOddOperation(PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) * torch.special.zeta(2 + batch.reward, 3).mean()


def line_of(agent_class, offset):
    return f"{__file__}:{agent_class.loss.__code__.co_firstlineno + offset}"


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize(
    ("agent_class", "line", "reason"),
    [
        (ReadsAValue, 2, "reads a tensor's values"),
        (SelectsRows, 1, "reads a tensor's values (index)"),
        (UsesNumPy, 1, "reads a tensor's values (numpy)"),
        (CountsItsCalls, 1, "changes CountsItsCalls.calls in Python"),
        (CountsInADict, 2, "changes CountsInADict.counts in Python"),
        (CountsInAModule, 1, "changes ValueNetwork.calls in Python"),
        (CountsInAGlobal, 1, "changes CALLS in Python"),
        (DrawsInPython, 1, "draws from `random`"),
        (AnnealsInPython, 1, "reads self.steps, which keeps changing. Use the tensor self.sched"),
        (KeepsATensorForEachRound, None, "KeepsATensorForEachRound.kept"),
    ],
)
def test_a_loss_that_a_recording_would_get_wrong_runs_eagerly(
    agent_class, line, reason, backend, caplog
):
    learner = learner_of(agent_of("ppo", agent_class), backend())
    eager = learner_of(agent_of("ppo", agent_class, fused=False))
    assert_same_learning(learner, eager, rollouts_of("ppo", rounds=5), 1e-3)
    assert "runs in eager torch" in caplog.text
    assert (f"{line_of(agent_class, line)} {reason}" if line else reason) in caplog.text


def test_an_operation_that_does_not_compile_is_named(caplog):
    learner = learner_of(agent_of("ppo", UsesAnOddOperation))
    eager = learner_of(agent_of("ppo", UsesAnOddOperation, fused=False))
    assert_same_learning(learner, eager, rollouts_of("ppo"), 1e-3)
    assert caplog.text.count("runs in eager torch") == 1
    assert f"{line_of(UsesAnOddOperation, 1)} uses " in caplog.text


@pytest.mark.slow
def test_state_that_cannot_be_seen_shows_in_a_second_recording(caplog):
    class Ticking(PPO):
        ticks = itertools.count(1)

        def loss(self, nets, batch):
            self.log("tick", next(self.ticks))
            return super().loss(nets, batch)

    history = learn(learner_of(agent_of("ppo", Ticking)), rollouts_of("ppo"))
    assert history[-1]["tick"] == history[-2]["tick"] + 9
    assert "does other work from call to call" in caplog.text


@pytest.mark.slow
def test_a_value_that_is_changed_between_rounds_is_followed():
    class Weighted(PPO):
        weight = 1.0

        def loss(self, nets, batch):
            self.log("weight", self.weight)
            return super().loss(nets, batch)

    learner = learner_of(agent_of("ppo", Weighted))
    for number, rollout in enumerate(rollouts_of("ppo", 5)):
        learner.agent.weight = float(number)
        assert learner.update([rollout], 24 * number)["weight"] == number
