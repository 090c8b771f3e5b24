"""A scripted game with a late joiner, an early death and delayed rewards, worked out by hand."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from games import GAMES
from hypothesis import given
from hypothesis import strategies as st

from rollcast.accel.devices import load_backend
from rollcast.actors.collector import Collector, reset_group
from rollcast.agents import Rank
from rollcast.agents.bases.registry import make_agent
from rollcast.agents.common.returns import gae
from rollcast.agents.teams.roster import scores_of
from rollcast.agents.teams.self_play import expected_score, rating_change
from rollcast.agents.teams.team_learner import rows_to_take
from rollcast.agents.teams.transitions import game_returns, packed, team_transitions
from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.learner.collective import SingleRank
from rollcast.proto.connection import wait_for
from rollcast.proto.step_options import StepOptions

KINDS = ["ScriptedTurns", "ScriptedParallel"]
A, B, C = range(3)
# (player, turn): the reward, the turn of the next observation, and whether it terminated.
BY_HAND = {
    (A, 0): (1 + 2 + 4, 3, False),  # two of these arrive on the others' turns
    (A, 3): (-32, None, True),  # it loses on c's turn
    (B, 1): (8, None, True),  # it dies early
    (C, 2): (16, 4, False),  # it joins late
    (C, 4): (64, 5, False),  # it is truncated
}


def played(kind, lengths, envs=1, limit=None):
    """Return the game's one team, and successive rollouts of these lengths."""
    recipe = Recipe(f"{GAMES}:{kind}", max_episode_steps=limit)
    agent = make_agent({"name": "ppo", "hidden": [2]}, describe(recipe))
    weights = agent.learner(Rank(load_backend(), SingleRank(), 0, envs)).weights()
    policy = agent.rollout_policy(load_backend(), weights)
    rollouts = []
    with closing(InlineLink(recipe, envs, StepOptions())) as link:
        carry = wait_for(reset_group(link, range(envs), 1))
        for length in lengths:
            collector = Collector(link, policy, carry, length, np.random.default_rng(0))
            wait_for(collector.collect())
            rollouts.append(collector.rollout(0, 0))
            carry = collector.carry()
    return agent.teams[0], rollouts


def transitions_of(team, rollouts):
    left_open = None
    parts = []
    for rollout in rollouts:
        found, left_open = team_transitions(rollout, team, left_open)
        parts.append(found)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def summaries(observation, reward, following, terminated):
    rows = zip(observation.tolist(), reward.tolist(), following.tolist(), terminated, strict=True)
    return [
        ((player, turn), (paid, None if ended else after[0], ended))
        for (turn, player), paid, after, ended in rows
    ]


def summary_of(found):
    names = "frames.0", "reward", "next_frames.0", "terminated"
    return summaries(*(found[name] for name in names))


@pytest.mark.parametrize("kind", KINDS)
def test_the_returns_are_those_worked_out_by_hand(kind):
    rollout = packed(transitions_of(*played(kind, [5])), 5, 1, 0, 5)
    assert rollout.frames[0][:5, 0].tolist() == [[0, A], [3, A], [1, B], [2, C], [4, C]]
    # Only c's last observation is worth anything: 10.
    next_value = np.zeros((5, 1), np.float32)
    next_value[rollout.ended] = 10 * (rollout.final_frames[0] == [5, C]).all(axis=1)
    returns = gae(
        reward=rollout.reward,
        value=np.zeros((5, 1), np.float32),
        next_value=next_value,
        terminated=rollout.terminated,
        truncated=rollout.truncated,
        gamma=0.5,
        lam=1,
    )
    assert returns[:, 0].tolist() == [7 - 32 / 2, -32, 8, 16 + 69 / 2, 64 + 10 / 2]


@pytest.mark.slow
@given(st.sampled_from(KINDS), st.lists(st.integers(1, 8), max_size=5), st.integers(1, 3))
def test_where_rollouts_end_changes_no_transition(kind, lengths, envs):
    lengths.append(5 - sum(lengths) % 5)
    team, rollouts = played(kind, lengths, envs)
    games = envs * sum(lengths) // 5
    assert sorted(summary_of(transitions_of(team, rollouts))) == sorted([*BY_HAND.items()] * games)
    returns = []
    so_far = np.zeros((envs, 3))
    for rollout in rollouts:
        ended, so_far = game_returns(rollout, so_far)
        returns += ended.tolist()
    assert returns == [[7 - 32, 8, 16 + 64]] * games


@pytest.mark.slow
@given(st.integers(1, 7), st.integers(1, 4))
def test_packing_keeps_each_transition_and_joins_only_a_players_own(length, width):
    found = transitions_of(*played("ScriptedTurns", [7, 3, 10], envs=2))
    rollout = packed(found, length, width, 0, 1)
    following = rollout.frames[0][1:].copy()
    following[rollout.ended] = rollout.final_frames[0]
    parts = rollout.frames[0][:-1], rollout.reward, following, rollout.terminated
    by_column = (x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for x in parts)
    assert summaries(*by_column) == summary_of(found)[: length * width]
    assert rollout.ended[-1].all()
    assert ((rollout.age[1:] == 0) == rollout.ended).all()


def test_an_action_that_a_fault_left_open_is_dropped():
    team, (before_fault,) = played("ScriptedTurns", [2])
    _, (new_game,) = played("ScriptedTurns", [5])
    assert dict(summary_of(transitions_of(team, [before_fault, new_game]))) == BY_HAND
    _, so_far = game_returns(before_fault, np.zeros((1, 3)))
    assert game_returns(new_game, so_far)[0].tolist() == [[-25, 8, 80]]


def test_a_time_limit_truncates_those_who_wait_too():
    found = transitions_of(*played("ScriptedTurns", [2], limit=2))
    assert summary_of(found) == [((A, 0), (3, 2, False)), ((B, 1), (0, 2, False))]
    assert found["truncated"].all()


def test_a_past_versions_actions_are_not_learned_from():
    team, (rollout,) = played("ScriptedTurns", [5])
    is_current = np.broadcast_to([False, True, False], (5, 1, 3))
    rollout = replace(rollout, recorded=rollout.recorded | {"is_current": is_current})
    assert summary_of(transitions_of(team, [rollout])) == [((B, 1), BY_HAND[B, 1])]


@pytest.mark.parametrize(
    ("waiting", "rows"), [(15, 0), (16, 4), (31, 7), (39, 8), (128, 32), (500, 32)]
)
def test_a_short_round_is_rounded_to_minibatches_if_that_leaves_little(waiting, rows):
    assert rows_to_take(waiting, width=4, unroll=32, minibatch=16) == rows


def test_a_side_wins_with_a_higher_mean_return_than_the_others():
    returns = np.array([[1, 1, -1], [0, 0, 0], [0.1 + 0.2, 0.3, 0.3], [-1, 3, 2]])
    on_side = np.broadcast_to([True, True, False], returns.shape)
    assert scores_of(returns, on_side).tolist() == [1, 0.5, 0.5, 0]


def test_the_rating_settles_where_it_predicts_the_results():
    rating = 0.0
    for _ in range(50):
        surplus = 1000 * (10 / 11 - expected_score(rating, np.array(100.0)))
        rating += rating_change(1000, surplus)
    assert rating == pytest.approx(500, abs=1)  # odds of 10 to 1 are 400 points
