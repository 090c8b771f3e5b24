"""A team's learners on ranks whose games give it very different numbers of turns."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from games import GAMES

from rollcast.agents import Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.teams.roster import make_teams
from rollcast.agents.teams.team_learner import TeamLearner
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Status

UNROLL = 16
ROUNDS = 20


class ThreadRank:
    def __init__(self, rank, barrier, arrays):
        self.rank = rank
        self.size = barrier.parties
        self._barrier = barrier
        self._arrays = arrays

    def gather(self, array):
        self._arrays[self.rank] = array
        self._barrier.wait()
        everyone = np.stack([self._arrays[rank] for rank in range(self.size)])
        self._barrier.wait()
        return everyone


def rollout_of(rank, number, every):
    """An endless game in which player a acts at every `every`th step, and sees (step, rank)."""
    steps = np.arange(number * UNROLL, (number + 1) * UNROLL + 1)
    status = np.zeros((UNROLL + 1, 1, 3), np.int8)
    status[steps % every == 0, 0, 0] = Status.ACTING
    seen = np.zeros((UNROLL + 1, 1, 3, 2), np.int64)
    seen[:, 0, 0, 0] = steps
    seen[..., 1] = rank
    frames = status, np.zeros(status.shape), seen
    no_end = np.zeros((UNROLL, 1), bool)
    return Rollout(
        group=rank,
        version=0,
        frames=frames,
        age=steps[:, None],
        reward=np.zeros((UNROLL, 1), np.float32),
        terminated=no_end,
        truncated=no_end,
        final_frames=tuple(x[:0, 0] for x in frames),
        recorded={"is_current": np.ones((UNROLL, 1, 3), bool)},
    )


@pytest.mark.parametrize("every", [(1, 16), (1000, 1), (1, 7, 2, 16)])
def test_each_turn_is_learned_from_once_and_leads_to_its_own_next_turn(every):
    game = describe(Recipe(f"{GAMES}:ScriptedParallel"))
    team, _ = make_teams(game, {"a": ["a"], "others": ["b", "c"]})
    barrier = Barrier(len(every), timeout=30)
    arrays = {}

    def learned_on(rank):
        rollouts = []
        agent = SimpleNamespace(
            description=team.description,
            config=SimpleNamespace(unroll=UNROLL, minibatch=1),
            learner=lambda _: SimpleNamespace(
                update_path="", update=lambda given, _: rollouts.extend(given) or {}
            ),
        )
        learner = TeamLearner(team, agent, Rank(None, ThreadRank(rank, barrier, arrays), 0, 1))
        for number in range(ROUNDS):
            learner.update([rollout_of(rank, number, every[rank])], 0)
        return rollouts

    with ThreadPoolExecutor(len(every)) as pool:
        by_rank = list(pool.map(learned_on, range(len(every))))
    assert len({tuple(len(x.reward) for x in rollouts) for rollouts in by_rank}) == 1
    turns = []
    for rollout in (x for rollouts in by_rank for x in rollouts):
        following = rollout.frames[0][1:].copy()
        following[rollout.ended] = rollout.final_frames[0]
        for (step, rank), after in zip(rollout.frames[0][:-1, 0], following[:, 0], strict=True):
            assert after.tolist() == [step + every[rank], rank]
            turns.append((step, rank))
    taken = sum(ROUNDS * UNROLL // n for n in every)
    assert taken - len(every) < len(set(turns)) == len(turns) <= taken
