"""The OpenCL runtime's buffer pool and its timings."""

from backends import uses_opencl
from rollouts import agent_for, collect

from rollcast.accel.devices import choose_device, load_backend
from rollcast.agents import Rank
from rollcast.envserver.recipe import Recipe
from rollcast.learner.collective import SingleRank

CARTPOLE = Recipe("CartPole-v1")
REPLAY = {"warmup_steps": 8, "minibatch": 16, "hidden": [16], "buffer_size": 300}


@uses_opencl
def test_steady_work_allocates_nothing_and_is_timed_by_its_events():
    backend = load_backend(choose_device("opencl", False))
    agent = agent_for(CARTPOLE, "apex", **REPLAY)
    learner = agent.learner(Rank(backend, SingleRank(), 0, 3))
    blocks = []
    (rollout,) = collect(CARTPOLE, 3, 16, 1, 1, agent.policy(backend, learner.weights()))
    for turn in range(8):
        learner.update([rollout], 48 * turn)
        collect(CARTPOLE, 3, 16, 1, 1, agent.policy(backend, learner.weights()))
        blocks.append(backend.runtime.pool.held_blocks + backend.runtime.pool.active_blocks)
    assert blocks[3] == blocks[-1]
    assert list(backend.times) == ["copy in", "compute", "copy out"]
    assert min(backend.times.values()) > 0
