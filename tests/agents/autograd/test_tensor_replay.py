"""Replay and priorities in torch, against those in NumPy."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_episodes import RandomEpisodes
from torch_devices import SeparateDevice

from rollcast.accel.cpu.sum_tree import CpuSumTree
from rollcast.agents.autograd.priorities import DevicePriorities
from rollcast.agents.autograd.replay import TensorReplay
from rollcast.agents.learning.priorities import Priorities
from rollcast.agents.learning.replay import Replay

seeds = st.integers(0, 2**32)
DEVICE = SeparateDevice("cpu", 0)


@given(seeds, st.integers(1, 4), st.integers(1, 3), st.integers(1, 4), st.booleans())
def test_a_batch_in_torch_equals_one_in_numpy(seed, unroll, stack, n_step, on_device):
    source = RandomEpisodes(seed, 2, stack)
    replay = Replay(Replay.min_rows(unroll, stack) + 3, 2, stack)
    trainer = SimpleNamespace(device=DEVICE, preprocess=tuple)
    tensors = TensorReplay(replay, trainer, stack, on_device)
    rng = np.random.default_rng(seed)
    for _ in range(8):
        tensors.mark_changed(np.append(*replay.insert(source.rollout(unroll), np.arange(2))))
        tensors.refresh()
        slots = replay.sample(16, rng)
        batch = tensors.read(torch.from_numpy(slots), n_step, 0.9, lambda steps: steps.reward)
        for name, expected in replay.read(slots, n_step, 0.9)._asdict().items():
            found = getattr(batch, name)
            found = torch.stack(found) if isinstance(found, tuple) else found
            np.testing.assert_allclose(found.numpy(), expected, 1e-5, 1e-6)


@given(seeds, st.integers(2, 90))
def test_priorities_on_a_device_sample_what_the_sum_tree_does(seed, size):
    rng = np.random.default_rng(seed)
    host = Priorities(CpuSumTree(size, 4), 0.6)
    device = DevicePriorities(size, 0.6, DEVICE)
    for turn in range(4):
        slots, emptied = np.split(rng.permutation(size)[: size // 2 + 1], [size // 4 + 1])
        errors = rng.normal(0, 3, len(slots)).astype("f4") if turn % 2 else None
        for each in (host, device):
            each.insert(slots, emptied, errors)
        expected = host.sample(8, np.random.default_rng(turn), 0.5)
        uniform = torch.from_numpy(np.random.default_rng(turn).random(8))
        found = device.sample(uniform, torch.tensor(0.5))
        np.testing.assert_array_equal(found[0], expected[0])
        np.testing.assert_allclose(found[1], expected[1], 1e-4)
    for name, array in host.export(np.arange(size)).items():
        np.testing.assert_allclose(device.export(np.arange(size))[name], array, 1e-4)
