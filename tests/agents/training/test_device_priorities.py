"""Priorities in torch, against those in NumPy."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_devices import SeparateDevice

from rollcast.accel.cpu.sum_tree import CpuSumTree
from rollcast.agents.data.priorities import Priorities
from rollcast.agents.training.device_priorities import DevicePriorities

seeds = st.integers(0, 2**32)
DEVICE = SeparateDevice("cpu", 0)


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
