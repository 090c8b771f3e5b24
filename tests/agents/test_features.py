"""Turning observations into a network's inputs and action masks."""

import numpy as np
import pytest
import torch
from envs import SPACES
from gymnasium import spaces

from rollcast.agents import PPO
from rollcast.agents.networks.images import image_in
from rollcast.agents.networks.preprocessor import Preprocessor
from rollcast.proto.description import Description


def observed(description, leaves, **settings):
    """Return an agent, and what its networks are given for these leaves."""
    agent = PPO(PPO.Config(name="ppo", **settings), description)
    return agent, Preprocessor(agent.features)([torch.from_numpy(leaf) for leaf in leaves])


def test_features_make_categories_one_hot_and_put_channels_first():
    space = spaces.Tuple([SPACES["image"], SPACES["discrete"], spaces.Box(0, 255, (1,), np.uint8)])
    images = np.random.default_rng(0).integers(256, size=(1, 2, 40, 38, 3), dtype=np.uint8)
    leaves = images, np.array([[-1, 1]]), np.array([[[0], [255]]], np.uint8)
    agent, observation = observed(Description("", space, SPACES["discrete"], stack=2), leaves)
    vector, planes = agent.make_encoder().inputs(observation)
    assert vector.tolist() == [[1, 0, 0, 0, 0, 1, 0, 1]]
    assert planes.shape == (1, 6, 40, 38)
    np.testing.assert_allclose(planes[0, 4], images[0, 1, :, :, 1] / 255, rtol=1e-6)


def test_rescaling_maps_bounds_to_one_and_leaves_the_unbounded():
    space = spaces.Box(np.array([0, np.finfo("f4").min, 5], "f4"), np.array([0.5, 1, 5], "f4"))
    leaves = [np.array([[[0, -7, 5]], [[0.5, 1, 5]]], "f4")]
    _, vector = observed(
        Description("", space, SPACES["discrete"]), leaves, rescale_observations=True
    )
    assert vector.tolist() == [[-1, -7, 5], [1, 1, 5]]


def test_only_the_entry_with_nothing_allowed_is_unmasked():
    described = Description("", SPACES["scalar"], spaces.MultiDiscrete([2, 3]), masked=True)
    agent, observation = observed(described, [np.zeros((1, 1)), np.array([[[0, 1, 0, 0, 0]]])])
    assert agent.action_mask(observation).tolist() == [[0, 1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((10, 10, 4), bool, ((4, 10, 10), True)),  # MinAtar's Breakout
        ((10, 10, 10), bool, ((10, 10, 10), True)),  # and its Seaquest
        ((7, 7, 20), np.uint8, ((20, 7, 7), True)),
        ((17, 9, 9), np.float32, ((17, 9, 9), False)),
        ((6, 7, 2), np.int8, ((2, 6, 7), True)),
        ((20, 10), np.uint8, ((1, 20, 10), False)),
        ((15, 7), np.float32, None),
        ((3, 3, 2), np.int8, None),
    ],
)
def test_which_small_boxes_are_images(shape, dtype, expected):
    space = spaces.Box(0, 1, shape, dtype)
    assert image_in(space, small_too=True) == expected
    assert image_in(space, small_too=False) is None
