"""Environments, agents, networks and callbacks that are given to `train` as objects."""

import sys
import threading

import pytest
from levels import TINY, Level
from processes import ALONE, Run

from rollcast.experiments import Callback, RollcastError, evaluate, train

DEFINITIONS = """
import os, pathlib, sys, traceback
import gymnasium as gym, torch
from beside import PAY
from rollcast.agents import PPO
from rollcast.experiments import Callback, RollcastError, evaluate, export, load_policy, train

class Pays(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    def __init__(self, pay):
        self.pay = pay
        pathlib.Path(f"made-by-{os.getpid()}").touch()
    def reset(self, *, seed=None, options=None):
        self.extra = (options or {}).get("extra", 0)
        return [0.5], {}
    def step(self, action):
        return [0.5], float(self.pay + self.extra), True, False, {}

class Mine(PPO):
    class Config(PPO.Config):
        bonus: float = 0.1

class Net(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(1, 4)

TINY = {"agent.unroll": 4, "agent.epochs": 1, "environment.count": 4, "training.steps": 48}
OBJECTS = {"environment": lambda: Pays(PAY), "agent": Mine, "network": Net}
"""
ON_TWO_RANKS = """
seen = []
class Watch(Callback):
    def on_round(self, run):
        seen.append((os.getpid(), run.policy().predict([0.5])[0] in (0, 1)))
        run.set_reset_options({"extra": 10})
        if run.rounds == 3:
            raise LookupError("from the callback")

try:
    train(TINY, "layout.ranks=2", "agent.bonus=2", **OBJECTS, callbacks=[Watch()], run_dir="run")
except LookupError as error:
    assert traceback.extract_tb(error.__traceback__)[-1].name == "on_round"
    print("raised")
assert seen == [(os.getpid(), True)] * 3
assert len(list(pathlib.Path().glob("made-by-*"))) == 2
assert not os.path.exists(f"made-by-{os.getpid()}")
"""
AGAIN = """
try:
    load_policy("run")
except RollcastError as error:
    print(error)
assert load_policy("run", **OBJECTS).predict([0.5])[0] in (0, 1)
assert evaluate("run", "testing.episodes=2", **OBJECTS)["mean_return"] == 3
more = "training.steps=64", "layout.ranks=1", "training.validation.every_steps=16"
train(*more, "layout.envs=server", **OBJECTS, callbacks=[], run_dir="run", resume=True)
"""
USES_A_LOST_MODULE = """
import os, beside
from rollcast.agents import PPO
from rollcast.experiments import train

class Mine(PPO):
    helper = beside

os.remove(beside.__file__)
train("agent.fused=false", agent=Mine, run_dir="run")  # so actors need the agent
"""
BY_NAME = """
double = lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward)
environment = {"id": "__main__:Pays", "kwargs": {"pay": 4}, "wrappers": [double]}
run = train(TINY, "agent.network=__main__:Net", environment=environment)
assert (run.summary["mean_return"], run.summary["restarts"]) == (8, 0)
load_policy(run)
export(run, "policy.onnx", network=Net)
"""
REGISTERS = """
gym.register("Pays-v0", "__main__:Pays", kwargs={"pay": 5})
os.environ |= {"SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "1", "ROLLCAST_KEY": "key"}
summary = train(TINY, environment=lambda: gym.make("Pays-v0")).summary
assert (summary["mean_return"], summary["ranks"], summary["restarts"]) == (5, 1, 0)
"""


def write_script(shell, text):
    folder = shell.folder / "code"
    folder.mkdir(exist_ok=True)
    (folder / "beside.py").write_text("PAY = 3")
    (folder / "script.py").write_text(text)
    return folder / "script.py"


def test_a_scripts_objects_get_ranks_and_a_notebook_can_load_test_and_resume_the_run(shell, cli):
    assert "raised" in shell.run(sys.executable, write_script(shell, DEFINITIONS + ON_TWO_RANKS))
    run = Run(shell.folder / "run")
    assert (run.summary["ranks"], run.checkpoint.counters.steps) == (2, 48)
    assert [episode[1] for episode in run.episodes[-12:]] == [13] * 12

    for command in ("test", "run"), ("train", "--resume", "run"):
        assert "Mine was defined in a script" in cli.run("rollcast", *command, status=1)

    cell = f"exec({DEFINITIONS + AGAIN!r}, {{}})"
    assert "pass the same object again" in shell.run(sys.executable, write_script(shell, cell))
    assert (run.summary["steps"], run.summary["restarts"]) == (64, 0)
    assert (run.path / "validation.csv").read_text().endswith(",3.0\n")
    files = [file for file in run.path.rglob("*") if file.is_file()]
    assert not [file for file in files if b"_make_function" in file.read_bytes()]  # cloudpickle's


def test_an_agent_that_an_actor_cannot_rebuild_ends_the_run_without_restarts(shell):
    script = write_script(shell, USES_A_LOST_MODULE)
    assert "Mine cannot be rebuilt" in shell.run(sys.executable, script, status=1)
    assert Run(shell.folder / "run").summary["restarts"] == 0


def test_a_script_may_name_its_own_classes(shell):
    shell.run(sys.executable, write_script(shell, DEFINITIONS + BY_NAME))
    assert (shell.folder / "policy.onnx").exists()


def test_an_environment_may_use_a_scripts_own_id_and_stays_on_one_node_of_an_allocation(shell):
    shell.run(sys.executable, write_script(shell, DEFINITIONS + REGISTERS))


@pytest.mark.parametrize("key", ["environment.id", "agent", "agent.network"])
def test_a_command_has_no_script_to_take_a_name_from(cli, key):
    output = cli.run(*ALONE, "executor=debug", f"{key}=__main__:Mine", status=1)
    assert "Mine was defined in a script or a notebook" in output


def test_an_environment_that_cannot_be_pickled_stays_in_this_process(tmp_path, caplog):
    lock = threading.Lock()
    settings = TINY | {"training.steps": 16, "environment": lambda: lock and Level()}
    run = train(settings, run_dir=tmp_path)
    assert "Using executor=debug" in caplog.text
    assert run.summary["steps"] == 16
    with pytest.raises(RollcastError, match="lambda was defined in a script"):
        evaluate(run)
    with pytest.raises(RollcastError, match=r"cannot be sent.*_thread.lock"):
        train(settings, "layout.ranks=2", outputs=tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"environment": Level()}, "Give the class"),
        ({"agent": Level}, "is no agent"),
        ({"environment": lambda: Level(), "executor": "slurm"}, "cannot go to Slurm"),
        ({"callbacks": [Callback()], "executor": "slurm"}, "cannot go to Slurm"),
        ({"environment": lambda: Level(), "environment.python": "python3"}, "another Python"),
    ],
)
def test_an_object_that_cannot_be_used_is_refused_before_there_is_a_folder(tmp_path, keys, message):
    with pytest.raises(RollcastError, match=message):
        train(keys, outputs=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_run_whose_path_looks_like_a_reference_resumes(cli):
    run = cli.train("training.steps=1")
    moved = Run(run.path.rename(cli.folder / "${seed}"))
    cli.run(*ALONE, "--resume", moved.path, "executor=debug", "training.steps=512")
    assert moved.summary["steps"] == 512
