"""Records the current episodes of a group's environments, and replays them in new ones."""

import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollcast.envserver.local.observations import ObservationReader
from rollcast.envserver.recovery.recorded_env import RecordedEnv, Start
from rollcast.envserver.recovery.snapshots import Restoring
from rollcast.proto.spaces import Leaves

_MAX_RECENT_BYTES = 1 << 20
_MAX_RECENT_STEPS = 1024
NOT_REPEATED = "the same start and actions gave other observations or rewards"


@dataclass
class _Episode:
    actions: list[Leaves] = field(default_factory=list)
    """The actions so far, in [steps, ...] parts. Empty once the episode is past the limit."""
    checksums: dict[int, int] = field(default_factory=dict)
    """A running checksum of each leaf of the episode's observations."""

    def observe(self, leaves: Sequence[np.ndarray]) -> None:
        for index, leaf in enumerate(leaves):
            self.checksums[index] = zlib.crc32(leaf.tobytes(), self.checksums.get(index, 0))


class Journal:
    """Records each environment's current episode, so that a new environment can replay it.

    Steps are kept as whole batches, which is cheap, and are now and then sorted into episodes.
    `lengths` is always the number of steps in each environment's episode so far.
    """

    def __init__(
        self,
        envs: Sequence[RecordedEnv],
        reader: ObservationReader,
        split_actions: Callable[[Leaves], Sequence[Any]],
        max_steps: int,
    ) -> None:
        self._envs = envs
        self._reader = reader
        self._split_actions = split_actions
        self._max_steps = max_steps
        self.keeps_steps = True
        self._episodes = [_Episode() for _ in envs]
        self._actions: list[list[np.ndarray]] = []
        self._observations: list[Leaves] = []
        self._room = 1

    def begin(self, observation: Leaves) -> None:
        self.keeps_steps = not all(env.saves_itself for env in self._envs)
        self._actions = []
        self._observations = [observation]
        fitting = _MAX_RECENT_BYTES // max(1, sum(leaf.nbytes for leaf in observation))
        self._room = min(_MAX_RECENT_STEPS, max(8, fitting))

    def add(self, action: Leaves, observation: Leaves) -> bool:
        """Keep a step, and return whether `sort` is due."""
        self._actions.append([leaf.copy() for leaf in action])
        self._observations.append(observation)
        return len(self._actions) >= self._room

    def sort(self, lengths: Sequence[int]) -> None:
        """Move the recent steps to the episodes that are still going on."""
        actions = [np.array(leaf) for leaf in zip(*self._actions, strict=True)]
        observations = [np.array(leaf) for leaf in zip(*self._observations, strict=True)]
        for env, length in enumerate(lengths):
            if length < len(self._observations):
                self._episodes[env] = _Episode()
            episode = self._episodes[env]
            episode.observe([leaf[-length - 1 :, env] for leaf in observations])
            if length > self._max_steps:
                episode.actions = []
            elif length and actions:
                episode.actions.append(tuple(leaf[-length:, env].copy() for leaf in actions))
        self._actions = []
        self._observations = []

    def problem(self, lengths: Sequence[int]) -> str:
        """Return why the group cannot be saved now, or ""."""
        if self.keeps_steps and max(lengths) > self._max_steps:
            return f"an episode is past environment.recovery_steps, {self._max_steps:,}"
        return next((env.problem for env in self._envs if env.problem), "")

    def save(self, lengths: Sequence[int]) -> list[dict[str, Any]]:
        saved = [env.save() | {"attributes": env.changed_attributes()} for env in self._envs]
        if self.keeps_steps:
            self.sort(lengths)
            for own, episode in zip(saved, self._episodes, strict=True):
                own["actions"] = list(map(np.concatenate, zip(*episode.actions, strict=True)))
                own["checksums"] = list(episode.checksums.values())
        return saved

    def episode(self, env: int, lengths: Sequence[int]) -> tuple[Start, Sequence[Any]]:
        """Return how an environment's episode began, and its actions since."""
        self.sort(lengths)
        actions = tuple(map(np.concatenate, zip(*self._episodes[env].actions, strict=True)))
        return self._envs[env].start(), self._split_actions(actions) if actions else ()

    def load(
        self, saved: Sequence[dict[str, Any]], returns: Sequence[float]
    ) -> Generator[None, None, Restoring]:
        """Restore freshly reset environments to the saved episodes. Yield after each step."""
        if self.keeps_steps:
            self.sort([0] * len(saved))
        doubt = ""
        for index, (env, own) in enumerate(zip(self._envs, saved, strict=True)):
            first = env.load(own)
            yield
            if not self.keeps_steps:
                if not doubt and (path := env.first_difference(own["attributes"])):
                    doubt = f"{path} was not the same after load_state"
                continue
            if first:
                self._episodes[index] = _Episode()
                self._episodes[index].observe(self._leaves(*first))
            episode = self._episodes[index]
            total = yield from self._play(env, tuple(own["actions"]), episode)
            if total != returns[index] or list(episode.checksums.values()) != own["checksums"]:
                return Restoring(mismatch=NOT_REPEATED)
            if not doubt and (path := env.first_difference(own["attributes"])):
                doubt = f"{path} was not the same after the episode was played again"
        return Restoring(doubt=doubt)

    def _play(
        self, env: RecordedEnv, actions: Leaves, episode: _Episode
    ) -> Generator[None, None, float | None]:
        """Take the actions, and return the total reward, or None if the episode ended."""
        total = 0.0
        if not actions:
            return total
        episode.actions.append(actions)
        for action in self._split_actions(actions):
            observation, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                return None
            episode.observe(self._leaves(observation, info))
            total += float(reward)
            yield
        return total

    def _leaves(self, observation: Any, info: dict[str, Any]) -> Leaves:
        return self._reader.cast(self._reader(observation, info))
