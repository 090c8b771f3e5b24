"""Writes what a release stores, and what it then does with it, for later releases to be held to.

usage: python write_fixtures.py FOLDER

Run it with the release's own Python. `format-1/` was written by commit 04dc276, and never changes.
It uses only what the manual lists, so that it runs on any release. It needs `tests/support` on
PYTHONPATH.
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

from rollcast.experiments import load_policy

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
    rollcast("train", "--resume", "resumed", f"training.steps={RESUMED_STEPS}")
    state = safetensors.numpy.load_file(max(Path("resumed").glob("checkpoints/*/learner.*")))
    shutil.rmtree("resumed")
    Path("policy.onnx").unlink()
    return {"steps": steps, "onnx_metadata": metadata, "resumed": plain(state["parameters"])}


def write_all():
    for name, overrides in RUNS.items():
        rollcast("train", *TINY.split(), *overrides.split(), f"run_dir={name}")
        rollcast("test", name)
        Path(f"{name}.json").write_text(json.dumps(expected_of(name)) + "\n")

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
    for unwanted in [*Path().glob("*.in"), *Path().glob("**/returns.png")]:
        unwanted.unlink()
    # A sweep records absolute paths, which should not be those of the machine that wrote it.
    for file in Path("sweep").glob("**/*"):
        if file.suffix in (".json", ".yaml", ".log"):
            file.write_text(file.read_text().replace(str(Path.cwd()), "/fixtures"))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        write_all()
