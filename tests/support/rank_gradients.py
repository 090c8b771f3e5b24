"""Run under `mpirun -n 2`. Saves the gradients of two ranks, and of one rank on the same data.

For each agent, `gradients.npz` gets `NAME.two_ranks` and `NAME.one_rank`.
"""

from dataclasses import replace

import numpy as np
from rollouts import agent_for, collect

from rollcast.accel.devices import load_backend
from rollcast.agents import Rank
from rollcast.agents.learning.replay import Batch
from rollcast.envserver.recipe import Recipe
from rollcast.learner.collective import MpiWorld, SingleRank

GROUPS = 4
GROUP_SIZE = 3
UNROLL = 32
MINIBATCH = 64
CARTPOLE = Recipe("CartPole-v1")
PENDULUM = Recipe("Pendulum-v1")


def recording_learner(agent, collective):
    """Return a learner whose optimisers only append each gradient to a list, and that list."""
    backend = load_backend()
    make_optimizer = backend.optimizer
    gradients = []

    def recording_optimizer(kind, parameters):
        optimizer = make_optimizer(kind, parameters)
        optimizer.step = lambda gradient, lr, scale: gradients.append(gradient.copy())
        return optimizer

    backend.optimizer = recording_optimizer
    envs = GROUPS * GROUP_SIZE // collective.size
    return agent.learner(Rank(backend, collective, 0, envs)), gradients


def play_round(agent, recipe, learner):
    """Return every group's rollout. They are seeded, so both ranks get the same list."""
    policy = agent.policy(load_backend(), learner.weights())
    rollouts = []
    for group in range(GROUPS):
        (rollout,) = collect(recipe, GROUP_SIZE, UNROLL, policy=policy, seed=group * GROUP_SIZE)
        rollouts.append(replace(rollout, group=group))
    return rollouts


def on_policy_gradients(world, recipe, name, **settings):
    """Two ranks learn from half of a round each, and one rank from all of it."""
    agent = agent_for(recipe, name, unroll=UNROLL, minibatch=None, **settings)
    shared, two_ranks = recording_learner(agent, world)
    single, one_rank = recording_learner(agent, SingleRank())
    rollouts = play_round(agent, recipe, single)
    shared.update(rollouts[world.rank :: world.size], 0)
    single.update(rollouts, 0)
    return two_ranks, one_rank


def replay_gradients(world, recipe, name):
    """Two ranks each draw half of a batch from their own replay, and one rank gets both halves."""
    one_update = {"warmup_steps": GROUPS * GROUP_SIZE * UNROLL - 1, "updates_per_step": 1}
    sizes = {"unroll": UNROLL, "minibatch": MINIBATCH, "buffer_size": 2000, "hidden": [16]}
    agent = agent_for(recipe, name, **one_update, **sizes)
    shared, two_ranks = recording_learner(agent, world)
    single, one_rank = recording_learner(agent, SingleRank())
    learn_from_half = shared.learn

    def joined(half):
        if isinstance(half, tuple):
            return tuple(map(joined, half))
        return np.concatenate(world.gather(half))

    def learn_both_ways(batch, weight, lr, rng):
        whole = Batch(*joined(batch))
        assert len(whole.reward) == MINIBATCH
        single.learn(whole, joined(weight), lr, rng)
        return learn_from_half(batch, weight, lr, rng)

    shared.learn = learn_both_ways
    shared.update(play_round(agent, recipe, single)[world.rank :: world.size], 0)
    return two_ranks, one_rank


def main():
    world = MpiWorld()
    assert world.size == 2
    normalized = {"normalize_observations": True, "normalize_rewards": True}
    gradients = {
        "ppo": on_policy_gradients(world, PENDULUM, "ppo", epochs=1, **normalized),
        "reinforce": on_policy_gradients(world, CARTPOLE, "reinforce", episodes_per_update=1),
        "dqn": replay_gradients(world, CARTPOLE, "dqn"),
        "ddpg": replay_gradients(world, PENDULUM, "ddpg"),
    }
    arrays = {}
    for name, (two_ranks, one_rank) in gradients.items():
        arrays[f"{name}.two_ranks"] = np.concatenate(two_ranks)
        arrays[f"{name}.one_rank"] = np.concatenate(one_rank)
    if world.rank == 0:
        np.savez("gradients.npz", **arrays)


if __name__ == "__main__":
    main()
