"""Plays a run's policy against random play or another run, from each side of a game."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from rollcast.accel.devices import load_backend
from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.teams.agent import TeamsAgent
from rollcast.agents.teams.policy import Seated, TeamsPolicy
from rollcast.agents.teams.roster import scores_of, sides_of
from rollcast.envserver.check.random_play import random_action
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.episodes import Progress, open_evaluation_envs, play
from rollcast.experiments.evaluation.loading import trained_agent
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.restore import check_fits
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream

RANDOM = "random"


class _RandomPolicy(Policy):
    def __init__(self, description: Description, rng: np.random.Generator) -> None:
        self._description = description
        self._rng = rng

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        latest = tuple(leaf[:, -1] for leaf in observation)
        return random_action(self._description, latest, self._rng), {}


def play_against(
    run: RunFolder,
    settings: Settings,
    which: str | int | None,
    opponent: str,
    opponent_checkpoint: str | int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Return each side's wins, draws and losses, over `testing.episodes` games from that side.

    Against a run, both draw their actions, since greedy players would repeat one game.
    """
    config = for_test(run, settings)
    checkpoint = run.checkpoint(which)
    game = checkpoint.description
    if len(game.players) < 2:
        raise RollcastError(f"{game.name} has one player, so it has no opponent. Drop --against.")
    agent, ours = _seated(config, checkpoint)
    wanted = config.testing
    if opponent == RANDOM:
        rng = stream(config.seed, "random opponent")
        theirs = [Seated(team, _RandomPolicy(team.description, rng)) for team in agent.teams]
    else:
        other = RunFolder.find_one(opponent)
        other_checkpoint = other.checkpoint(opponent_checkpoint)
        check_fits(other_checkpoint, game)
        _, theirs = _seated(for_test(other, {}), other_checkpoint)
        wanted = updated(wanted, stochastic=True)
    sides = {}
    with ExitStack() as stack:
        envs = open_evaluation_envs(config.environment, game.name, stack)
        check_fits(checkpoint, envs.description)
        for name, players in sides_of(game, agent.teams).items():
            on_side = np.isin(np.arange(len(game.players)), players)
            policy = TeamsPolicy(game, [*_only(ours, on_side), *_only(theirs, ~on_side)])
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
    return agent, agent.seated(load_backend(), checkpoint.weights)


def _only(seated: Sequence[Seated], is_wanted: np.ndarray) -> Iterator[Seated]:
    """Yield the policies that act for any of the flagged players, each for those alone."""
    for team, policy, *_ in seated:
        if len(players := team.players[is_wanted[team.players]]):
            yield Seated(team._replace(players=players), policy)
