"""Feeds one team's learner with that team's transitions, or stands in for a frozen team's."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollcast.agents.common.interface import Agent, Learner, NamedArrays, Rank
from rollcast.agents.common.layout import Place
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.common.settings import OffPolicyConfig
from rollcast.agents.teams.balance import evened_out
from rollcast.agents.teams.roster import Team, team_part
from rollcast.agents.teams.transitions import OpenActions, packed, team_transitions
from rollcast.proto.codec import prefixed, unprefixed
from rollcast.runtime.seeding import stream


def rows_to_take(waiting: int, width: int, unroll: int, minibatch: int) -> int:
    """Return how many rows of `width` to learn from, when `waiting` transitions are ready.

    A short round waits for a whole minibatch, and leaves a small remainder for the next round.
    """
    rows = waiting // width
    if rows >= unroll:
        return unroll
    whole = minibatch // math.gcd(minibatch, width)
    if rows * width < minibatch:
        return 0
    return rows - rows % whole if 4 * (rows % whole) <= rows else rows


class TeamLearner(Learner):
    """Runs one team's learner, which sees each seat of each game as an environment."""

    def __init__(self, team: Team, agent: Agent, rank: Rank) -> None:
        self._team = team
        self._agent = agent
        self._rank = rank
        self._width = rank.envs * len(team.players)
        seed = int(stream(rank.seed, "team", int(team.players[0])).integers(2**62))
        self._learner = agent.learner(replace(rank, envs=self._width, seed=seed))
        self.update_path = self._learner.update_path
        self._open: dict[int, OpenActions] = {}
        self._waiting: list[NamedArrays] = []
        self._unused_steps = 0
        """This rank's game steps since the team last learned."""
        self._metrics: dict[str, float] = {}

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        collective = self._rank.collective
        steps -= collective.size * self._unused_steps
        with_state = self._agent.description.critic_state is not None
        for rollout in rollouts:
            self._forget_what_was_recorded_otherwise(rollout)
            earlier = self._open.get(rollout.group)
            found, left_open = team_transitions(rollout, self._team, earlier, with_state)
            self._open[rollout.group] = left_open
            self._waiting.append(found)
            self._unused_steps += rollout.steps
        waiting = {key: np.concatenate([x[key] for x in self._waiting]) for key in self._waiting[0]}

        # Every rank must take the same number of gradient steps, so all take the same rows.
        config = self._agent.config
        waiting, fewest = evened_out(waiting, self._width, collective)
        has_replay = isinstance(config, OffPolicyConfig)
        share = 1 if has_replay else (config.minibatch or 0) // collective.size or 1
        rows = rows_to_take(fewest, self._width, config.unroll, share)
        self._waiting = [{key: x[rows * self._width :] for key, x in waiting.items()}]
        if not rows:
            return self._metrics | {"train/samples": 0}
        rollout = packed(waiting, rows, self._width, collective.rank, self._unused_steps)
        self._unused_steps = 0
        self._metrics = self._learner.update([rollout], steps)
        return {"train/samples": rollout.reward.size} | self._metrics

    def weights(self) -> NamedArrays:
        return self._learner.weights()

    def state(self) -> NamedArrays:
        return self._learner.state()

    def layout(self) -> dict[str, Place]:
        return self._learner.layout()

    def expect(self, state: NamedArrays) -> None:
        self._learner.expect(state)

    def restore(self, state: NamedArrays, steps: int) -> None:
        self._learner.restore(state, steps)

    def experience(self, column: int) -> NamedArrays:
        members = len(self._team.players)
        saved: NamedArrays = {}
        for member in range(members):
            saved |= prefixed(str(member), self._learner.experience(column * members + member))
        return saved

    def restore_experience(self, column: int, experience: NamedArrays) -> None:
        members = len(self._team.players)
        for member in range(members):
            if own := unprefixed(str(member), experience):
                self._learner.restore_experience(column * members + member, own)

    def unfinished(self) -> NamedArrays | None:
        if (inner := self._learner.unfinished()) is None:
            return None
        saved = prefixed("learner", inner) | {"counts": np.array([self._unused_steps, *self._open])}
        for group, (is_open, reward, arrays) in self._open.items():
            parts = {"is_open": is_open, "reward": reward} | prefixed("arrays", arrays)
            saved |= prefixed(f"open.{group}", parts)
        return saved | prefixed("waiting", self._waiting[0] if self._waiting else {})

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        self._learner.restore_unfinished(unprefixed("learner", unfinished))
        self._unused_steps, *groups = unfinished["counts"].tolist()
        for group in groups:
            parts = unprefixed(f"open.{group}", unfinished)
            arrays = unprefixed("arrays", parts)
            self._open[group] = OpenActions(parts["is_open"], parts["reward"], arrays)
        if waiting := unprefixed("waiting", unfinished):
            self._waiting = [waiting]

    def _forget_what_was_recorded_otherwise(self, rollout: Rollout) -> None:
        """Drop a checkpoint's unfinished turns if the policy now records other arrays."""
        names = team_part(self._team.name, rollout.recorded).keys()
        earlier = self._open.get(rollout.group)
        if earlier and unprefixed("recorded", earlier.arrays).keys() != names:
            self._open.clear()
            self._waiting.clear()


class FrozenLearner(Learner):
    """Holds another run's arrays, so that this run's checkpoints have them."""

    update_path = "frozen"

    def __init__(self, weights: NamedArrays, state: NamedArrays) -> None:
        self._weights = weights
        self._state = {k: np.array(x) for k, x in state.items() if not k.startswith("optimizer.")}

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        return {}

    def weights(self) -> NamedArrays:
        return dict(self._weights)

    def state(self) -> NamedArrays:
        return self._state
