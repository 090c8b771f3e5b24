"""A trained policy for use in other programs. It needs neither MPI, a GPU nor the simulator."""

from os import PathLike, fspath
from typing import Any

import numpy as np

from rollcast.agents.interface import Context, NamedArrays, Policy
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.evaluation.checkpoint_test import config_to_test, trained_agent
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.description import Description
from rollcast.proto.spaces import flatten, unflatten
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream


class TrainedPolicy:
    def __init__(self, policy: Policy, description: Description, seed: int) -> None:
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
        action, _ = self._policy.act(leaves, context)
        parts = (leaf[0] if single else leaf for leaf in action)
        return unflatten(self.action_space, parts), context.memory or None

    def _leaves(self, observation: Any, masks: Any) -> tuple[tuple[np.ndarray, ...], bool]:
        """Return them as [N, stack, ...], and whether one was given rather than a batch."""
        description = self._description
        stack = self._description.stack
        try:
            given = list(map(np.asarray, flatten(description.observation_space, observation)))
        except (LookupError, TypeError, ValueError):
            raise self._misfit("something else") from None
        spaces = description.observation_leaves[: len(given)]
        shapes = [(stack,) * (stack > 1) + space.shape for space in spaces]
        rows = given[0].shape[: max(0, given[0].ndim - len(shapes[0]))]
        if len(rows) > 1 or [x.shape for x in given] != [rows + shape for shape in shapes]:
            raise self._misfit(f"the shapes {[x.shape for x in given]}")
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

    def _misfit(self, found: str) -> RollcastError:
        return RollcastError(
            f"The policy takes {self.observation_space}, or a batch, and was given {found}. "
            "Give the environment the wrappers that it had in training."
        )


def load_policy(
    run: str | PathLike[str], *overrides: str, checkpoint: str | int | None = None
) -> TrainedPolicy:
    """`checkpoint` is `best`, `last` or a number of steps. Overrides say where code has moved."""
    folder = RunFolder.find_one(fspath(run))
    config = config_to_test(folder, parse(overrides))
    chosen = folder.checkpoint(checkpoint)
    return TrainedPolicy(trained_agent(config, chosen)[1], chosen.description, config.seed)
