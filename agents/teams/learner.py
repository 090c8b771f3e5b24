"""The learner of a game: one for each team, with the pool of self-play and the teams' returns."""

from collections.abc import Mapping, Sequence

import numpy as np

from rollcast.agents.common.interface import Learner, NamedArrays, Rank, copy_arrays
from rollcast.agents.common.layout import Place
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.common.team_settings import SelfPlayConfig
from rollcast.agents.teams.policy import IS_CURRENT, OPPONENT_RATING
from rollcast.agents.teams.roster import Team, of_team, scores_of, team_part
from rollcast.agents.teams.self_play import Pool, expected_score, rating_change
from rollcast.agents.teams.team_learner import FrozenLearner
from rollcast.agents.teams.transitions import game_returns
from rollcast.runtime.progress import RATING, team_return

_RECENT_GAMES = 100


class TeamsLearner(Learner):
    def __init__(
        self,
        teams: Sequence[Team],
        learners: Mapping[str, Learner],
        self_play: SelfPlayConfig,
        rank: Rank,
    ) -> None:
        self._teams = teams
        self._learners = learners
        self._learning = [name for name, x in learners.items() if not isinstance(x, FrozenLearner)]
        self._rank = rank
        self._pool = None
        if self_play.pool:
            self._pool = Pool(self_play, rank.seed, self._weights_of(self._learning))
        self._returns = np.zeros((rank.envs, sum(len(team.players) for team in teams)))
        self._recent = np.zeros((0, len(teams)))
        """Each team's return in the run's latest games, or NaN where a past version played."""
        self.update_path = "; ".join(f"{name}: {x.update_path}" for name, x in learners.items())

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        metrics = self._count_games(rollouts)
        if pool := self._pool:
            if pool.is_due(steps):
                pool.add(self._weights_of(self._learning), steps)
            pool.draw(steps)
            metrics |= {RATING: pool.rating.item(), "self_play/pool": pool.size}
        samples = 0.0
        for name in self._learning:
            own = self._learners[name].update(rollouts, steps)
            samples += own.pop("train/samples")
            prefix = f"teams/{name}/" if len(self._learning) > 1 else ""
            metrics |= {prefix + key: value for key, value in own.items()}
        return metrics | {"train/samples": samples}

    def weights(self) -> NamedArrays:
        return self._weights_of(list(self._learners)) | (
            self._pool.opponent() if self._pool else {}
        )

    def state(self) -> NamedArrays:
        """Return the teams' states, and `parameters` that joins theirs so one hash covers all."""
        state = self._pool.state() if self._pool else {}
        for name, learner in self._learners.items():
            state |= of_team(name, learner.state())
        return self._with_joined_parameters(state)

    def layout(self) -> dict[str, Place]:
        """Return where each tensor lies in its own team's parameters, with the teams sorted."""
        places: dict[str, Place] = {}
        for name in sorted(self._learning):
            places |= of_team(name, self._learners[name].layout())
        return places

    def with_own_frozen_teams(self, state: NamedArrays) -> NamedArrays:
        """Return another run's state, with this run's frozen teams in place of that one's."""
        for name in self._learners.keys() - self._learning:
            theirs = of_team(name, team_part(name, state))
            state = {key: x for key, x in state.items() if key not in theirs}
            state |= of_team(name, self._learners[name].state())
        return self._with_joined_parameters(state)

    def expect(self, state: NamedArrays) -> None:
        for name, learner in self._learners.items():
            learner.expect(team_part(name, state))

    def restore(self, state: NamedArrays, steps: int) -> None:
        for name, learner in self._learners.items():
            learner.restore(team_part(name, state), steps)
        copy_arrays(state, into=self._pool.state() if self._pool else {})

    def experience(self, column: int) -> NamedArrays:
        saved: NamedArrays = {}
        for name, learner in self._learners.items():
            saved |= of_team(name, learner.experience(column))
        return saved

    def restore_experience(self, column: int, experience: NamedArrays) -> None:
        for name, learner in self._learners.items():
            learner.restore_experience(column, team_part(name, experience))

    def unfinished(self) -> NamedArrays | None:
        saved = {"returns": self._returns, "recent": self._recent}
        for name in self._learning:
            if (own := self._learners[name].unfinished()) is None:
                return None
            saved |= of_team(name, own)
        return saved

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        self._returns[...] = unfinished["returns"]
        self._recent = unfinished.get("recent", self._recent)
        for name in self._learning:
            self._learners[name].restore_unfinished(team_part(name, unfinished))

    def _with_joined_parameters(self, state: NamedArrays) -> NamedArrays:
        parts = [team_part(name, state).get("parameters", ()) for name in self._learners]
        return state | {"parameters": np.concatenate([np.ravel(x) for x in parts])}

    def _weights_of(self, names: Sequence[str]) -> NamedArrays:
        weights: NamedArrays = {}
        for name in names:
            weights |= of_team(name, self._learners[name].weights())
        return weights

    def _count_games(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Add the finished games to each team's recent returns, and to the rating."""
        rated = np.zeros(2)
        games = []
        for rollout in rollouts:
            columns = self._rank.columns(rollout)
            returns, self._returns[columns] = game_returns(rollout, self._returns[columns])
            is_current = rollout.recorded[IS_CURRENT][rollout.ended]
            step, _ = rollout.ended.nonzero()
            means = [self._mean_return(team, returns, is_current) for team in self._teams]
            games.append(np.column_stack([step, np.full(len(step), rollout.group), *means]))
            against_past = ~is_current.all(axis=1)
            if self._pool and against_past.any():
                scores = scores_of(returns[against_past], is_current[against_past])
                opponent = rollout.recorded[OPPONENT_RATING][rollout.ended][against_past]
                expected = expected_score(self._pool.rating.item(), opponent)
                rated += len(scores), (scores - expected).sum()
        if self._pool:
            self._pool.rating += rating_change(*self._rank.collective.gather(rated).sum(axis=0))
        self._add_recent(np.vstack(games))
        return {
            team_return(team.name): float(np.nanmean(returns))
            for team, returns in zip(self._teams, self._recent.T, strict=True)
            if not np.isnan(returns).all()
        }

    def _mean_return(self, team: Team, returns: np.ndarray, is_current: np.ndarray) -> np.ndarray:
        own = is_current[:, team.players] | (team.name not in self._learning)
        with np.errstate(invalid="ignore"):
            return (returns[:, team.players] * own).sum(axis=1) / own.sum(axis=1)

    def _add_recent(self, games: np.ndarray) -> None:
        """Add every rank's games, which are rows of the step, the group and each team's return.

        They go in the order of the run's episodes, so that both means are of the same games.
        """

        def latest(games: np.ndarray) -> np.ndarray:
            return games[np.lexsort((games[:, 1], games[:, 0]))[-_RECENT_GAMES:]]

        blanks = np.full((_RECENT_GAMES, games.shape[1]), -1.0)
        by_rank = self._rank.collective.gather(latest(np.vstack([blanks, games])))
        games = latest(np.concatenate(by_rank))
        self._recent = np.vstack([self._recent, games[games[:, 0] >= 0, 2:]])[-_RECENT_GAMES:]
