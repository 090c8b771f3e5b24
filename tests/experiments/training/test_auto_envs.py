"""`layout.envs=auto`, the default: which environments it keeps in the actors, and at no loss."""

import pytest
import yaml
from configs import make_config
from processes import ALONE
from small_runs import PACED, PACED_WRAPPER, SHORT_ROUNDS

from rollcast.actors.standby import is_cheap
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.training.inline_envs import needs_servers

SHORT = (*SHORT_ROUNDS, "agent.epochs=1", "training.steps=128")
FAILS_ONCE = """
import ctypes, os, pathlib, sys, time
import gymnasium as gym

FAULTS = {
    "raise": lambda: 1 / 0,
    "segfault": lambda: ctypes.string_at(0),
    "os._exit": lambda: os._exit(0),
    "sys.exit": lambda: sys.exit(3),
    "freeze": lambda: ctypes.PyDLL(None).sleep(1000),
}

class FailsOnce(gym.Wrapper):
    def __init__(self, env, faults, step):
        super().__init__(env)
        self.faults = faults
        self.steps_left = step

    def step(self, action):
        self.steps_left -= 1
        due = [fault for fault in self.faults if not os.path.exists(fault)]
        if self.steps_left == 0 and due:
            pathlib.Path(due[0]).touch()
            FAULTS[due[0]]()
        return super().step(action)
"""


def chosen(run):
    return run.read("profile.json")["layout"]["envs"]


def train_with_faults(shell, faults, step):
    (shell.folder / "faulty.py").write_text(FAILS_ONCE)
    wrapper = f'environment.wrappers=["faulty.py:FailsOnce({faults}, {step})"]'
    # With recovery, every fault after the first would be a repeat at the same step.
    limits = "environment.step_timeout_s=3", "environment.recovery_steps=0"
    return shell.train(*SHORT, "training.steps=512", *limits, wrapper)


@pytest.mark.parametrize(
    ("settings", "is_listening", "served"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"layout.workers": 3}, False, True),
        ({"environment.isolate": True}, False, True),
        ({"environment.python": "python3"}, False, True),
        ({"environment.servers": ["node:5555"]}, False, True),
        ({"layout.envs": "server"}, False, True),
        ({"layout.envs": "inline", "layout.workers": 3}, True, False),
    ],
)
def test_settings_that_only_servers_can_meet_get_servers(settings, is_listening, served):
    assert needs_servers(make_config(settings), is_listening) == served


@pytest.mark.parametrize(
    ("recipe", "size", "cheap"),
    [
        (Recipe("CartPole-v1"), 64, True),
        (Recipe("Taxi-v4"), 2, True),  # its actions are masked
        (Recipe("CartPole-v1", vectorize="scalar"), 4096, False),
        (Recipe("CartPole-v1", wrappers=[PACED_WRAPPER]), 1, False),
    ],
)
def test_a_group_is_cheap_if_it_steps_within_a_few_milliseconds(recipe, size, cheap):
    assert is_cheap(recipe, describe(recipe), size, timeout_s=0) == cheap


def test_cheap_environments_are_inline_and_slow_ones_served_with_the_same_weights(shell):
    scalar = "environment.vectorize=scalar"
    cheap = shell.train(*SHORT, scalar)
    slow = shell.train(*SHORT, scalar, PACED)
    assert (chosen(cheap), chosen(slow)) == ("inline", "server")
    assert cheap.summary["weights_sha256"] == slow.summary["weights_sha256"]

    assert yaml.safe_load((cheap.path / "config.yaml").read_text())["layout"]["envs"] == "auto"
    shell.run(*ALONE, "--resume", cheap.path, "training.steps=256", "layout.workers=1")
    assert (chosen(cheap), cheap.summary["steps"]) == ("server", 256)


def test_each_kind_of_fault_in_an_inline_environment_costs_one_restart(shell):
    run = train_with_faults(shell, ["raise", "segfault", "os._exit", "sys.exit", "freeze"], 10)
    assert (chosen(run), run.summary["restarts"], run.summary["steps"]) == ("inline", 5, 512)
    for cause in "ZeroDivisionError", "signal 11", "status 0", "status 3", "step_timeout_s":
        assert cause in (run.path / "train.log").read_text()


def test_an_environment_that_crashes_while_it_is_timed_is_served(shell):
    run = train_with_faults(shell, ["segfault"], 2)
    assert (chosen(run), run.summary["restarts"], run.summary["steps"]) == ("server", 0, 512)
