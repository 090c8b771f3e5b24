"""Sets in networks, normalisers and replay."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from rollouts import agent_for, alone, collect
from set_envs import crowd, pick
from torch_devices import DeviceBackend
from whole_updates import ENVS, assert_same_learning, keyed_noise, learn, learner_of

from rollcast.accel.devices import load_backend
from rollcast.agents.data.replay import Replay
from rollcast.agents.data.set_replay import SetReplay
from rollcast.agents.training.trained import trained_networks, trained_policy_module
from rollcast.proto.sets import without_padding
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.errors import RollcastError

SMALL = {"hidden": (8,), "set_width": 8, "set_layers": 1, "normalize_observations": True}
REPLAY = {"warmup_steps": 0, "minibatch": 8, "buffer_size": 80, "updates_per_step": 0.1}


def played(agent, recipe, rounds=1):
    policy = agent.policy(load_backend(), learner_of(agent).weights())
    options = StepOptions(max_set_size=agent.description.max_set_size)
    return collect(recipe, ENVS, agent.config.unroll, rounds, policy=policy, options=options)


def outputs(agent, state, leaves):
    nets = trained_networks(agent, state)
    observation = trained_policy_module(agent, nets, state).observe(list(map(torch.tensor, leaves)))
    with torch.no_grad():
        return nets["policy"](observation).probs.numpy(), nets["value"](observation).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "points_at"), [(crowd(), None), (pick(), "items")])
def test_neither_order_nor_padding_changes_a_result(recipe, points_at):
    agent = agent_for(recipe, points_at=points_at, max_set_size=5, fused=False, **SMALL)
    learner = learner_of(agent)
    (rollout,) = played(agent, recipe)
    learn(learner, [rollout])
    rng = np.random.default_rng(0)
    state = learner.state()
    state["parameters"] += rng.normal(0, 0.3, state["parameters"].shape).astype(np.float32)
    leaves = rollout.observations()
    probabilities, values = outputs(agent, state, leaves)
    assert np.isfinite(values).all() and values.std() > 0.01

    wider = agent_for(recipe, points_at=points_at, max_set_size=9, fused=False, **SMALL)
    changed = [leaf.copy() for leaf in leaves]
    for one in agent.description.sets:
        for leaf in one.elements:
            junk = np.nan if leaves[leaf].dtype.kind == "f" else 77
            shape = len(values), 1, 9, *leaves[leaf].shape[3:]
            changed[leaf] = np.full(shape, junk, leaves[leaf].dtype)
        for row, (length,) in enumerate(leaves[one.length]):
            order = rng.permutation(length)
            for leaf in one.elements:
                changed[leaf][row, 0, :length] = leaves[leaf][row, 0, order]
            if points_at:
                changed[0][row, 0, :length] = leaves[0][row, 0, order]  # the mask
                probabilities[row, :length] = probabilities[row, order]
                assert not probabilities[row, length:].any()
                assert not probabilities[row, changed[0][row, 0] == 0].any()
    found = outputs(wider, state, changed)
    np.testing.assert_allclose(found[0], probabilities, atol=1e-5)
    np.testing.assert_allclose(found[1], values, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("most", [0, 4])
def test_a_normalizer_counts_only_elements(most):
    recipe = crowd(most=most, alone=True)
    agent = agent_for(recipe, fused=False, **SMALL)
    learner = learner_of(agent)
    (rollout,) = played(agent, recipe)
    learn(learner, [rollout])
    acted_on = tuple(leaf[:-1] for leaf in rollout.frames)
    _, kinds, places = without_padding(agent.description.sets, acted_on)
    rows = np.hstack([kinds[:, None] == [1, 2, 3], places.astype(float)])
    expected = (
        [[len(rows)] * 5, rows.mean(0), rows.var(0)] if most else np.outer([0, 0, 1], [1] * 5)
    )
    np.testing.assert_allclose(learner.weights()["set_moments.0"], expected, rtol=1e-6)
    assert np.isfinite(learner.state()["parameters"]).all()


def growing(rollouts, sets):
    """Cut the first rollouts' sets short, so that the pools made for those must grow."""
    for most, rollout in enumerate(rollouts):
        frames, finals = list(rollout.frames), list(rollout.final_frames)
        for one in sets:
            frames[one.length] = frames[one.length].clip(0, most)
            finals[one.length] = finals[one.length].clip(0, most)
        yield replace(rollout, frames=tuple(frames), final_frames=tuple(finals))


