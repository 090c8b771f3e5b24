"""Run under `mpirun -n 2`. Saves the gradients of two ranks, and of one rank on the same data.

For each agent and path, `gradients.npz` gets `NAME.two_ranks` and `NAME.one_rank`. A gradient is
read from Adam's mean, which after one step is a tenth of it.
"""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import gettempdir

import numpy as np
from rollouts import agent_for, collect
from torch_devices import DeviceBackend

from rollcast.accel.devices import load_backend
from rollcast.agents import Rank
from rollcast.envserver.recipe import Recipe
from rollcast.learner.collective import MpiWorld, SingleRank

GROUPS = 4
GROUP_SIZE = 3
UNROLL = 32
ENVS = GROUPS * GROUP_SIZE
CARTPOLE = Recipe("CartPole-v1")
PENDULUM = Recipe("Pendulum-v1")
REPLAY = {"warmup_steps": ENVS * UNROLL - 1, "updates_per_step": 1, "minibatch": 4 * ENVS}
REPLAY |= {"buffer_size": 2000, "hidden": [16]}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
AGENTS = {
    "ppo": (PENDULUM, {"epochs": 1, "minibatch": None, **NORMALIZED}),
    "reinforce": (CARTPOLE, {"episodes_per_update": 1}),
    "dqn": (CARTPOLE, REPLAY),
    "ddpg": (PENDULUM, REPLAY),
}


def learn_once(agent, recipe, collective, backend):
    """Return a learner after one update on its share of a round that is always the same."""
    learner = agent.learner(Rank(backend, collective, 0, ENVS // collective.size))
    if hasattr(learner, "replay"):  # the first four steps of each environment
        learner.replay.sample = lambda size, rng: np.arange(size)
    # Eager acting draws other noise.
    compiled = type(agent)(agent.config.model_copy(update={"fused": True}), agent.description)
    policy = compiled.policy(load_backend(), learner.weights())
    rollouts = []
    for group in range(collective.rank, GROUPS, collective.size):
        (rollout,) = collect(recipe, GROUP_SIZE, UNROLL, policy=policy, seed=group * GROUP_SIZE)
        rollouts.append(replace(rollout, group=group))
    learner.update(rollouts, 0)
    return learner


def gradient(learner):
    state = learner.state()
    return np.concatenate([10 * state[key] for key in sorted(state) if key.endswith(".mean")])


def hindered_replays(world, hindrance):
    """Return how many graphs this rank captures and replays, if only rank 1 is hindered."""

    def fail(work):
        work()  # an emulated capture does the all-reduce
        raise RuntimeError("out of memory")

    class Hindered(DeviceBackend):
        def torch_device(self):
            device = super().torch_device()
            if world.rank and hindrance == "capture":
                device.capturer.capture = fail
            return device

    backend = Hindered(memory=100 if world.rank and hindrance == "memory" else 10**9)
    settings = REPLAY | {"unroll": UNROLL, "updates_per_step": 6}
    learner = learn_once(agent_for(CARTPOLE, "dqn", **settings), CARTPOLE, world, backend)
    assert learner.trainer.updates >= 6
    return np.array([backend.device.capturer.captures, backend.device.capturer.replays])


def main():
    world = MpiWorld()
    assert world.size == 2
    backends = {
        "fused": load_backend,
        "torch": load_backend,
        "group": DeviceBackend,
        "mixed": DeviceBackend if world.rank else load_backend,
    }
    arrays = {"paths": []}
    for name, (recipe, settings) in AGENTS.items():
        settings = settings | {"unroll": UNROLL, "max_grad_norm": None}
        single = learn_once(
            agent_for(recipe, name, **settings), recipe, SingleRank(), load_backend()
        )
        for path, backend in backends.items():
            agent = agent_for(recipe, name, fused=path != "torch", **settings)
            shared = learn_once(agent, recipe, world, backend())
            arrays[f"{name}.{path}.two_ranks"] = gradient(shared)
            arrays[f"{name}.{path}.one_rank"] = gradient(single)
            if name == "ppo":
                arrays["paths"].append(shared.update_path)
            if (name, path) == ("ppo", "group"):
                (store,) = Path(gettempdir()).glob("rollcast-nccl-*")
                arrays["store's mode"] = store.stat().st_mode & 0o777
    for path in ("fused", "group"):
        agent = agent_for(CARTPOLE, unroll=UNROLL, network="own_networks:Regularized", epochs=5)
        state = learn_once(agent, CARTPOLE, world, backends[path]()).state()
        (mean,) = (array for key, array in state.items() if key.endswith("running_mean"))
        arrays[f"running_mean.{path}"] = world.gather(mean)
    # Only rank 1 has truncated episodes, and so final observations to evaluate.
    recipe = Recipe("Pendulum-v1", max_episode_steps=9 if world.rank else 200)
    learner = learn_once(agent_for(recipe, unroll=UNROLL), recipe, world, load_backend())
    arrays["truncated on one"] = world.gather(learner.state()["parameters"])
    for hindrance in ("memory", "capture"):
        arrays[f"replays without {hindrance}"] = world.gather(hindered_replays(world, hindrance))
    arrays["interface"] = os.environ["NCCL_SOCKET_IFNAME"]
    if world.rank == 0:
        np.savez("gradients.npz", **arrays)


if __name__ == "__main__":
    main()
