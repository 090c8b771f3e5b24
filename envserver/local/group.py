"""A group: B environments that are stepped together in this process."""

import json
import shlex
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.envserver.batched.base import Adapter
from rollcast.envserver.batched.kept import Kept, put_away, take_kept
from rollcast.envserver.games.lookup import is_game
from rollcast.envserver.hindsight import HindsightWrapper
from rollcast.envserver.local.closing import close_env
from rollcast.envserver.local.constructors import EnvConstructors
from rollcast.envserver.local.looking import Previewer
from rollcast.envserver.local.lookup import find_wrapper
from rollcast.envserver.local.native import NativeBatch, make_native_batch
from rollcast.envserver.local.normalizing import find_normalizers, without_normalizers
from rollcast.envserver.local.observations import BadValueError, require_finite
from rollcast.envserver.local.resolve import resolve_recipe
from rollcast.envserver.local.scalar import ScalarBatch
from rollcast.envserver.local.tasks import TaskWrapper, list_tasks
from rollcast.envserver.models.model import SearchError
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.attributes import (
    checksum,
    find_generators,
    load_generators,
    save_generators,
)
from rollcast.envserver.recovery.code import code_of
from rollcast.envserver.recovery.recorded_env import Start
from rollcast.envserver.recovery.snapshots import (
    SAVE_FAILED,
    Restoring,
    Snapshot,
    has_state_methods,
    pack,
    saved_state,
    unpack,
)
from rollcast.envserver.recovery.turns import RestoreInTurns
from rollcast.proto.description import NORMALIZERS, Description
from rollcast.proto.previews import Preview
from rollcast.proto.spaces import Leaves, describe_unsupported, leaf_spaces, parts_of
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import IDLE_KEY, Step
from rollcast.runtime.errors import RollcastError


