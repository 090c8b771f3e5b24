"""Steps a parallel or a turn-based PettingZoo environment, and gives both one kind of result."""

from collections import Counter
from collections.abc import Hashable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from gymnasium.utils.env_checker import data_equivalence
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel, aec_to_parallel_wrapper

from rollcast.envserver.games.rewards import Payments
from rollcast.proto.description import Status
from rollcast.proto.spaces import MASK_KEY
from rollcast.runtime.errors import RollcastError

_TRUSTED_PACKAGES = "pettingzoo.", "mpe2."


class Seen(NamedTuple):
    """What a player sees when it must act, or as it leaves."""

    status: Status
    observation: Any
    """The player's observation, or None if it has left without a last one."""
    info: Mapping[str, Any]


class Turn(NamedTuple):
    """The result of a game's reset or step. Players that only wait are not in `seen`."""

    seen: dict[Hashable, Seen]
    rewards: Mapping[Hashable, Any]
    is_over: bool = False


class ParallelTurns:
    """Steps a parallel game. The players that act are those in `agents` with an observation."""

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
        """Return the turn with every remaining player truncated, which ends the game."""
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
    """Steps a turn-based game one move at a time. Steps that only remove a player are automatic."""

    def __init__(self, env: AECEnv) -> None:
        self.env = env
        self._payments = Payments()

    def reset(self, seed: int | None, options: dict | None) -> Turn:
        self.env.reset(seed=seed, options=options)
        self._payments = Payments()
        return Turn(self._to_next_move(), {}, not self.env.agents)

    def resume(self) -> Hashable:
        """Return whose turn it is in a state just loaded, and count its rewards as paid."""
        self._payments = Payments(getattr(self.env, "_cumulative_rewards", None))
        return self.env.agent_selection

    def step(self, actions: dict[Hashable, Any]) -> Turn:
        seen = self._move(actions[self.env.agent_selection])
        return Turn(seen, self._payments.take(), not self.env.agents)

    def truncate(self, turn: Turn) -> Turn:
        """Return the turn with every remaining player ended, by truncation if not otherwise."""
        cut = {x: self._see(x, self._ending(x) or Status.TRUNCATED) for x in self.env.agents}
        rewards = Counter(turn.rewards)
        rewards.update(self._payments.take())
        return Turn(turn.seen | cut, rewards, True)

    def _move(self, action: Any) -> dict[Hashable, Seen]:
        mover = self.env.agent_selection
        self.env.step(action)
        self._payments.add_move(mover, self.env.rewards)
        return self._to_next_move()

    def _to_next_move(self) -> dict[Hashable, Seen]:
        """Remove the players that have ended. Return their observations and the next mover's."""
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
                break
            env.step(None)
        return seen

    def _ending(self, player: Hashable) -> Status | None:
        if self.env.terminations[player]:
            return Status.TERMINATED
        return Status.TRUNCATED if self.env.truncations[player] else None

    def _see(self, player: Hashable, status: Status) -> Seen:
        env = self.env
        if type(env).last is not AECEnv.last and player == env.agent_selection:
            reward = env.last(observe=False)[1]
        else:
            reward = getattr(env, "_cumulative_rewards", {}).get(player, 0)
        self._payments.correct(player, reward)
        return Seen(status, env.observe(player), env.infos.get(player) or {})


class CycleTurns(AlternateTurns):
    """Steps a turn-based game as a parallel one, for as long as that changes no observation.

    An action is played only if its player still sees what it chose it on. Once one does not, the
    actions that are left have no effect, and the rest of the game goes one turn at a time.
    """

    def __init__(self, env: AECEnv) -> None:
        super().__init__(env)
        self._shown: dict[Hashable, Any] = {}
        """What each player saw as the cycle began. It is empty once they take turns."""

    def reset(self, seed: int | None, options: dict | None) -> Turn:
        turn = super().reset(seed, options)
        return turn._replace(seen=self._begin_cycle(turn.seen))

    def step(self, actions: dict[Hashable, Any]) -> Turn:
        if not (shown := self._shown):
            return super().step(actions)
        env = self.env
        self._shown = {}
        seen: dict[Hashable, Seen] = {}
        while True:
            mover = env.agent_selection
            del shown[mover]
            seen.pop(mover, None)
            seen |= self._move(actions[mover])
            if not any(x in env.agents and not self._ending(x) for x in shown):
                seen = self._begin_cycle(seen)
                break
            player = env.agent_selection
            if not data_equivalence(shown.get(player), _basis_of(seen[player]), exact=True):
                break
        return Turn(seen, self._payments.take(), not env.agents)

    def _begin_cycle(self, seen: dict[Hashable, Seen]) -> dict[Hashable, Seen]:
        live = [x for x in self.env.agents if not self._ending(x)]
        seen = seen | {x: self._see(x, Status.ACTING) for x in live if x not in seen}
        self._shown = {x: deepcopy(_basis_of(seen[x])) for x in live}
        return seen


def _basis_of(seen: Seen) -> tuple[Any, Any]:
    """Return the observation and the action mask, which are all that a policy reads."""
    return seen.observation, seen.info.get(MASK_KEY)


def _is_known_parallel(game: Any) -> bool:
    kind = type(game)
    if kind.__module__.startswith(_TRUSTED_PACKAGES):
        return bool(getattr(kind, "metadata", {}).get("is_parallelizable"))
    return isinstance(game, ParallelEnv)


def turns_of(env: AECEnv | ParallelEnv) -> AlternateTurns | ParallelTurns:
    """Return a game's stepper. Only PettingZoo's own are trusted to be parallelizable."""
    is_trusted = _is_known_parallel(env.unwrapped)
    if not isinstance(env, ParallelEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            return AlternateTurns(env)
        if not is_trusted:
            return CycleTurns(env)
        env = aec_to_parallel(env)
    if type(env) is aec_to_parallel_wrapper:
        if not is_trusted:
            return CycleTurns(env.aec_env)
        # It would observe for each player, and discard that.
        env.aec_env.last = partial(env.aec_env.last, observe=False)
    return ParallelTurns(env)
