"""The pictures that a group of environments gives a viewer."""

from contextlib import closing

import numpy as np
import pytest
from envs import SPACES
from gymnasium import spaces
from rollouts import recipe

from rollcast.envserver.local.group import Group
from rollcast.envserver.local.pictures import from_jpeg, to_jpeg
from rollcast.envserver.recipe import Recipe
from rollcast.proto.codec import decode, encode
from rollcast.proto.previews import previews_from_message, previews_to_message


@pytest.mark.parametrize("name", sorted(SPACES.keys() - {"text"}))
def test_any_observation_can_be_drawn(name):
    group = Group(recipe("Echo", observes=name, takes="discrete"), 8)
    group.reset(range(8))
    previews = group.look(range(8))
    assert not any(preview.rendered for preview in previews)
    pictures = {from_jpeg(to_jpeg(preview.frames[0], 320)).tobytes() for preview in previews}
    assert len(pictures) > 1


def test_an_observations_numbers_reach_a_viewer_with_their_labels(monkeypatch):
    joints = spaces.Box(-1, 1, (17,))
    monkeypatch.setitem(SPACES, "arm", spaces.Dict(goal=spaces.Discrete(5), joints=joints))
    group = Group(Recipe("envs:Echo", {"observes": "arm"}), 1)
    goal, angles = group.reset([0])
    (preview,) = group.look([0])
    sent = previews_to_message([preview._replace(frames=[to_jpeg(preview.frames[0], 320)])])
    (received,) = previews_from_message(decode(list(map(bytes, encode(sent)))))
    labels = ["goal", *(f"joints[{n}]" for n in range(17))]
    assert received.numbers == (18, list(zip(labels, [goal[0], *angles[0]], strict=True)))

    del sent.fields["numbers"]  # as from a server of the first release
    assert previews_from_message(sent)[0].numbers is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        Recipe("CartPole-v1"),
        Recipe("Acrobot-v1"),
        Recipe("TetrisSim-v0"),
        Recipe("ALE/Pong-v5", vectorize="scalar"),
    ],
    ids=lambda env: env.id,
)
def test_looking_renders_and_changes_nothing(env):
    with closing(Group(env, 2)) as watched, closing(Group(env, 2)) as unwatched:
        watched.reset([1, 2])
        unwatched.reset([1, 2])
        for length in range(3):
            (preview,) = watched.look([1])
            assert preview.rendered
            assert preview.length == length
            assert preview.frames[0].std() > 0
            action = (np.zeros(2, np.int64),)
            np.testing.assert_equal(tuple(watched.step(action)), tuple(unwatched.step(action)))
