"""A group: B environments that are stepped together in this process."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import gymnasium as gym
import numpy as np

from rollcast.envserver.local.constructors import EnvConstructors
from rollcast.envserver.local.lookup import find_wrapper
from rollcast.envserver.local.native import NativeBatch, make_native_batch
from rollcast.envserver.local.resolve import resolve_recipe
from rollcast.envserver.local.scalar import ScalarBatch
from rollcast.envserver.local.tasks import TaskWrapper, list_tasks
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.proto.previews import Preview
from rollcast.proto.spaces import Leaves, leaf_spaces
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.errors import RollcastError

log = logging.getLogger(__name__)
_SMALL_ARRAY_SIZE = 64


class Group:
    """Steps B environments, and records each episode's raw return before any reward clipping."""

    def __init__(
        self, recipe: Recipe, size: int, step_options: StepOptions = DEFAULT_STEP_OPTIONS
    ) -> None:
        self._recipe = recipe
        self._constructors = resolve_recipe(recipe)
        self._next_step = step_options.next_step
        if step_options.raw or step_options.next_step:
            self._constructors = replace(
                self._constructors, clip_reward=False, life_loss_terminates=False
            )
        self._batch, self._stack = _make_batch(self._constructors, recipe, size, step_options)
        self.infos: list[dict] = []
        """Each environment's `info` from the latest reset."""
        self.action_leaves = leaf_spaces(self._batch.reader.action_space)
        self._returns = np.zeros(size)
        self._steps = 0
        self._episode_start = np.zeros(size, np.int64)
        """The value of `_steps` when each environment's episode began."""
        self._lives = np.zeros(size)
        self._observation: Leaves = ()
        self._can_render = recipe.renders

    @property
    def description(self) -> Description:
        """The environment's description. Its `masked` is right only after the first reset."""
        reader = self._batch.reader
        return Description(
            name=self._recipe.id,
            observation_space=reader.observation_space,
            action_space=reader.action_space,
            stack=self._stack,
            native=isinstance(self._batch, NativeBatch),
            customized=self._recipe.customized,
            masked=reader.masked,
            fps=float(self._batch.metadata.get("render_fps") or Description.fps),
            task_sets=self._batch.task_sets,
        )

    def reset(self, seeds: Sequence[int | None], options: dict | None = None) -> Leaves:
        self._returns[:] = 0
        self._episode_start[:] = 0
        self._lives[:] = 0
        self._steps = 0
        self._observation, self.infos = self._batch.reset(seeds, options)
        _require_finite("an observation", self._observation)
        return self._observation

    def step(self, action: Leaves) -> Step:
        step = self._batch.step(action)
        _require_finite("an observation", step.observation + step.final_observation)
        _require_finite("a reward", (step.reward,))
        self._observation = step.observation
        self._returns += step.reward
        self._steps += 1
        if step.final_observation or self._next_step:
            envs = (step.terminated | step.truncated).nonzero()[0].tolist()
            step = step._replace(episodes=list(map(self._end_episode, envs)))
        if self._constructors.clip_reward:
            step = step._replace(reward=np.sign(step.reward))
        return self._end_lost_lives(step) if self._constructors.life_loss_terminates else step

    def look(self, envs: Sequence[int], every_frame: bool = False) -> list[Preview]:
        """Return a preview of each of `envs`, drawn from its observation if it cannot render."""
        from rollcast.envserver.local.pictures import picture_of  # it loads OpenCV

        spaces = self._batch.reader.leaves
        previews = []
        for env, rendered in zip(envs, self._render(envs, every_frame), strict=True):
            frames = rendered or [picture_of([leaf[env] for leaf in self._observation], spaces)]
            length = max(0, self._steps - int(self._episode_start[env]))
            previews.append(Preview(frames, bool(rendered), length, float(self._returns[env])))
        return previews

    def close(self) -> None:
        self._batch.close()

    def _render(self, envs: Sequence[int], every_frame: bool) -> list[list[np.ndarray]]:
        try:
            if self._can_render:
                return self._batch.render(envs, every_frame)
        except Exception as error:
            self._can_render = False
            log.warning("Cannot render %s, so showing observations: %r", self._recipe.id, error)
        return [[] for _ in envs]

    def _end_episode(self, env: int) -> tuple[int, float, int]:
        """Return an ended episode's (environment, return, length), and begin counting the next."""
        episode = env, self._returns.item(env), self._steps - self._episode_start.item(env)
        self._returns[env] = 0
        self._episode_start[env] = self._steps + self._next_step
        return episode

    def _end_lost_lives(self, step: Step) -> Step:
        """Mark a lost life as terminal, though the game goes on from the same observation."""
        ended = step.terminated | step.truncated
        lost = step.info["lives"] < self._lives
        self._lives = np.where(ended, 0, step.info["lives"])
        if not lost.any():
            return step
        final = [leaf.copy() for leaf in step.observation]
        for leaf, last in zip(final, step.final_observation, strict=False):
            leaf[ended] = last
        return step._replace(
            terminated=step.terminated | lost,
            final_observation=tuple(leaf[ended | lost] for leaf in final),
        )


def _make_batch(
    constructors: EnvConstructors, recipe: Recipe, size: int, step_options: StepOptions
) -> tuple[NativeBatch | ScalarBatch, int]:
    """Return the batch and the depth of its frame stack."""
    may_be_native = recipe.vectorize == "auto" and not (recipe.wrappers or step_options.tasks)
    may_be_native &= constructors.vector_when_raw or not step_options.raw
    if may_be_native and constructors.vector:
        batch = make_native_batch(constructors.vector(size), step_options)
        if batch:
            return batch, constructors.stack
    wrappers = [find_wrapper(text) for text in recipe.wrappers]
    envs = []
    stack = constructors.stack
    for _ in range(size):
        env = constructors.scalar()
        for wrapper in wrappers:
            env = wrapper(env)
        # Taking this wrapper off, and declaring its depth, sends each frame only once.
        if type(env) is gym.wrappers.FrameStackObservation and env.padding_type == "reset":
            stack = env.stack_size
            env = env.env
        envs.append(env)
    if step_options.tasks:
        tasks = list_tasks(envs[0], step_options.tasks)
        turns = step_options.turns or [()] * size
        envs = [TaskWrapper(env, tasks, turn) for env, turn in zip(envs, turns, strict=True)]
    return ScalarBatch(envs, step_options), stack


def _require_finite(what: str, arrays: Leaves) -> None:
    for array in arrays:
        if array.dtype.kind != "f":
            continue
        # For a few numbers Python is quicker than NumPy, above all when caches are cold.
        if array.size <= _SMALL_ARRAY_SIZE and math.isfinite(sum(array.ravel().tolist())):
            continue
        if np.count_nonzero(np.isfinite(array)) != array.size:
            raise RollcastError(
                f"The environment returned {what} with NaN or infinity in it. Keep it finite."
            )
