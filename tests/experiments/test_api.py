"""Training from a script."""

import json
import sys
from pathlib import Path

import pytest
from env_servers import thread_server
from processes import EXAMPLES

from rollcast.envserver.recipe import Recipe
from rollcast.experiments import load_policy, train

SCRIPT = """
import gymnasium as gym, numpy as np
from rollcast.experiments import load_policy, train

class Mirror(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3, start=1)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(1, 4))
        return self.shown, {}
    def step(self, action):
        return 1, float(action == self.shown), True, False, {}

first = train("training.steps=64", {"agent": {"unroll": np.int64(8)}}, environment=Mirror)
run = train("training.steps=3000", "agent.lr=0.01", environment=Mirror, seed=1)
assert first.path != run.path and run.summary["steps"] == 3072
print("chose", load_policy(run).predict([1, 2, 3], deterministic=True)[0])
assert train("training.steps=256", "layout.ranks=2").summary["ranks"] == 2
"""


def test_a_script_trains_an_environment_of_its_own(shell):
    assert "chose [1 2 3]" in shell.run(sys.executable, "-c", SCRIPT)


def test_library_calls_leave_the_process_as_it_was_and_train_as_the_command_does(shell, cli):
    settings = "training.steps=512", "agent.hidden=[256,256]", "executor=debug"
    with thread_server(Recipe("CartPole-v1"), 2) as address:
        caller = Path(__file__).with_name("library_caller.py")
        output = shell.run(sys.executable, caller, address, *settings)
    summary = json.loads(output.splitlines()[-1])
    assert summary["weights_sha256"] == cli.train(*settings).summary["weights_sha256"]


EDITED_AGENT = """
from rollcast.agents import PPO

class Fixed(PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) * {}
"""


@pytest.mark.slow
def test_a_second_call_trains_the_agent_as_it_was_edited(tmp_path):
    def weights(file, scale):
        (tmp_path / file).write_text(EDITED_AGENT.format(scale))
        settings = "training.steps=64", "agent.unroll=8", "agent.hidden=[8]", "executor=debug"
        run = train(*settings, agent=f"{tmp_path / file}:Fixed", outputs=tmp_path)
        return run.summary["weights_sha256"]

    assert weights("mine.py", 1) != weights("mine.py", 0) == weights("fresh.py", 0)


def test_an_agent_of_ones_own_may_import_a_neighbouring_file_as_it_acts(tmp_path):
    example = (EXAMPLES / "own_agent.py").read_text()
    act = "    def act(self, observation, context):\n"
    lazy = "        if context.rng is None:\n            import only_when_testing\n"
    (tmp_path / "lazy_agent.py").write_text(example.replace(act, act + lazy))
    (tmp_path / "only_when_testing.py").touch()
    run = train(
        {"environment.id": "FrozenLake-v1", "training.steps": 1},
        agent=f"{tmp_path}/lazy_agent.py:QTable",
        executor="debug",
        run_dir=tmp_path / "run",
    )
    load_policy(run).predict(0, deterministic=True)
    assert sys.modules.pop("only_when_testing")
    assert str(tmp_path) not in sys.path