@pytest.mark.slow
def test_replay_holds_what_a_padded_one_does_in_the_room_of_its_elements():
    agent = agent_for(crowd(), "dqn", max_set_size=100, fused=False)
    sets = agent.description.sets
    packed, padded = SetReplay(sets, 30, ENVS, 1), Replay(30, ENVS, 1)
    for number, rollout in enumerate(growing(played(agent, crowd(), 40), sets)):
        for replay in (packed, padded):
            replay.insert(rollout, np.arange(ENVS))
        if number == 20:
            saved = [packed.export(column) for column in range(ENVS)]
            packed = SetReplay(sets, 30, ENVS, 1)
            for column, own in enumerate(saved):
                packed.restore(column, own)
        for column in range(ENVS):
            ours, theirs = packed.export(column), padded.export(column)
            wanted = without_padding(sets, tuple(theirs[f"frames.{n}"] for n in range(7)))
            found = [ours.get(f"elements.{n}", ours[f"frames.{n}"]) for n in range(7)]
            np.testing.assert_equal(found, wanted)
    for pool in packed.pools.values():  # a set has 2 elements on average
        assert len(pool.elements) < 6 * 30 * ENVS + 100


CASES = {
    "ppo pointing": (pick(), "ppo", {"points_at": "items", "recurrent": "gru", "epochs": 1}),
    "dqn pointing": (pick(), "dqn", {"points_at": "items", "dueling": True, "n_step": 2, **REPLAY}),
    "sac": (crowd(continuous=True), "sac", {"max_set_size": 4, "prioritized": True, **REPLAY}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_compiled_learning_is_that_of_the_torch_definition(case, caplog):
    recipe, name, settings = CASES[case]
    agent, eager = (
        agent_for(recipe, name, unroll=4, fused=fused, **SMALL, **settings)
        for fused in (True, False)
    )
    rollouts = played(agent, recipe, 4)
    with keyed_noise():
        assert_same_learning(learner_of(agent), learner_of(eager), rollouts)
    assert "eager torch" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("backend", [load_backend, DeviceBackend], ids=["cpu", "device"])
def test_updates_follow_pools_that_move_and_grow(backend):
    settings = {"name": "dqn", "max_set_size": 4, **REPLAY, **SMALL, "set_layers": 0}
    agent, eager = (agent_for(crowd(alone=True), fused=x, **settings) for x in (True, False))
    rollouts = list(growing(played(eager, crowd(alone=True), 12), agent.description.sets))
    reference = learner_of(eager)
    reference.replay = reference._tensors._replay = Replay(80 // ENVS, ENVS, 1)
    reference._tensors._pools = {}
    assert_same_learning(learner_of(agent, backend()), reference, rollouts)


class Summing(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(5, 4)

    def forward(self, observation):
        things = observation["things"]
        rows = torch.cat([things["elements"]["kind"], things["elements"]["place"]], 2)
        self.last = rows, things["length"]
        return self.layer(rows.sum(1))


def test_a_network_of_your_own_gets_the_length_and_zeros_for_padding():
    agent = agent_for(crowd(), network=f"{__name__}:Summing", fused=False, **SMALL)
    learner = agent.learner(alone(ENVS))
    learn(learner, played(agent, crowd()))
    (own,) = [x for x in learner.trainer.nets["policy"].modules() if isinstance(x, Summing)]
    rows, length = own.last
    assert rows.any(2).sum(1).tolist() == length.tolist()


@pytest.mark.parametrize(
    ("recipe", "settings", "problem"),
    [
        (crowd(), {"points_at": "clock"}, "such Sequences are: others.0, things"),
        (crowd(continuous=True), {"points_at": "things"}, "needs Discrete actions"),
        (crowd(), {"points_at": "things", "policy_keys": ["clock"]}, "are: none"),
    ],
)
def test_pointing_at_what_cannot_be_chosen_is_refused(recipe, settings, problem):
    with pytest.raises(RollcastError, match=problem):
        agent_for(recipe, **settings)
