"""The search itself, on trees that are written out, and the model of Connect Four."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rollcast.agents.common.interface import Context
from rollcast.agents.search.gumbel import pass_widths, search
from rollcast.agents.search.policy import SearchPolicy, Settings
from rollcast.envserver.models.connect_four import ConnectFour
from rollcast.envserver.models.model import Outcome


def searched(step, prior, simulations, value=np.zeros_like, gamma=1.0, noise=0.0, roots=1):
    """A state is a number, and its own observation. Also return the size of each batch."""
    batches = []

    def evaluate(observation):
        (states,) = observation
        batches.append(len(states))
        return np.tile(prior, (len(states), 1)), value(states * 1.0)

    def with_observation(states, actions):
        after, *rest = step(states, actions)
        return Outcome(after, (after,), *rest)

    states = np.zeros(roots, np.int64)
    return search(states, (states,), with_observation, evaluate, simulations, gamma, noise), batches


@given(st.integers(0, 3000))
def test_the_passes_halve_and_spend_the_simulations(simulations):
    for allowed, widths in enumerate(pass_widths(simulations)[2:], 2):
        assert simulations - 1 <= widths.sum() <= simulations
        assert (np.diff(widths) <= 0).all()
        assert widths[:1].sum() == (min(allowed, simulations) if simulations > 1 else 0)


def test_the_passes_are_the_papers():
    widths = pass_widths(200)[16]
    assert widths[widths > 0].tolist() == [16] * 3 + [8] * 6 + [4] * 12 + [2] * 28


@pytest.mark.slow
def test_the_improved_policy_is_the_papers():
    rewards = np.array([1.0, 3.0, 100.0, 100.0])
    prior = [0.5, 0.3, 0.2, 0]

    def step(states, actions):
        return states + 1, rewards[actions], np.zeros(len(states), bool)

    result, _ = searched(step, prior, 2, value=lambda states: 4 * states + 2, gamma=0.5)
    # The two likeliest are tried, and are worth 1 + 3 and 3 + 3. The third is given the mean of
    # the root's value and, twice, the prior's average of those.
    untried = (2 + 2 * (0.5 * 4 + 0.3 * 6) / 0.8) / 3
    worth = np.array([4, 6, untried])
    weights = [0.5, 0.3, 0.2] * np.exp(5.1 * (worth - untried) / (6 - untried))
    assert result.policy[0] == pytest.approx([*weights / weights.sum(), 0])
    assert (result.action.item(), result.value.item()) == (1, 6)


def test_with_noise_and_nothing_to_gain_actions_are_drawn_from_the_prior():
    prior = np.array([0.6, 0.3, 0.1])
    noise = np.random.default_rng(0).gumbel(size=(4000, 3))

    def step(states, actions):
        return states + 1, np.zeros(len(states)), states == 2

    result, _ = searched(step, prior, 8, noise=noise, roots=4000)
    assert np.bincount(result.action) / 4000 == pytest.approx(prior, abs=0.025)


def test_one_root_evaluates_its_leaves_in_batches():
    def step(states, actions):
        return states + 1, np.zeros(len(states)), np.zeros(len(states), bool)

    _, batches = searched(step, [1 / 16] * 16, 64)
    assert batches == [1, 16, 8, 8, *[4] * 4, *[2] * 8]


def test_the_search_goes_on_below_each_result_of_chance():
    """After action 1, a coin is shown, and naming it pays 1. Action 0 pays 0.6 at once."""
    rng = np.random.default_rng(0)

    def step(states, actions):
        is_tossed = (states == 0) & (actions == 1)
        coin = is_tossed * rng.integers(1, 3, len(states))
        reward = np.where(states == 0, 0.6 * (actions == 0), actions == states - 1)
        return coin, reward, ~is_tossed, coin

    result, _ = searched(step, [0.5, 0.5], 64, roots=20)
    assert result.action.all()
    assert result.value.min() > 0.8


@pytest.mark.parametrize(("passes_turn", "best"), [(False, 1), (True, 0)])
def test_what_the_other_player_gains_is_a_loss(passes_turn, best):
    def step(states, actions):
        return 1 + actions, (states == 2) * 1.0, states > 0, 0, passes_turn

    assert searched(step, [0.5, 0.5], 8)[0].action.item() == best


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_model_of_connect_four_plays_as_pettingzoo_does():
    from pettingzoo.classic.connect_four.connect_four import raw_env

    draw = [int(x) for x in "010101101010232323323232454545545454666666"]
    rng = np.random.default_rng(0)
    env = raw_env()
    model = ConnectFour()
    rewards = set()
    for game in range(100):
        env.reset()
        seen = env.observe("player_0")
        for move in range(42):
            mover = env.agent_selection
            action = rng.choice(np.flatnonzero(seen["action_mask"])) if game else draw[move]
            states = model.states({"observation": seen["observation"][None]})
            outcome = model.step(states, np.array([action]), rng)
            env.step(action)
            seen = env.observe(env.agent_selection)
            assert all((outcome.observation[key][0] == seen[key]).all() for key in seen)
            assert (outcome.states == model.states(outcome.observation)).all()
            assert outcome.reward == env.rewards[mover]
            assert outcome.terminated == env.terminations[mover]
            if outcome.terminated:
                rewards.add(outcome.reward.item())
                break
    assert rewards == {0, 1}


def test_random_actions_thin_out_over_an_opening_and_are_allowed_ones():
    def guide(_, given):
        rows = len(given["age"])
        return {"prior": np.tile([1 - 1e-9, 1e-9, 0], (rows, 1)), "value": np.zeros(rows)}

    age = np.repeat([0, 2, 4], 2000)
    settings = Settings(0, 1.0, 1.0, random_share=0.1, random_opening=4)
    policy = SearchPolicy(guide, SimpleNamespace(action_space=spaces.Discrete(3)), settings)
    (action,), recorded = policy.act((age[:, None],), Context(np.random.default_rng(0), age, age))
    shares = np.array([1, 1 - 0.5 * 0.9, 0.1])
    assert recorded["search_ignored"].reshape(3, -1).mean(1) == pytest.approx(shares, abs=0.04)
    assert action.reshape(3, -1).mean(1) == pytest.approx(shares / 2, abs=0.04)
