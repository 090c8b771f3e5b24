"""Replay that stores each frame once.

Each environment has a ring of slots, and an episode fills slots in a row: one for each step, and
one more, with no action, for its last observation. The newest slot has no action either. A step's
successors are the slots after it, up to the first with no action, so nothing spans two episodes.
"""

from collections.abc import Sequence

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.data.hindsight import RelabelledGoals
from rollcast.proto.codec import numbered, prefixed, unprefixed
from rollcast.proto.spaces import Leaves


class Replay:
    """A ring of `rows` slots for each environment. A slot's number is `row * envs + env`."""

    def __init__(
        self,
        rows: int,
        envs: int,
        stack: int,
        hindsight: RelabelledGoals | None = None,
        info_keys: Sequence[str] = (),
        state_size: int = 0,
        burn_in: int = 0,
    ) -> None:
        """Make empty rings. With a `state_size`, steps keep their state and `burn_in` slots."""
        self.hindsight = hindsight
        self.burn_in = burn_in
        self.relabelled_slots = np.empty(0, np.int64)
        """The slots that the latest `insert` gave goals to. They may be from earlier rollouts."""
        self._rows = rows
        self._envs = envs
        self._stack = stack
        self._reach = stack + burn_in
        """The number of slots that reading a step needs, up to and including its own."""
        self._frames: Leaves = ()
        self._action = np.empty(0)
        self._age = np.zeros((rows, envs), np.int32)
        self._reward = np.zeros((rows, envs), np.float32)
        self._terminated = np.zeros((rows, envs), bool)
        self._has_action = np.zeros((rows, envs), bool)
        self._info = {key: np.zeros((rows, envs), np.float32) for key in info_keys}
        self._state = {"state": np.zeros((rows, envs, state_size), "f4")} if state_size else {}
        self._newest = np.zeros(envs, np.int64)  # a row count that does not wrap round

    @staticmethod
    def min_rows(unroll: int, stack: int, burn_in: int = 0) -> int:
        """Return the rows that hold one rollout of one-step episodes, and what its first reads."""
        return 2 * (unroll + stack) + burn_in

    def insert(self, rollout: Rollout, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Store a rollout. Return its steps' [T, B] slots, and the slots that now hold no step."""
        action = rollout.recorded["action"]
        ended = rollout.ended
        if not self._frames:
            self._frames = tuple(self._new_ring(leaf) for leaf in rollout.frames)
            self._action = self._new_ring(action)
        # After a fault the newest slot stays, as the last observation of the episode that was cut.
        newest = self._newest[columns]
        cut = (rollout.age[0] == 0) & (self._age[newest % self._rows, columns] > 0)
        position = np.cumsum([newest + cut, *(1 + ended)], axis=0)
        self._newest[columns] = position[-1]
        rows = position % self._rows
        t, env = np.nonzero(ended)
        steps = (rows[:-1], columns)
        finals = ((rows[t, env] + 1) % self._rows, columns[env])

        for ring, frames, last in zip(
            self._frames, rollout.frames, rollout.final_frames, strict=True
        ):
            ring[rows, columns] = frames[self._stack - 1 :]
            ring[finals] = last
        self._age[rows, columns] = rollout.age
        self._age[finals] = rollout.age[t, env] + 1
        self._action[steps] = action
        self._reward[steps] = rollout.reward
        self._terminated[steps] = rollout.terminated
        self._has_action[steps] = True
        for key, ring in self._info.items():
            ring[steps] = rollout.info(key)
        for name, ring in self._state.items():
            ring[steps] = rollout.recorded[name]

        # Drop the oldest steps too, if they read slots that were just overwritten.
        ahead = (rows[-1] + np.arange(self._reach)[:, None]) % self._rows, columns
        self._has_action[finals] = False
        self._has_action[ahead] = False
        if self.hindsight:
            self.hindsight.forget(*steps)
            self._store_relabelled(rollout, position[t, env], columns[env])
        emptied = np.concatenate([self._slots(*finals), self._slots(*ahead).ravel()])
        return self._slots(*steps), emptied

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return slots sampled uniformly from those that hold a step."""
        used = min(self._rows, int(self._newest.max())) * self._envs
        slots = np.empty(0, np.int64)
        while len(slots) < size:
            candidates = rng.integers(used, size=2 * size)
            slots = np.concatenate([slots, candidates[self._has_action.take(candidates)]])
        return slots[:size]

    def export(self, column: int) -> NamedArrays:
        """Return views of one environment's ring, without the slots that were never used."""
        if not self._frames:
            return {}
        used = slice(self._newest[column] + 1)
        rings = {name: x[used, column] for name, x in self.rings().items()}
        return rings | {"position": np.array([self._newest[column], self._rows])}

    def restore(self, column: int, saved: NamedArrays) -> None:
        """Load what `export` returned. Raise ValueError if it does not fit."""
        newest, rows = saved["position"].tolist()
        if rows != self._rows and newest + self._reach >= min(rows, self._rows):
            raise ValueError(f"it has {rows:,} slots an environment, not {self._rows:,}")
        if not self._frames:
            leaves = (saved[f"frames.{leaf}"] for leaf in range(len(unprefixed("frames", saved))))
            self._frames = tuple(self._new_ring(leaf[None]) for leaf in leaves)
            self._action = self._new_ring(saved["action"][None])
        for name, ring in self.rings().items():
            if name not in saved or saved[name].shape[1:] != ring.shape[2:]:
                raise ValueError(
                    "it was collected with other settings of agent.hindsight, agent.info_keys or "
                    "agent.recurrent"
                )
            ring[: len(saved[name]), column] = saved[name]
        self._newest[column] = newest

    def filled_slots(self, column: int) -> np.ndarray:
        """Return an environment's slots that hold a step."""
        return self._slots(np.flatnonzero(self._has_action[:, column]), np.array(column))

    def rings(self) -> NamedArrays:
        """Return the live [rows, envs, ...] arrays."""
        goals = prefixed("hindsight", self.hindsight.rings) if self.hindsight else {}
        return (
            numbered("frames", self._frames)
            | goals
            | prefixed("info", self._info)
            | self._state
            | {
                "action": self._action,
                "age": self._age,
                "reward": self._reward,
                "terminated": self._terminated,
                "acted": self._has_action,
            }
        )

    def _store_relabelled(self, rollout: Rollout, last: np.ndarray, column: np.ndarray) -> None:
        """Store the ended episodes' relabelled goals. `last` and `column` locate their ends."""
        self.relabelled_slots = np.empty(0, np.int64)
        if not (self.hindsight and rollout.relabelled):
            return
        lengths = rollout.age[:-1][rollout.ended] + 1
        position = np.concatenate(
            [np.arange(1 - n, 1) + end for n, end in zip(lengths, last, strict=True)]
        )
        env = np.repeat(column, lengths)
        first = np.repeat(last + 1 - lengths, lengths)
        achieved_at = first[:, None] + rollout.relabelled["step"] + 1
        # The start of an episode that is longer than the ring has been overwritten.
        is_held = np.minimum(position, achieved_at.min(axis=1)) > self._newest[env] - self._rows
        fields = {name: array[is_held] for name, array in rollout.relabelled.items()}
        achieved = self._frames[self.hindsight.achieved_leaf]
        fields["goal"] = achieved[achieved_at[is_held] % self._rows, env[is_held, None]]
        row = position[is_held] % self._rows
        self.hindsight.store(row, env[is_held], fields)
        self.relabelled_slots = self._slots(row, env[is_held])

    def _slots(self, row: np.ndarray, env: np.ndarray) -> np.ndarray:
        return row * self._envs + env

    def _new_ring(self, array: np.ndarray) -> np.ndarray:
        return np.zeros((self._rows, self._envs, *array.shape[2:]), array.dtype)
