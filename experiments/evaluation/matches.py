"""Plays a run's policy against another run or any other opponent, from each side of a game."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from rollcast.accel.devices import load_backend
from rollcast.agents.bases.student import names_code
from rollcast.agents.teams.agent import TeamsAgent
from rollcast.agents.teams.policy import Seated, TeamsPolicy
from rollcast.agents.teams.roster import scores_of, sides_of
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.episodes import Progress, open_evaluation_envs, play
from rollcast.experiments.evaluation.loading import trained_agent
from rollcast.experiments.evaluation.opponents import HUMAN, RANDOM, opponent_policy, show_ending
from rollcast.experiments.evaluation.searching import searching_seats
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.restore import check_fits
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream


def _is_run(opponent: str) -> bool:
    return opponent not in (RANDOM, HUMAN) and not names_code(opponent)


def check_opponent(opponent: str | None, checkpoint: str | int | None) -> None:
    """Raise if a checkpoint is named for an opponent that is not a run."""
    if checkpoint is not None and not (opponent and _is_run(opponent)):
        raise RollcastError("--against-checkpoint is of another run. Name it with --against RUN.")


def play_against(
    run: RunFolder,
    settings: Settings,
    which: str | int | None,
    opponent: str,
    opponent_checkpoint: str | int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Return each side's wins, draws and losses, over `testing.episodes` games from that side.

    Against a run or a script, runs draw their actions, since greedy players would repeat one game.
    """
    config = for_test(run, settings)
    checkpoint = run.checkpoint(which)
    game = checkpoint.description
    if len(game.players) < 2:
        raise RollcastError(f"{game.name} has one player, so it has no opponent. Drop --against.")
    agent, ours = _seated(config, checkpoint)
    wanted = config.testing
    is_searched = wanted.search > 0
    if opponent == HUMAN and "testing.episodes" not in settings:
        wanted = updated(wanted, episodes=1)
    if not _is_run(opponent):
        rng = stream(config.seed, "random opponent")
        theirs = [Seated(x, opponent_policy(opponent, x.description, rng)) for x in agent.teams]
    else:
        other = RunFolder.find_one(opponent)
        other_config = for_test(other, {})
        other_checkpoint = other.checkpoint(opponent_checkpoint)
        check_fits(other_checkpoint, game)
        _, theirs = _seated(other_config, other_checkpoint)
        is_searched |= other_config.testing.search > 0
    if opponent not in (RANDOM, HUMAN):
        wanted = updated(wanted, stochastic=True)
    sides = {}
    with ExitStack() as stack:
        envs = open_evaluation_envs(config.environment, game.name, stack, is_searched)
        envs = envs._replace(capacity=1) if opponent == HUMAN else envs
        check_fits(checkpoint, envs.description)
        for name, players in sides_of(game, agent.teams).items():
            on_side = np.isin(np.arange(len(game.players)), players)
            policy = TeamsPolicy(game, [*_only(ours, on_side), *_only(theirs, ~on_side)])
            if opponent == HUMAN:
                ending = partial(show_ending, list(_only(theirs, ~on_side)), on_side)
                played = play(envs, policy, wanted, config.seed, "match", keep=ending)
            else:
                played = play(envs, policy, wanted, config.seed, "match", progress=progress)
            returns = np.array([episode.player_returns for episode in played])
            scores = scores_of(returns, np.broadcast_to(on_side, returns.shape)).tolist()
            sides[name] = {
                "wins": scores.count(1),
                "draws": scores.count(0.5),
                "losses": scores.count(0),
                "mean_return": float(returns[:, on_side].mean()),
            }
    steps = checkpoint.counters.steps
    return {
        "environment": game.name,
        "checkpoint_steps": steps,
        "against": opponent,
        "sides": sides,
    }


def _seated(config: Config, checkpoint: Checkpoint) -> tuple[TeamsAgent, list[Seated]]:
    agent: Any = trained_agent(config, checkpoint)[0]
    if search := config.testing.search:
        return agent, searching_seats(agent, checkpoint.state, search, config.seed)
    return agent, agent.seated(load_backend(), checkpoint.weights)


def _only(seated: Sequence[Seated], is_wanted: np.ndarray) -> Iterator[Seated]:
    """Yield each policy that acts for a wanted player, restricted to the wanted players."""
    for team, policy, *_ in seated:
        if len(players := team.players[is_wanted[team.players]]):
            yield Seated(team._replace(players=players), policy)
