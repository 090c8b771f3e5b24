"""A trained policy for use in other programs. It needs neither MPI, a GPU nor the simulator."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from rollcast.agents.common.interface import Agent, Context, NamedArrays, Policy
from rollcast.proto.spaces import flatten, unflatten
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import import_also_from
from rollcast.runtime.ownership import library_call
from rollcast.runtime.seeding import stream


class TrainedPolicy:
    """A policy with the `predict` method of a Stable-Baselines3 model."""

    def __init__(
        self,
        agent: Agent,
        policy: Policy,
        read_state: Callable[[], NamedArrays],
        seed: int,
        code_folders: list[str],
    ) -> None:
        """`read_state` returns the learner's state, and is called only if that is needed.

        `code_folders` hold the run's own agent or network, which may import as it acts.
        """
        description = agent.description
        self._agent = agent
        self._read_state = read_state
        self._code_folders = code_folders
        self._policy = policy
        self._description = description
        self._rng = stream(seed, "predict")
        self.observation_space = description.stacked_space
        self.action_space = description.action_space

    def predict(
        self,
        observation: Any,
        state: NamedArrays | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, NamedArrays | None]:
        """Take one observation or a batch. Return the action, and the `state` to pass next time."""
        leaves, single = self._leaves(observation, action_masks)
        rows = len(leaves[0])
        starts = np.broadcast_to(state is None if episode_start is None else episode_start, rows)
        rng = None if deterministic else self._rng
        age = np.where(starts, 0, 1)
        context = Context(rng, age, np.ones(rows), dict(state or {}))
        with library_call() if self._code_folders else nullcontext():
            for folder in self._code_folders:
                import_also_from(folder)
            action, _ = self._policy.act(leaves, context)
        parts = (leaf[0] if single else leaf for leaf in action)
        return unflatten(self.action_space, parts), context.memory or None

    def _leaves(self, observation: Any, masks: Any) -> tuple[tuple[np.ndarray, ...], bool]:
        """Return the observation's leaves as [N, stack, ...], and whether it was unbatched."""
        description = self._description
        stack = self._description.stack
        try:
            given = list(map(np.asarray, flatten(description.observation_space, observation)))
        except (LookupError, TypeError, ValueError):
            raise self._shape_error("something else") from None
        spaces = description.observation_leaves[: len(given)]
        shapes = [(stack,) * (stack > 1) + space.shape for space in spaces]
        rows = given[0].shape[: max(0, given[0].ndim - len(shapes[0]))]
        if len(rows) > 1 or [x.shape for x in given] != [rows + shape for shape in shapes]:
            raise self._shape_error(f"the shapes {[x.shape for x in given]}")
        leaves = [
            x.astype(s.dtype).reshape(-1, stack, *s.shape)
            for x, s in zip(given, spaces, strict=True)
        ]
        if description.masked:
            if masks is None:
                raise RollcastError('This policy needs action_masks=info["action_mask"].')
            latest = np.reshape(
                np.hstack(masks) if isinstance(masks, tuple) else masks, (len(leaves[0]), 1, -1)
            )
            leaves.append(np.repeat(latest != 0, stack, axis=1).astype(np.int8))
        return tuple(leaves), not rows

    def _shape_error(self, found: str) -> RollcastError:
        return RollcastError(
            f"The policy takes {self.observation_space}, or a batch, and was given {found}. "
            "Give the environment the wrappers that it had in training."
        )
