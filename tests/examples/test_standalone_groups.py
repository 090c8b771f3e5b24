"""The stand-alone server's groups, in this process."""

import re
import runpy

import numpy as np
import odd_envs
import pytest
from processes import EXAMPLES

SCRIPT = runpy.run_path(str(EXAMPLES / "standalone_server.py"))


class OldApi:
    """One of `odd_envs`, with old gym's `seed`, `reset` and four-value `step`."""

    def __init__(self, name, **kwargs):
        self.env = getattr(odd_envs, name)(**kwargs)
        self.observation_space = self.env.observation_space
        self.action_space = self.env.action_space
        self.close = self.env.close

    def seed(self, seed):
        self.env.is_odd = seed == 1

    def reset(self):
        return self.env.reset()[0]

    def step(self, action):
        return *self.env.step(action)[:3], {}


def play(order, **kwargs):
    """Send a request for each group in `order`, then release them. Return their observations."""
    server = SCRIPT["Server"](f"{__name__}:OldApi", kwargs, 0, 8)
    seen = {}
    for group in order:
        own = seen.setdefault(group, [])
        header = {"run": "run", "group": group, "epoch": 0, "seq": len(own), "size": 2}
        server.answer(header | {"kind": "open"}, {})
        header |= {"kind": "step" if own else "reset", "seeds": [2 * group, 2 * group + 1]}
        own.append(server.answer(header, {"action.0": np.zeros(2, np.int64)})[2]["observation.0"])
    server.answer({"kind": "release", "run": "run"}, {})
    return np.array([seen[group] for group in sorted(seen)])


@pytest.fixture(autouse=True)
def keep_the_tests_timer(monkeypatch):
    monkeypatch.setattr("signal.setitimer", lambda *_: None)


@pytest.mark.parametrize(
    ("space", "value", "problem"),
    [
        ("bytes", [0.5, 0.25], "with 0.5 in it"),
        ("bytes", [3, 300], "with 300 in it"),
        ("floats", [0, 1e300], "with 1e+300 in it"),
        ("floats", [None, 1], "of [None, 1]"),
        ("floats", [1], "of shape (1,)"),
        ("discrete", 4, "with 4 in it"),
    ],
)
def test_a_value_that_its_space_cannot_hold_is_named(space, value, problem):
    for at, step in enumerate([0, 1, 2, 2]):
        expected = f"At step {step}, environment 1 of .*OldApi .* {re.escape(problem)}"
        with pytest.raises(SCRIPT["RefusalError"], match=expected):
            play([0] * 3, name="Returns", space=space, value=value, at=at)


def test_a_harmless_cast_passes():
    seen = play([0, 0], name="Returns", space="bytes", value=[3.0, True], at=1)
    assert seen[0, 1].tolist() == [[0, 0], [3, 1]]


def test_a_groups_global_draws_are_its_own():
    first = play([0, 0, 0, 1, 1, 1], name="Draws")
    np.testing.assert_array_equal(first, play([1, 0] * 3, name="Draws"))
    assert (first[0] != first[1])[..., 1:6].all()


def test_a_close_that_raises_stops_nothing(tmp_path, capsys):
    play([0], name="WillNotClose", record=tmp_path / "closed")
    assert (tmp_path / "closed").read_text() == "xxx"
    assert capsys.readouterr().out.count("failed to close") == 3