class Group:
    """Steps B environments, and records each episode's raw return before any reward clipping."""

    _is_seeded = False
    _is_closed = False

    def __init__(
        self,
        recipe: Recipe,
        size: int,
        step_options: StepOptions = DEFAULT_STEP_OPTIONS,
        first_env: int = 0,
    ) -> None:
        """Make `size` environments. Error messages number them from `first_env`."""
        self._recipe = recipe
        self._constructors = resolve_recipe(recipe)
        self._next_step = step_options.next_step
        if step_options.raw or step_options.next_step:
            self._constructors = replace(
                self._constructors, clip_reward=False, life_loss_terminates=False
            )
        self._batch, self._stack, self._normalizers = _make_batch(
            self._constructors, recipe, size, step_options, self._is_seeded
        )
        self.vector = self._batch.vector if isinstance(self._batch, NativeBatch) else None
        """The vector environment that steps them all, if there is one."""
        size = self.size = self.vector.num_envs if self.vector else size
        self._numbers = range(first_env, first_env + size)
        self.infos: list[dict] = []
        """Each environment's `info` from the latest reset."""
        self.action_leaves = leaf_spaces(self._batch.reader.action_space)
        self._returns = np.zeros(size)
        self._steps = 0
        self._episode_start = np.zeros(size, np.int64)
        """The value of `_steps` when each environment's episode began."""
        self._lives = np.zeros(size)
        self.observation: Any = ()
        self._previewer = Previewer(recipe, self._batch.reader, self._batch.render)
        self._journal = self._batch.journal if isinstance(self._batch, ScalarBatch) else None
        self._restore = RestoreInTurns(self._load)

    @property
    def description(self) -> Description:
        """The environment's description. Its `masked` is right only after the first reset."""
        reader = self._batch.reader
        _refuse_unsupported_keys(reader.observation_space, self._recipe)
        normalizers = tuple(kind for kind in NORMALIZERS if kind in self._normalizers)
        return Description(
            name=self._recipe.id,
            observation_space=reader.observation_space,
            action_space=reader.action_space,
            stack=self._stack,
            native=isinstance(self._batch, NativeBatch),
            batch=self.size if self.vector and self._constructors.default_size else 0,
            customized=self._recipe.customized,
            masked=reader.masked,
            fps=float(self._batch.metadata.get("render_fps") or Description.fps),
            task_sets=self._batch.task_sets,
            relabels=isinstance(self._batch, ScalarBatch) and self._batch.is_goal_env,
            removed_normalizers=() if self._recipe.keep_normalizers else normalizers,
            kept_normalizers=normalizers if self._recipe.keep_normalizers else (),
            roles=self._batch.roles if isinstance(self._batch, ScalarBatch) else (),
        )

    def set_reset_options(self, options: dict | None) -> None:
        """Give these options to every later reset, automatic ones too."""
        self._batch.set_reset_options(options or None)

    def reset(self, seeds: Sequence[int | None], options: dict | None = None) -> Leaves:
        self._returns[:] = 0
        self._episode_start[:] = 0
        self._lives[:] = 0
        self._steps = 0
        if standing := self._batch.reset_options:
            options = standing | (options or {})
        try:
            self.observation, self.infos = self._batch.reset(seeds, options)
            self._batch.reader.check(self.observation)
        except BadValueError as error:
            raise error.with_source(self._recipe.id, self._numbers, 0) from None
        if self._journal:
            self._journal.begin(self.observation)
        return self.observation

    def step(self, action: Leaves) -> Step:
        ended: list[int] = []
        try:
            step = self._batch.step(action)
            if step.final_observation or self._next_step:
                ended = (step.terminated | step.truncated).nonzero()[0].tolist()
            if step.final_observation:
                self._batch.reader.check(step.final_observation, ended)
            self._batch.reader.check(step.observation)
            require_finite("a reward", step.reward)
        except BadValueError as error:
            raise error.with_source(self._recipe.id, self._numbers, self._steps + 1) from None
        self.observation = step.observation
        self._returns += step.reward
        self._steps += 1
        if step.final_observation or self._next_step:
            episodes = self._end_episodes(ended)
            if IDLE_KEY in step.info:
                episodes = [each for each in episodes if not step.info[IDLE_KEY][each[0]]]
            step = step._replace(episodes=episodes)
        journal = self._journal
        if journal and journal.keeps_steps and journal.add(action, step.observation):
            journal.sort(self._lengths().tolist())
        if self._constructors.clip_reward:
            step = step._replace(reward=np.sign(step.reward))
        return self._end_lost_lives(step) if self._constructors.life_loss_terminates else step

    def count(self, step: Step, largest: np.ndarray) -> Step:
        """Count the returns of a step that `vector` took on a device, and add its ended episodes.

        `largest` has the greatest size of a number in each environment's.
        """
        try:
            require_finite("an observation", largest)
            require_finite("a reward", step.reward)
        except BadValueError as error:
            raise error.with_source(self._recipe.id, self._numbers, self._steps + 1) from None
        self._returns += step.reward
        self._steps += 1
        ended = np.flatnonzero(step.terminated | step.truncated).tolist()
        return step._replace(episodes=self._end_episodes(ended))

    def look(self, envs: Sequence[int], every_frame: bool = False) -> list[Preview]:
        """Return a preview of each of `envs`, drawn from its observation if it cannot render."""
        lengths = self._lengths()
        return self._previewer.look(envs, every_frame, self.observation, lengths, self._returns)

    def snapshot(self) -> Snapshot:
        """Return the state that `restore` needs, in a group that has had the same first reset."""
        lengths = self._lengths().tolist()
        envs: Any
        if self._journal:
            if problem := self._journal.problem(lengths):
                return Snapshot(None, problem)
            envs = self._journal.save(lengths)
            states = [env.get("state", b"") for env in envs]
        elif isinstance(self._batch, NativeBatch) and has_state_methods(self._batch.vector):
            vector = self._batch.vector
            states = [saved_state(vector)]
            envs = states[0], save_generators(find_generators(vector).values())
        else:
            return Snapshot(None, "its vector environment has no save_state and load_state")
        if None in states:
            return Snapshot(None, SAVE_FAILED)
        counts = {"steps": self._steps, "episode_start": self._episode_start}
        saved = {"envs": envs, "returns": self._returns, "lives": self._lives} | counts
        return Snapshot(pack(saved | {"code": code_of(self._recipe).digests}))

    @property
    def envs(self) -> Sequence[gym.Env]:
        """The environments of a group that is stepped one by one."""
        assert isinstance(self._batch, ScalarBatch)
        return self._batch.envs

    def episode(self, env: int) -> tuple[Start, Sequence[Any]]:
        """Return how environment number `env` began its episode, and its actions since."""
        lengths = self._lengths().tolist()
        problem = self._journal.problem(lengths) if self._journal else ""
        if problem or not self._journal:
            raise SearchError(
                f"A search cannot play the episodes of {self._recipe.id} again, since "
                f"{problem or 'environment.recovery_steps is 0'}. Define its save_state."
            )
        return self._journal.episode(env, lengths)

    def generator_checksums(self) -> dict[str, int]:
        """Return a checksum of each random generator that can be found in the environments."""
        return {path: checksum(x) for path, x in find_generators(self._batch).items()}

    def restore(self, snapshot: bytes | None) -> Restoring:
        """Begin to load a snapshot, just after the first reset. Given None, continue the load."""
        return self._restore(snapshot)

    def close(self) -> None:
        if not self.vector:
            self._batch.close()
        elif not self._is_closed:
            is_for_spaces = self._recipe.batch is not None and self._constructors.default_size > 0
            put_away(self._recipe, Kept(self.vector, self._normalizers), is_for_spaces)
        self._is_closed = True

    def _load(self, snapshot: bytes) -> Generator[None, None, Restoring]:
        saved = unpack(snapshot)
        self._steps = saved["steps"]
        self._episode_start[:] = saved["episode_start"]
        self._returns[:] = saved["returns"]
        self._lives[:] = saved["lives"]
        restoring = Restoring()
        if self._journal:
            restoring = yield from self._journal.load(saved["envs"], self._returns.tolist())
        elif isinstance(self._batch, NativeBatch):
            state, generators = saved["envs"]
            self._batch.vector.load_state(state)
            load_generators(find_generators(self._batch.vector).values(), generators)
        saves_itself = not (self._journal and self._journal.keeps_steps)
        return code_of(self._recipe).judge(restoring, saved.get("code"), saves_itself)

    def _lengths(self) -> np.ndarray:
        return np.maximum(0, self._steps - self._episode_start)

    def _end_episodes(self, envs: list[int]) -> list[tuple[int, float, int]]:
        """Return each ended episode's (environment, return, length), and begin the next."""
        rows = np.array(envs, np.intp)
        lengths = self._steps - self._episode_start[rows]
        episodes = list(zip(envs, self._returns[rows].tolist(), lengths.tolist(), strict=True))
        self._returns[rows] = 0
        self._episode_start[rows] = self._steps + self._next_step
        return episodes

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
    constructors: EnvConstructors,
    recipe: Recipe,
    size: int,
    step_options: StepOptions,
    seeded: bool,
) -> tuple[NativeBatch | ScalarBatch, int, set[str]]:
    """Return the batch, the depth of its frame stack, and what its wrappers were to normalise."""
    normalizers: set[str] = set()

    def prepared(env: Any) -> Any:
        normalizers.update(find_normalizers(env))
        return env if recipe.keep_normalizers or not normalizers else without_normalizers(env)

    is_wrapped = recipe.wrappers or step_options.tasks or step_options.hindsight
    may_be_native = recipe.vectorize == "auto" and not is_wrapped
    may_be_native &= constructors.vector_when_raw or not step_options.raw
    may_be_native &= constructors.vector_when_saved or not step_options.recovery_steps
    if may_be_native and constructors.vector:
        is_for_spaces = constructors.default_size and recipe.batch is not None
        wanted = (recipe.batch or constructors.default_size) if is_for_spaces else size
        kept = take_kept(recipe, wanted) if constructors.default_size else None
        normalizers.update(kept.normalizers if kept else ())
        vector: Any = kept.vector if kept else constructors.vector(wanted)
        if vector:
            with ExitStack() as unless_used:
                unless_used.callback(lambda: put_away(recipe, Kept(vector, normalizers)))
                vector = prepared(vector)
                if vector.num_envs != size and not is_for_spaces:
                    raise wrong_size(recipe.id, vector.num_envs, size)
                if batch := make_native_batch(vector, step_options):
                    unless_used.pop_all()
                    return batch, constructors.stack, normalizers
                if isinstance(vector, Adapter):
                    raise RollcastError(
                        f"{recipe.id} resets within the step. Ask for AutoresetMode.SAME_STEP."
                    )
    wrappers = [find_wrapper(text) for text in recipe.wrappers]
    envs = []
    stack = constructors.stack
    with ExitStack() as on_failure:
        for _ in range(size):
            env = constructors.scalar()
            on_failure.callback(close_env, env)
            for wrapper in wrappers:
                env = wrapper(env)
            env = prepared(env)
            if is_game(env):
                from rollcast.envserver.games.game import Game  # it loads PettingZoo

                env = Game(env, recipe)
            # Taking this wrapper off, and declaring its depth, sends each frame only once.
            if type(env) is gym.wrappers.FrameStackObservation and env.padding_type == "reset":
                stack = env.stack_size
                env = env.env
            envs.append(env)
        if step_options.tasks:
            tasks = list_tasks(envs[0], step_options.tasks)
            turns = step_options.turns or [()] * size
            envs = [TaskWrapper(env, tasks, turn) for env, turn in zip(envs, turns, strict=True)]
        if step_options.hindsight:
            envs = [HindsightWrapper(env, *step_options.hindsight) for env in envs]
        on_failure.pop_all()
    return ScalarBatch(envs, step_options, seeded), stack, normalizers


def wrong_size(name: str, made: int, wanted: int) -> RollcastError:
    return RollcastError(
        f"{name} made {made:,} environments, and a group has {wanted:,}. Have it take a `num_envs` "
        f"argument and make that many, or ask for groups of {made:,}."
    )


def _refuse_unsupported_keys(observations: gym.Space, recipe: Recipe) -> None:
    """Raise if only some parts of a Dict or Tuple are supported, and say how to drop the rest."""
    parts = parts_of(observations)
    problems = {key: describe_unsupported(part, (key,)) for key, part in parts.items()}
    kept = [key for key, problem in problems.items() if not problem]
    if 0 < len(kept) < len(parts):
        wrapper = f"FilterObservation({json.dumps(kept, ensure_ascii=False, default=str)})"
        wrappers = json.dumps([*recipe.wrappers, wrapper], ensure_ascii=False)
        raise RollcastError(
            f"{' '.join(filter(None, problems.values()))} Convert it with a wrapper, or observe "
            f"only the rest of {recipe.id} with this override:\n"
            f"  {shlex.quote(f'environment.wrappers={wrappers}')}\n"
            f"For `envserver` and `rollcast check`, add --wrapper {shlex.quote(wrapper)}"
        )
