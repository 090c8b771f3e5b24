"""The configured optimisers against torch's, the `optimizer` hook, rates, and `info_keys`."""

import numpy as np
import pytest
import torch
from whole_updates import (
    agent_of,
    assert_same_learning,
    fingerprint,
    keyed_noise,
    learn,
    learner_of,
    rollouts_of,
)

from rollcast.agents import PPO, SAC
from rollcast.runtime.errors import RollcastError


def using(kind, parent=PPO, **options):
    def optimizer(self, name, parameters):
        return kind(parameters, lr=self.config.lr, **options)

    return type("Own", (parent,), {"optimizer": optimizer})


def final_parameters(agent, case="ppo"):
    learner = learner_of(agent)
    learn(learner, rollouts_of(case))
    return learner.state()["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "kind", "decay"),
    [
        ({"optimizer": "adam", "weight_decay": 0.3}, torch.optim.Adam, 0.3),
        ({"optimizer": "adamw"}, torch.optim.AdamW, 0.01),
        ({"optimizer": "adamw", "weight_decay": 2.0}, torch.optim.AdamW, 2.0),
        ({"optimizer": "rmsprop", "lr": 1e-4}, torch.optim.RMSprop, 0),
    ],
)
def test_a_configured_optimiser_is_torchs(settings, kind, decay):
    theirs = agent_of("ppo", using(kind, eps=1e-5, weight_decay=decay), fused=False, **settings)
    found = final_parameters(agent_of("ppo", **settings))
    np.testing.assert_allclose(found, final_parameters(theirs), atol=2e-5)


class CountsInPython(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                parameter.sub_(parameter.grad * group["lr"] / state["step"] ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "agent_class", "compiles"),
    [
        ("ppo", using(torch.optim.SGD, momentum=0.9, nesterov=True), True),
        ("ppo kl limit", using(torch.optim.AdamW, betas=(0.8, 0.9), amsgrad=True), True),
        ("ppo", using(torch.optim.NAdam), True),
        ("sac", using(torch.optim.Adam, SAC), True),
        ("ppo", using(torch.optim.RAdam), False),
        ("ppo", using(CountsInPython), False),
    ],
    ids=["sgd", "adamw", "nadam", "sac", "radam", "counts in python"],
)
def test_an_agents_own_optimiser_learns_as_in_torch_and_resumes(
    case, agent_class, compiles, caplog
):
    learner = learner_of(agent_of(case, agent_class))
    rollouts = rollouts_of(case)
    with keyed_noise():
        assert_same_learning(
            learner, learner_of(agent_of(case, agent_class, fused=False)), rollouts
        )
    assert ("eager torch" not in caplog.text) == compiles
    resumed = learner_of(agent_of(case, agent_class))
    resumed.restore(learner.state(), 96)
    for column in range(3):
        resumed.restore_experience(column, learner.experience(column))
    for each in (learner, resumed):
        learn(each, rollouts[:1], 96)
    assert fingerprint(resumed) == fingerprint(learner)


def test_the_hook_gets_each_losss_name_and_parameters():
    sizes = {}

    class Mine(SAC):
        def optimizer(self, name, parameters):
            sizes[name] = sum(x.numel() for x in parameters)
            return super().optimizer(name, parameters)

    state = learner_of(agent_of("sac", Mine)).state()
    assert sizes == {
        x: len(state[f"optimizer.{x}.mean"]) for x in ("critic", "actor", "temperature")
    }


def test_a_network_has_a_rate_of_its_own():
    once = {"epochs": 1, "minibatch": None, "optimizer_epsilon": 1e-12}
    learner = learner_of(agent_of("ppo", network_lr={"value": 0.05}, **once))
    before = learner.state()["parameters"].copy()
    learn(learner, rollouts_of("ppo", 1), steps=100)  # where the schedule is at a half
    moved = abs(learner.state()["parameters"] - before)  # Adam's first step is its rate
    policy_size = len(learner.weights()["parameters"])
    assert np.median(moved[:policy_size]) == pytest.approx(3e-3 / 2, rel=0.01)
    assert np.median(moved[policy_size:]) == pytest.approx(0.05 / 2, rel=0.01)
    with pytest.raises(RollcastError, match=r"network_lr has 'critic'.* policy, value"):
        learner_of(agent_of("ppo", network_lr={"critic": 0.1}))


@pytest.mark.slow
@pytest.mark.parametrize(("kl", "factor"), [(0.004, 1.5), (0.01, 1), (0.021, 1 / 1.5), (0, 1)])
def test_the_adaptive_rate_follows_the_kl_at_each_minibatch(kl, factor):
    class Steady(PPO):
        def adapt_rate(self, measured):
            super().adapt_rate(0 * measured + kl)

    settings = {"lr_schedule": "adaptive", "target_kl": 0.01, "lr": 5e-4, "epochs": 1}
    learner = learner_of(agent_of("ppo", Steady, **settings))
    rates = [x["train/learning_rate"] for x in learn(learner, rollouts_of("ppo"))]
    expected = np.clip(5e-4 * factor ** np.array([3.0, 6, 9, 12]), 1e-5, 1e-2)
    np.testing.assert_allclose(rates, expected, rtol=1e-5)
    assert learner.state()["optimizer.lr"] == pytest.approx(expected[-1], rel=1e-5)


def test_the_adaptive_rate_needs_a_kl():
    with pytest.raises(ValueError, match="follows target_kl"):
        agent_of("ppo", lr_schedule="adaptive")
    own = type("Own", (PPO,), {"loss": lambda s, nets, b: nets["value"](b.observation).mean()})
    with pytest.raises(RollcastError, match=r"Call self\.adapt_rate"):
        final_parameters(agent_of("ppo", own, lr_schedule="adaptive", target_kl=0.01))
