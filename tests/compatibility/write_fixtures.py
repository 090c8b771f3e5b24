"""Writes what a release stores, and what it then does with it, for later releases to be held to.

usage: python write_fixtures.py FOLDER

Run it with the release's own Python. It needs `tests/support` on PYTHONPATH. `format-1/` was
written by commit 04dc276 and `format-1-later/` by 60b8d1b, which also played `rounds/`. Each holds
the runs that earlier ones lack, and none ever changes.
"""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from gymnasium.vector.utils import batch_space
from stored_rounds import saving_round

from rollcast.experiments import load_policy, train

TINY = "environment.count=2 environment.max_episode_steps=20 agent.unroll=16 agent.minibatch=16"
TINY += " agent.hidden=[8] agent.lr=0.01 training.steps=128 agent.schedule_steps=1000"
TINY += " testing.episodes=4"
REPLAY = "agent.warmup_steps=32 agent.buffer_size=400"
RUNS = {
    "ppo-normalized": "environment=pendulum agent.normalize_observations=true "
    "agent.normalize_rewards=true agent.epochs=2",
    "ppo-recurrent": "agent.recurrent=lstm agent.recurrent_size=4 agent.epochs=2",
    "dqn-replay": f"agent=dqn agent.prioritized=true {REPLAY}",
    "sac": f"agent=sac environment=pendulum {REPLAY}",
    "dict-observation": "agent=a2c environment.wrappers=['TimeAwareObservation(flatten=False)']",
    "own-network": "agent.network=own_networks:Regularized agent.epochs=2",
    "ppo-gru": "agent.recurrent=gru agent.recurrent_size=4 agent.epochs=2",
    "reinforce": "agent=reinforce agent.minibatch=null agent.episodes_per_update=2",
    "pqn": "agent=pqn agent.epochs=2",
    "rainbow": f"agent=rainbow agent.atoms=5 {REPLAY}",
    "td3": f"agent=td3 environment=pendulum agent.target_noise=0 {REPLAY}",
    "tqc": f"agent=tqc environment=pendulum agent.quantiles=5 {REPLAY}",
    "crossq": f"agent=crossq environment=pendulum agent.critic_hidden=[8] {REPLAY}",
}
RESUMED_STEPS = 160


def rollcast(*words, status=0):
    command = [Path(sys.executable).with_name("rollcast"), *words]
    assert subprocess.run(command).returncode == status


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return np.asarray(value).tolist()


def expected_of(run):
    """Return a run's actions for some observations, its ONNX metadata, and its weights resumed."""
    policy = load_policy(run)
    space = batch_space(policy.observation_space, 16)
    space.seed(0)
    steps = []
    state = None
    for _ in range(2):
        observation = space.sample()
        action, state = policy.predict(observation, state, deterministic=True)
        steps.append(plain({"observation": observation, "action": action, "state": state or {}}))
    rollcast("export", run, "policy.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("policy.onnx").metadata_props}
    shutil.copytree(run, "resumed")
    with saving_round(run):
        train(f"training.steps={RESUMED_STEPS}", "executor=debug", run_dir="resumed", resume="auto")
    state = safetensors.numpy.load_file(max(Path("resumed").glob("checkpoints/*/learner.*")))
    shutil.rmtree("resumed")
    Path("policy.onnx").unlink()
    return {"steps": steps, "onnx_metadata": metadata, "resumed": plain(state["parameters"])}


def write_run(name):
    rollcast("train", *TINY.split(), *RUNS[name].split(), f"run_dir={name}")
    rollcast("test", name)
    Path(f"{name}.json").write_text(json.dumps(expected_of(name)) + "\n")


def write_search():
    few = "tune.trials=2", "tune.jobs=1", "tune.best=1", "tune.seeds=1"
    rollcast("tune", *TINY.split(), "agent.gamma=uniform(0.9,0.99)", *few, "run_dir=search")


def write_all():
    for name in RUNS:
        write_run(name)
    write_search()

    # The second job is taken away, as if the sweep had been stopped before it.
    rollcast("train", "-m", *TINY.split(), "agent.epochs=1,2", "run_dir=sweep")
    shutil.rmtree("sweep/config-1")

    # This one names a wrapper by its import path. Its weights are too large to keep.
    pong = "agent=reinforce", "environment=pong", "agent.unroll=2", "training.steps=1"
    rollcast("train", *pong, "run_dir=pong")
    Path("pong/config.yaml").rename("pong-config.yaml")
    shutil.rmtree("pong")

    rollcast("compose", "layout.ranks=1", "layout.envs=inline", "layout.inference=cpu")
    Path("device.in").write_text("platform a_board\nDDR 1\n")
    Path("algo.in").write_text("N 4\nT 16\nM 16\nK 1\n")
    rollcast("fpga", "generate", "device.in", "algo.in", "--run=dqn-replay", "--out=kernel")
    Path("kernel/top.manifest.json").rename("top.manifest.json")
    shutil.rmtree("kernel")
    tidy()


def tidy():
    for unwanted in [*Path().glob("*.in"), *Path().glob("**/returns.png")]:
        unwanted.unlink()
    # A run records absolute paths, which should not be those of the machine that wrote it.
    for file in Path().glob("**/*"):
        if file.suffix in (".json", ".yaml", ".log"):
            file.write_text(file.read_text().replace(str(Path.cwd()), "/fixtures"))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        write_all()
