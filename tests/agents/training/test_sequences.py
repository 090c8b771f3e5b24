"""Sequences from replay and the recurrent cores, against slow references that go step by step."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_episodes import RandomEpisodes
from rollouts import agent_for, alone, collect
from torch.nn.functional import layer_norm
from torch_devices import DeviceBackend, SeparateDevice

from rollcast.accel.devices import load_backend
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.common.observation import ObservationContext, context_of, with_context
from rollcast.agents.data.replay import Replay
from rollcast.agents.networks.cores import Transformer
from rollcast.agents.training.tensor_replay import TensorReplay
from rollcast.envserver.recipe import Recipe

CORES = {
    "gru": {"recurrent": "gru"},
    "lstm": {"recurrent": "lstm"},
    "transformer": {"recurrent": "transformer", "attention_window": 4, "attention_layers": 2},
}


def with_flags(leaves, state, first):
    return with_context(leaves[0], ObservationContext(state=state, first=first))


def assert_follows_on(observation, number, source, episode, steps):
    """One sequence has these steps' frames, and a core would reach them only through their past."""
    context = context_of(observation)
    count = len(context.state)
    frames = observation.unflatten(0, (count, -1))[number].tolist()
    assert frames == [source.stacked(episode, t) for t in steps]
    assert context.steps[number].tolist() == [t - steps[0] for t in steps]
    first = context.first.view(count, -1)[number, : steps[-1] - steps[0] + 1].tolist()
    assert first == [t == 0 for t in range(steps[0], steps[-1] + 1)]
    if steps[0] == 0:
        return
    seen, flags = [], []
    if context.burn_in is not None:
        seen = context.burn_in.unflatten(0, (count, -1))[number].tolist()
        flags = context_of(context.burn_in).first.view(count, -1)[number].tolist()
    start = max(0, steps[0] - len(seen))
    kept = slice(len(seen) - (steps[0] - start), None)
    assert seen[kept] == [source.stacked(episode, t) for t in range(start, steps[0])]
    assert flags[kept] == [t == 0 for t in range(start, steps[0])]
    if start:
        assert context.state[number].item() == episode["frames"][start]


@settings(max_examples=40, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    stack=st.integers(1, 3),
    unroll=st.integers(1, 4),
    spare_rows=st.integers(0, 10),
    n=st.integers(1, 3),
    length=st.integers(1, 6),
    burn_in=st.integers(0, 3),
    on_device=st.booleans(),
)
def test_every_sequence_is_a_stretch_of_one_episode_and_every_step_is_equally_likely(
    seed, stack, unroll, spare_rows, n, length, burn_in, on_device
):
    """Episodes here end, are truncated, are cut by faults, and run past the ring's write point."""
    replay = Replay(
        Replay.min_rows(unroll, stack, burn_in) + spare_rows, 2, stack, None, (), 1, burn_in
    )
    source = RandomEpisodes(seed, 2, stack)
    device = SeparateDevice("cpu", 0) if on_device else TorchDevice()
    trainer = SimpleNamespace(device=device, preprocess=with_flags)
    tensors = TensorReplay(replay, trainer, stack, on_device, DeviceBackend(), length)
    held = {}
    for turn in range(20):
        rollout = source.rollout(unroll)
        state = rollout.frames[0][stack - 1 : -1, :, None]  # each is its frame's number
        slots, emptied = replay.insert(
            replace(rollout, recorded=rollout.recorded | {"state": state}), np.arange(2)
        )
        fresh = dict(zip(slots.ravel(), rollout.recorded["action"].ravel(), strict=True))
        assert not fresh.keys() & set(emptied)
        held = {slot: action for slot, action in (held | fresh).items() if slot not in emptied}
        tensors.mark_changed(slots, emptied)
        tensors.refresh()
        if turn % 6 != 1:
            continue
        draws = [(slot, place) for slot in held for place in range(length)]
        rows = tensors.sequences(*torch.tensor(draws).T)
        assert Counter(rows.tolist()) == dict.fromkeys(held, length**2)

        batch = tensors.read(rows, n, 0.5, lambda steps: steps.reward)
        actions, rewards = (x.view(-1, length).tolist() for x in (batch.action, batch.reward))
        for number, (slot, place) in enumerate(draws):
            episode, middle = source.steps[held[slot]]
            own = {source.steps[x][1] for x in held.values() if source.steps[x][0] is episode}
            assert all(source.steps[x][0] is episode for x in actions[number])
            steps = [source.steps[x][1] for x in actions[number]]
            assert steps == sorted(steps)
            assert set(steps) == own & set(range(middle - place, middle - place + length))
            ahead = [episode["rewards"][t : t + n] for t in steps]
            assert rewards[number] == [sum(0.5**k * r for k, r in enumerate(x)) for x in ahead]
            ends = [t + len(x) for t, x in zip(steps, ahead, strict=True)]
            assert_follows_on(batch.observation, number, source, episode, steps)
            assert_follows_on(batch.next_observation, number, source, episode, ends)


def shaken(name, made, **more):
    """Return an agent with weights far from their start, its learner, and rollouts by those."""
    still = {"warmup_steps": 0, "updates_per_step": 1e-9, "random_warmup": False}
    agent = agent_for(made, name, recurrent_size=8, hidden=[8], **still, **more)
    learner = agent.learner(alone())
    state = learner.state()
    state["parameters"] += np.random.default_rng(0).normal(0, 0.3, len(state["parameters"]))
    state["target"][:] = state["parameters"]
    policy = agent.policy(load_backend(), learner.weights())
    return agent, learner, collect(made, 3, 8, 4, policy=policy)


