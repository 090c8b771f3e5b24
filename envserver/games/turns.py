"""Steps a parallel or a turn-based PettingZoo environment, and gives both one kind of result."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel, aec_to_parallel_wrapper

from rollcast.proto.description import Status
from rollcast.runtime.errors import RollcastError


class Seen(NamedTuple):
    """What a player sees when it must act, or as it leaves."""

    status: Status
    observation: Any
    """None if a player has left with no last observation."""
    info: Mapping[str, Any]


class Turn(NamedTuple):
    """What a reset or a step has led to. Players that only wait are not in `seen`."""

    seen: dict[Hashable, Seen]
    rewards: Mapping[Hashable, Any]
    is_over: bool = False


class ParallelTurns:
    """A player acts if it is in `agents`, and the last step gave it an observation."""

    def __init__(self, env: ParallelEnv) -> None:
        self.env = env
        self._live: list[Hashable] = []

    def reset(self, seed: int | None, options: dict | None) -> Turn:
        match self.env.reset(seed=seed, options=options):
            case (dict(observations), dict(infos)):
                self._live = []
                return self._turn(observations, {}, {}, {}, infos)
        raise RollcastError("A parallel game's reset must return two dicts: observations, infos.")

    def step(self, actions: dict[Hashable, Any]) -> Turn:
        result = self.env.step(actions)
        if not isinstance(result, tuple) or len(result) != 5:
            raise RollcastError(
                "A parallel game's step must return five dicts: observations, rewards, "
                f"terminations, truncations and infos. It returned {result!r:.200}"
            )
        return self._turn(*result)

    def truncate(self, turn: Turn) -> Turn:
        """Return the turn as the game's last."""
        unseen = Seen(Status.TRUNCATED, None, {})
        cut = {x: turn.seen.get(x, unseen)._replace(status=Status.TRUNCATED) for x in self._live}
        return Turn(turn.seen | cut, turn.rewards, True)

    def _turn(
        self, observations: dict, rewards: dict, terminations: dict, truncations: dict, infos: dict
    ) -> Turn:
        seen = {}
        present = dict.fromkeys(self.env.agents)
        live = []
        for player in dict.fromkeys(self._live) | present:
            if terminations.get(player):
                status = Status.TERMINATED
            elif truncations.get(player):
                status = Status.TRUNCATED
            elif player not in present:
                status = Status.TERMINATED
            else:
                live.append(player)
                if player not in observations:
                    continue
                status = Status.ACTING
            seen[player] = Seen(status, observations.get(player), infos.get(player) or {})
        self._live = live
        return Turn(seen, rewards, not live)


class AlternateTurns:
    """One player acts at a time. The steps that only remove a player are taken at once."""

    def __init__(self, env: AECEnv) -> None:
        self.env = env

    def reset(self, seed: int | None, options: dict | None) -> Turn:
        self.env.reset(seed=seed, options=options)
        return self._turn({})

    def step(self, actions: dict[Hashable, Any]) -> Turn:
        self.env.step(actions[self.env.agent_selection])
        return self._turn(dict(self.env.rewards))

    def truncate(self, turn: Turn) -> Turn:
        """Return the turn as the game's last."""
        cut = {x: self._see(x, self._ending(x) or Status.TRUNCATED) for x in self.env.agents}
        return Turn(turn.seen | cut, turn.rewards, True)

    def _turn(self, rewards: dict[Hashable, Any]) -> Turn:
        env = self.env
        seen: dict[Hashable, Seen] = {}
        while env.agents:
            player = env.agent_selection
            if player in seen:
                raise RollcastError(
                    f"{player} has ended, and is still selected after step(None). Begin the "
                    "game's step with PettingZoo's `self._was_dead_step(action)` for such a player."
                )
            ending = self._ending(player)
            seen[player] = self._see(player, ending or Status.ACTING)
            if not ending:
                return Turn(seen, rewards)
            env.step(None)
        return Turn(seen, rewards, True)

    def _ending(self, player: Hashable) -> Status | None:
        if self.env.terminations[player]:
            return Status.TERMINATED
        return Status.TRUNCATED if self.env.truncations[player] else None

    def _see(self, player: Hashable, status: Status) -> Seen:
        return Seen(status, self.env.observe(player), self.env.infos.get(player) or {})


def turns_of(env: AECEnv | ParallelEnv) -> AlternateTurns | ParallelTurns:
    """Step the game in parallel if it says that it can be."""
    if not isinstance(env, ParallelEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            return AlternateTurns(env)
        env = aec_to_parallel(env)
    if type(env) is aec_to_parallel_wrapper:  # it would observe for each player, and discard that
        env.aec_env.last = partial(env.aec_env.last, observe=False)
    return ParallelTurns(env)
