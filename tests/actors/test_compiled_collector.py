"""The compiled ways to collect a rollout, against the policies' own `act` and each other."""

import numpy as np
import pytest
from env_servers import link_to, thread_server
from numba import njit
from processes import EXAMPLES
from rollouts import agent_for, alone, recipe

from rollcast.accel.devices import load_backend
from rollcast.actors import compiled_collector
from rollcast.actors.collector import Collector, reset_group
from rollcast.actors.compiled_collector import CompiledCollector, make_collector
from rollcast.agents.common.rollout import STEP_ARRAYS
from rollcast.envserver.client import inline_link
from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.recipe import Recipe
from rollcast.proto.codec import numbered
from rollcast.proto.connection import wait_for
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import load_object, register_object

CARTPOLE = Recipe("CartPole-v1", max_episode_steps=14)
PENDULUM = Recipe("Pendulum-v1", max_episode_steps=9)
OU = {"noise": "ou", "noise_std": 0.5}
CASES = {
    "categorical": (CARTPOLE, "ppo", {"normalize_observations": True}),
    "gaussian": (PENDULUM, "ppo", {"normalize_observations": True, "rescale_observations": True}),
    "epsilon-greedy": (CARTPOLE, "dqn", {"bias": False}),
    "dueling, with priorities": (Recipe("Acrobot-v1", max_episode_steps=9), "apex", {}),
    "deterministic": (PENDULUM, "td3", {"activation": "relu"}),
    "deterministic, warming up": (PENDULUM, "ddpg", OU | {"warmup_steps": 9}),
    "correlated noise": (PENDULUM, "ddpg", OU),
    "recurrent": (CARTPOLE, "ppo", {"recurrent": "lstm", "recurrent_size": 5}),
    "noisy layers": (CARTPOLE, "rainbow", {}),
    "squashed": (PENDULUM, "sac", {}),
    "squashed, warming up": (PENDULUM, "sac", {"noise_std": 0.2, "warmup_steps": 9}),
}
each_case = pytest.mark.parametrize(("env", "name", "settings"), CASES.values(), ids=CASES)


def random_policy(env, name, settings):
    """Return a policy with weights and statistics far from their initial ones."""
    agent = agent_for(env, name, **{"hidden": [16, 8], **settings})
    weights = agent.learner(alone()).weights()
    rng = np.random.default_rng(1)
    weights["parameters"] = rng.normal(0, 0.4, weights["parameters"].shape).astype(np.float32)
    if "observation_moments" in weights:
        weights["observation_moments"] = rng.uniform(
            0.001, 0.1, weights["observation_moments"].shape
        )
    weights |= {"epsilon": np.array([0.2]), "warming_up": np.array(["warmup_steps" in settings])}
    return agent.policy(load_backend(), weights)


def play(link, policy, make=make_collector, expected=CompiledCollector):
    """Return everything in two rollouts and their carries, and the random streams' next draws."""
    results = {}
    carry = wait_for(reset_group(link, [1, 2, 3], 1))
    for index in range(2):
        rng = np.random.default_rng(index)
        collector = make(link, policy, carry, 20, rng, np.array([0, 0.1, 1]))
        assert type(collector) is expected
        wait_for(collector.collect())
        carry = collector.carry()
        stats = collector.stats()
        rollout = collector.rollout(0, 0)
        arrays = {name: getattr(rollout, name) for name in STEP_ARRAYS} | rollout.recorded
        arrays |= numbered("frames", rollout.frames) | numbered("final", rollout.final_frames)
        arrays |= carry.to_arrays()
        arrays |= {"episodes": np.array(stats.episodes), "next draw": rng.random(1)}
        arrays |= {name: np.array(total) for name, total in stats.sums.items()}
        results |= {(index, name): array for name, array in arrays.items()}
    return results


def assert_matches_act(env, policy):
    expected = play(InlineLink(env, 3), policy, Collector, Collector)
    found = play(InlineLink(env, 3), policy)
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, 1e-4, 1e-4, err_msg=str(key), strict=True)


@pytest.mark.slow
@each_case
def test_a_rollout_is_the_one_that_act_gives(env, name, settings):
    assert_matches_act(env, random_policy(env, name, settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "takes"), [("ppo", "discrete"), ("dqn", "discrete"), ("ppo", "box"), ("sac", "box")]
)
def test_float64_matrices_and_choices_that_start_below_zero(name, takes):
    env = recipe("Echo", observes="box", takes=takes)
    assert_matches_act(env, random_policy(env, name, {}))