def episodes_of(rollouts, slots):
    """Yield each episode's observations, with any final one, and the slots of its steps."""
    for env in range(3):
        seen, own = [], []
        for rollout, stored in zip(rollouts, slots, strict=True):
            finals = np.cumsum(rollout.ended).reshape(rollout.ended.shape) - 1
            for t, ended in enumerate(rollout.ended[:, env]):
                seen.append(rollout.frames[0][t, env])
                own.append(stored[t, env])
                if ended:
                    yield [*seen, rollout.final_frames[0][finals[t, env]]], own
                    seen, own = [], []
        yield [*seen, rollouts[-1].frames[0][-1, env]], own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("core", "burn_in", "length"), [("gru", 0, 5), ("lstm", 3, 1), ("transformer", 2, 5)]
)
@torch.no_grad()
def test_critics_and_targets_give_in_replay_what_they_would_from_the_episodes_start(
    core, burn_in, length
):
    made = Recipe("Pendulum-v1", max_episode_steps=13)
    _, learner, rollouts = shaken(
        "td3", made, burn_in=burn_in, sequence_length=length, **CORES[core]
    )
    slots = [learner.replay.insert(x, np.arange(3))[0] for x in rollouts]
    trainer = learner.trainer

    def value(observation, prefix=""):
        action = trainer.nets[f"{prefix}actor"](observation)
        return trainer.nets[f"{prefix}critic"](observation, action)[0]

    expected = {}
    for seen, own in episodes_of(rollouts, slots):
        state, values = torch.zeros(1, rollouts[0].recorded["state"].shape[2]), []
        for frame in seen:
            leaves = [torch.from_numpy(frame)[None, None]]
            observation = trainer.preprocess(leaves, state, torch.tensor([False]))
            values.append(value(observation).item())
            state = context_of(observation).states
        expected |= {x: (values[t], values[min(t + 3, len(own))]) for t, x in enumerate(own)}

    learner._tensors.refresh()
    drawn = torch.tensor(list(expected))
    rows = learner._tensors.sequences(drawn, torch.arange(len(drawn)) % length)
    batch = learner._tensors.read(rows, 3, 0.9, lambda steps: steps.reward)
    found = torch.stack([value(batch.observation), value(batch.next_observation, "target_")], 1)
    np.testing.assert_allclose(found, [expected[x] for x in rows.tolist()], atol=1e-4)

    for parameter in trainer.nets["critic"].parameters():  # the targets have a core of their own
        parameter.add_(1)
    assert value(batch.next_observation, "target_").equal(found[:, 1])


def test_a_sequences_priority_mixes_the_errors_that_apex_actors_also_find():
    made = Recipe("CartPole-v1", max_episode_steps=6)
    sizes = {"sequence_length": 4, "minibatch": 4, "priority_alpha": 1}
    _, learner, rollouts = shaken("apex", made, recurrent="gru", n_step=1, **sizes)
    errors = {}
    for rollout in rollouts:
        slots, _ = learner.replay.insert(rollout, np.arange(3))
        errors |= zip(slots.ravel(), rollout.recorded["error"].ravel(), strict=True)
    learner._tensors.refresh()
    drawn = torch.tensor(list(errors))
    rows = learner._tensors.sequences(drawn, torch.ones_like(drawn))
    expected = np.array([errors[x] for x in rows.tolist()])
    given = {"slots": drawn, "place": torch.ones_like(drawn), "errors": torch.zeros(len(drawn))}
    with learner.trainer.round(0, learner.statistics.tables):
        learner._step(["loss"], False, given)
    np.testing.assert_allclose(learner.trainer.errors, expected, atol=1e-4)
    sizes = abs(expected).reshape(-1, 4)
    np.testing.assert_allclose(given["errors"], 0.9 * sizes.max(1) + 0.1 * sizes.mean(1), atol=1e-4)


@torch.no_grad()
def test_a_transformer_attends_over_its_window_and_only_within_the_episode():
    torch.manual_seed(0)
    core = Transformer(3, 8, window=4, layers=2)
    for layer in core.layers:
        layer.lag_scores.normal_(0, 0.1)
    x = torch.randn(20, 3)
    first = torch.isin(torch.arange(20), torch.tensor([0, 9, 10, 12]))

    expected = core.embedding(x)
    for outer in core.layers:
        layer = outer.attention
        seen = layer_norm(expected, [8])
        query, key, value = (f(seen).view(20, 4, 2) for f in (layer.query, layer.key, layer.value))
        attended = []
        for t in range(20):
            start = max(t - 3, *first[: t + 1].nonzero()[:, 0].tolist())
            scores = (key[start : t + 1] * query[t]).sum(2) / 2
            scores += 4 * outer.lag_scores.view(4, 4).T[start - t - 1 :]
            attended.append((scores.softmax(0)[..., None] * value[start : t + 1]).sum(0).flatten())
        expected = expected + layer.output(torch.stack(attended))
        expected = expected + layer.dense(layer_norm(expected, [8]))

    for steps in (1, 2, 5, 20):  # as an actor takes them, and as a learner does
        state, found = torch.rand(1, 3 * 17).round(), []  # left by an earlier episode
        for part, flags in zip(x.split(steps), first.split(steps), strict=True):
            output, states = core(part, state, flags)
            found.append(output)
            state = states[-1:]
        torch.testing.assert_close(torch.cat(found), layer_norm(expected, [8]))
