"""Recurrent agents: what they learn, that they run compiled, and what they refuse."""

import logging

import numpy as np
import pytest
import torch
from processes import ENVS
from rollouts import agent_for, alone, collect, recipe
from whole_updates import (
    CARTPOLE,
    PENDULUM,
    PPO,
    REPLAY,
    TRANSFORMER,
    Q,
    assert_same_learning,
    keyed_noise,
)

from rollcast.accel.devices import load_backend
from rollcast.agents import DQN
from rollcast.envserver.local.factory import describe
from rollcast.experiments import load_policy
from rollcast.runtime.errors import RollcastError

SHORT = {"recurrent_size": 4, "sequence_length": 4, "burn_in": 1}
GRU = SHORT | {"recurrent": "gru"}
MASKED = recipe("Recall", masked="observation")
COMPILED = {
    "ppo": (MASKED, PPO | TRANSFORMER | {"attention_layers": 2, "minibatch": 24}),
    "rainbow": (MASKED, Q | SHORT | {"recurrent": "lstm", "atoms": 5}),
    "sac": (MASKED, REPLAY | GRU | {"policy_keys": ["cue", "action_mask"], "sequence_length": 1}),
    "crossq": (PENDULUM, REPLAY | GRU | {"critic_hidden": [8], "policy_delay": 1, "burn_in": 0}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_learning_is_that_of_eager_torch(name, caplog):
    made, settings = COMPILED[name]
    agent = agent_for(made, name, **settings)
    learner = agent.learner(alone())
    policy = agent.policy(load_backend(), learner.weights())
    rollouts = collect(made, 3, agent.config.unroll, 3, policy=policy)
    with keyed_noise():
        eager = agent_for(made, name, **settings, fused=False).learner(alone())
        assert_same_learning(learner, eager, rollouts)
    assert not [x.message for x in caplog.records if x.levelno >= logging.WARNING]


FROM_REPLAY = "agent.warmup_steps=200 agent.updates_per_step=0.25 agent.minibatch=64 "
SEQUENCES = "agent.sequence_length=4 agent.burn_in=1 agent.recurrent="
LEARNERS = {
    "dqn": ("Recall", FROM_REPLAY + "agent.target_every=25 training.steps=2500", SEQUENCES + "gru"),
    "sac": (
        "RecallBySign",
        FROM_REPLAY + "agent.tau=0.05 agent.temperature=0.1 training.steps=2500",
        SEQUENCES + "lstm",
    ),
    "ppo": (
        "Recall",
        "agent.unroll=16 agent.minibatch=64 agent.entropy_coef=0.01 agent.epochs=4 "
        "training.steps=8000",
        "agent.recurrent=transformer agent.attention_window=4",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_only_an_agent_with_memory_recalls_the_cue(cli, name):
    task, settings, memory = LEARNERS[name]
    words = f"agent={name} environment.id={ENVS}:{task} environment.count=8 {settings}".split()
    words += ["agent.hidden=[32]", "agent.recurrent_size=16", "agent.lr=3e-3"]
    words += ["environment.kwargs.masked=info"] * (task == "Recall")
    assert cli.score(cli.train(*words, *memory.split()), 200) > 0.95
    assert cli.score(cli.train(*words), 200) < 0.62


@pytest.mark.slow
def test_a_loaded_policy_carries_its_state_in_predict_and_in_its_module(cli):
    words = "agent=rainbow agent.recurrent=gru agent.warmup_steps=999 training.steps=64"
    policy = load_policy(cli.train(*words.split()).path)
    observations = np.random.default_rng(0).normal(0, 1, (3, 2, 4)).astype("f4")
    state = memory = None
    for observation in observations:
        values = policy.values(observation, state)
        action, state = policy.predict(observation, state, deterministic=True)
        _, memory = policy.module(torch.from_numpy(observation), state=memory)
        assert action.tolist() == values.argmax(1).tolist()
        np.testing.assert_allclose(memory.detach(), state["state"], atol=1e-5)
    assert abs(policy.values(observation) - values).max() > 1e-4


class OwnLayers(DQN):
    def networks(self):
        return {"q": torch.nn.Linear(4, 2)}


class FreezesOne(DQN):
    def networks(self):
        return super().networks() | {"random": self.make_network(3).requires_grad_(False)}


@pytest.mark.parametrize(
    ("kind", "message"), [(OwnLayers, "no built-in network"), (FreezesOne, "froze the recurrent")]
)
def test_an_agent_whose_memory_could_not_work_is_refused(kind, message):
    agent = kind(kind.Config(name="mine", recurrent="gru"), describe(CARTPOLE))
    with pytest.raises(RollcastError, match=message):
        agent.recorded_acting()


def test_hindsight_is_refused(cli):
    run = cli.train("agent=dqn", "agent.recurrent=gru", "agent.hindsight=future", status=1)
    assert "leave out hindsight" in run.output