@pytest.mark.slow
@each_case
def test_every_layout_collects_the_same_bits(env, name, settings, monkeypatch):
    policy = random_policy(env, name, settings)
    with thread_server(env, capacity=3) as address, link_to(address, 3) as served:
        expected = play(served, policy)
    with monkeypatch.context() as patch:  # an inline compiled group is never stepped from Python
        patch.delattr(CompiledCollector, "_store_and_act")
        np.testing.assert_equal(play(InlineLink(env, 3), policy), expected)
        patch.setattr(compiled_collector, "_LONGEST_CALL_S", 0)
        np.testing.assert_equal(play(InlineLink(env, 3), policy), expected)
    monkeypatch.setattr(CompiledCollector, "collect", Collector.collect)
    np.testing.assert_equal(play(InlineLink(env, 3), policy), expected)


@pytest.mark.parametrize(
    "words",
    [
        ["environment=cartpole", "agent.epochs=2"],
        ["environment=pendulum", "agent=sac", "agent.warmup_steps=256", "agent.hidden=[16]"],
    ],
    ids=["ppo", "sac"],
)
def test_served_and_inline_runs_end_with_the_same_weights(shell, words):
    sizes = "environment.count=4", "environment.group_size=2", "agent.unroll=64"
    common = *words, *sizes, "training.steps=1024", "agent.minibatch=64"
    served = shell.train(*common, "layout.envs=server", "layout.actors=1", "layout.workers=1")
    inline = shell.train(*common, "layout.envs=inline", "layout.actors=2")
    np.testing.assert_equal(inline.checkpoint.state, served.checkpoint.state)


def test_a_python_environment_that_uses_the_global_generators_is_the_same_in_turns(monkeypatch):
    env = Recipe("odd_envs:Draws")
    policy = random_policy(env, "ppo", {})
    with thread_server(env, capacity=3) as address, link_to(address, 3) as served:
        expected = play(served, policy)
    for turn_s in (0, 60):
        monkeypatch.setattr(inline_link, "_TURN_S", turn_s)
        np.testing.assert_equal(play(InlineLink(env, 3, seeded=True), policy), expected)


def test_numba_compiles_the_storing_of_a_step_outside_the_step_time_out(monkeypatch):
    kernel = compiled_collector.store_and_act
    is_timed = []

    def not_yet_compiled(*arguments):
        is_timed.append(alarms[-1] > 0)
        not_yet_compiled.signatures = kernel.signatures or [()]
        kernel(*arguments)

    alarms = [0]
    not_yet_compiled.signatures = []
    monkeypatch.setattr(inline_link, "set_watchdog", alarms.append)
    monkeypatch.setattr(compiled_collector, "store_and_act", not_yet_compiled)
    env = Recipe("CartPole-v1", vectorize="scalar")
    play(InlineLink(env, 3, step_timeout_s=1), random_policy(env, "ppo", {}))
    assert is_timed == [False] + [True] * 39


def test_a_policy_that_may_act_differently_is_asked_at_each_step():
    replaced = random_policy(CARTPOLE, "ppo", {})
    replaced.act = replaced.act
    for policy in (replaced, random_policy(CARTPOLE, "ppo", {"fused": False})):
        play(InlineLink(CARTPOLE, 3), policy, expected=Collector)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observes", "takes"),
    [("discrete", "discrete"), ("multi_binary", "box"), ("box", "multi_discrete")],
)
def test_other_spaces_are_compiled_too(observes, takes):
    env = recipe("Echo", observes=observes, takes=takes)
    assert_matches_act(env, random_policy(env, "ppo", {}))


def test_a_compiled_rollout_stops_at_the_step_that_gave_nan():
    @njit
    def step_state(state, parameters, action, rng):
        state[0] += 1
        return np.nan if state[0] > 25 else 0.0, False

    base = load_object(f"{EXAMPLES}/compiled_env.py:WindyCorridor")
    env = Recipe(register_object(type("Broken", (base,), {"step_state": staticmethod(step_state)})))
    with pytest.raises(RollcastError, match=r"At step 25, environment 0 .* a reward with NaN"):
        play(InlineLink(env, 3), random_policy(env, "ppo", {}))
