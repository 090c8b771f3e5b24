"""The compact replay buffer, against lists of whole transitions."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_episodes import RandomEpisodes
from torch.utils._pytree import tree_map
from torch_devices import DeviceBackend, SeparateDevice

from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.data.replay import Replay
from rollcast.agents.training.tensor_replay import TensorReplay

seeds = st.integers(0, 2**32)


@given(
    seeds,
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(0, 12),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_step_in_the_replay_reads_as_it_happened(
    seed, stack, unroll, spare_rows, n, on_device
):
    rows = Replay.min_rows(unroll, stack) + spare_rows
    rng = np.random.default_rng(seed)
    replay = Replay(rows, 4, stack)
    sources = [RandomEpisodes(seed + group, 2, stack) for group in (0, 1)]
    trainer = SimpleNamespace(device=SeparateDevice("cpu", 0) if on_device else TorchDevice())
    trainer.preprocess = tuple
    tensors = TensorReplay(replay, trainer, stack, on_device, DeviceBackend())
    held = {}
    for group in rng.integers(2, size=40):  # enough to go round the rings several times
        rollout = sources[group].rollout(unroll)
        slots, emptied = replay.insert(rollout, np.arange(2) + 2 * group)
        fresh = dict(zip(slots.ravel(), rollout.recorded["action"].ravel(), strict=True))
        assert not fresh.keys() & set(emptied)
        held = {slot: action for slot, action in (held | fresh).items() if slot not in emptied}
        assert set(replay.sample(50, rng)) <= held.keys()

        tensors.mark_changed(slots, emptied)
        tensors.refresh()
        batch = tensors.read(torch.tensor(list(held)), n, 0.5, lambda steps: steps.reward)
        names = "action", "reward", "discount", "observation", "next_observation"
        batch = SimpleNamespace(
            **{name: tree_map(torch.Tensor.numpy, getattr(batch, name)) for name in names}
        )
        for row, (slot, action) in enumerate(held.items()):
            source = sources[slot % 4 // 2]
            episode, t = source.steps[action]
            rewards = episode["rewards"][t : t + n]
            end = t + len(rewards)
            terminal = episode["end"] == "terminated" and end == len(episode["rewards"])
            assert batch.action[row] == action
            assert batch.observation[0][row].tolist() == source.stacked(episode, t)
            assert batch.reward[row] == sum(0.5**k * reward for k, reward in enumerate(rewards))
            assert batch.discount[row] == (0 if terminal else 0.5 ** len(rewards))
            assert batch.next_observation[0][row].tolist() == source.stacked(episode, end)
    assert set(replay.sample(5000, rng)) == held.keys()


def test_uniform_draws_are_even():
    replay = Replay(30, 2, 2)
    source = RandomEpisodes(0, 2, 2)
    for _ in range(20):
        replay.insert(source.rollout(3), np.arange(2))
    _, counts = np.unique(replay.sample(200_000, np.random.default_rng(0)), return_counts=True)
    assert len(counts) > 35
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.06)
