"""The torch preprocessor gives a network the inputs that `Features` gives the kernels."""

import numpy as np
import pytest
import torch
from envs import SPACES
from gymnasium import spaces

from rollcast.accel.devices import load_backend
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents import PPO, Context
from rollcast.agents.autograd.loaded import PolicyModule
from rollcast.agents.autograd.networks import build_networks
from rollcast.proto.description import Description

OBSERVED = {name: space for name, space in SPACES.items() if name != "text"} | {
    "wide integers": spaces.Box(0, 60_000, (3,), np.uint16),
    "doubles": spaces.Box(-3, 5, (2, 2), np.float64),
    "gray image": spaces.Box(0, 255, (36, 40), np.uint8),
    "float image": spaces.Box(0, 1, (2, 36, 36)),
}


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("name", OBSERVED)
def test_a_policy_in_torch_equals_one_on_the_kernels(name, stack):
    description = Description("", OBSERVED[name], spaces.Discrete(4), stack, masked=True)
    flags = dict.fromkeys(["normalize_observations", "center_images", "rescale_observations"], True)
    agent = PPO(PPO.Config(name="ppo", hidden=[], **flags), description)
    rng = np.random.default_rng(0)
    leaves = []
    for space in description.observation_leaves:
        space.seed(0)
        leaves.append(np.array([[space.sample() for _ in range(stack)] for _ in range(5)]))
    weights = {"parameters": rng.normal(0, 0.03, agent.acting_network.size).astype("f4")}
    for key, index in agent.features.normalized_inputs.items():
        size = np.prod(agent.features.encoders[index].shape)
        weights[key] = rng.uniform(0.5, 250 if "image" in key else 2, (3, size))

    context = Context(None, np.ones(5, int), np.zeros(5))
    _, recorded = agent.policy(load_backend(), weights).act(tuple(leaves), context)
    device = TorchDevice()
    module = PolicyModule(agent, build_networks(agent, device), device)
    module.load(weights, device)
    with torch.no_grad():
        policy = agent.act(module.nets, module.observe([device.upload(x) for x in leaves]))
    np.testing.assert_allclose(policy.logits, recorded["params"], rtol=1e-3, atol=1e-4)
