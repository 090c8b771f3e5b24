"""What a GPU would run: on `meta` for round trips to the host, and on `cpu` for the numbers."""

import pytest
import torch
from torch_devices import DeviceBackend
from whole_updates import (
    CASES,
    ENVS,
    agent_of,
    assert_same_learning,
    fingerprint,
    learn,
    learner_of,
    rollouts_of,
)

from rollcast.agents import PPO


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_only_a_rounds_metrics_come_back_from_the_device(case):
    backend = DeviceBackend("meta")
    learner = learner_of(agent_of(case), backend)
    history = learn(learner, rollouts_of(case, rounds=3))
    # REINFORCE also fetches the rewards, to keep them until their episodes end.
    assert backend.device.downloads == len(history) * (2 if case == "reinforce" else 1)


def test_the_meta_device_finds_a_round_trip():
    class Branching(PPO):
        def loss(self, nets, batch):
            loss = super().loss(nets, batch)
            return loss if loss > 0 else 2 * loss

    learner = learner_of(agent_of("ppo", Branching), DeviceBackend("meta"))
    with pytest.raises(RuntimeError, match="meta"):
        learn(learner, rollouts_of("ppo", rounds=1))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_graphs_and_replay_on_the_device_learn_what_eager_torch_does(case):
    backend = DeviceBackend()
    learner = learner_of(agent_of(case), backend)
    rollouts = rollouts_of(case, rounds=5)
    assert_same_learning(learner, learner_of(agent_of(case, fused=False)), rollouts, 1e-3)
    if case != "reinforce":
        assert backend.device.capturer.replays > backend.device.capturer.captures > 0


@pytest.mark.slow
@pytest.mark.parametrize("case", ["apex", "sac", "ppo lstm", "crossq", "rainbow"])
def test_a_learner_on_the_device_resumes_exactly(case):
    rollouts = rollouts_of(case, rounds=4)
    whole = learner_of(agent_of(case), DeviceBackend())
    learn(whole, rollouts[:2])
    steps = 2 * rollouts[0].reward.size
    resumed = learner_of(agent_of(case), DeviceBackend())
    resumed.restore(whole.state(), steps)
    for column in range(ENVS):
        resumed.restore_experience(column, whole.experience(column))
    for learner in (whole, resumed):
        learn(learner, rollouts[2:], steps)
    assert fingerprint(resumed) == fingerprint(whole)


def test_replay_that_does_not_fit_stays_on_the_host(caplog):
    learner = learner_of(agent_of("apex"), DeviceBackend(memory=100))
    assert "not captured as a CUDA graph, since its replay is on the host" in caplog.text
    assert_same_learning(learner, learner_of(agent_of("apex", fused=False)), rollouts_of("apex"))


def test_a_failed_capture_falls_back(caplog):
    backend = DeviceBackend()
    learner = learner_of(agent_of("ppo"), backend)

    def fail(work):
        learner.trainer.log("train/loss", torch.nan)
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    backend.device.capturer.capture = fail
    assert_same_learning(learner, learner_of(agent_of("ppo", fused=False)), rollouts_of("ppo"))
    assert "its capture failed: operation not permitted when stream is capturing." in caplog.text


@pytest.mark.parametrize("backend", [None, DeviceBackend()], ids=["cpu", "device"])
def test_a_gradient_that_is_not_finite_stops_training_before_it_is_applied(backend):
    class Poisoned(PPO):
        def rewards(self, nets, batch):
            return batch.reward * (torch.nan if self.steps else 1)

    learner = learner_of(agent_of("ppo", Poisoned), backend)
    first, second = rollouts_of("ppo", rounds=2)
    learner.update([first], 0)
    before = fingerprint(learner)
    with pytest.raises(Exception, match="A gradient was not finite"):
        learner.update([second], 24)
    assert fingerprint(learner) == before
