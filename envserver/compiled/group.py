"""A group of compiled environments, which one call steps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.envserver.compiled.env import CompiledEnv, flat_floats
from rollcast.envserver.local.closing import close_env
from rollcast.envserver.local.looking import Previewer
from rollcast.envserver.local.observations import BadValueError, ObservationReader, require_finite
from rollcast.envserver.local.render import Frames, render
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.attributes import load_generators, save_generators
from rollcast.envserver.recovery.code import code_of
from rollcast.envserver.recovery.snapshots import Restoring, Snapshot, pack, unpack
from rollcast.proto.description import Description
from rollcast.proto.previews import Preview
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.errors import RollcastError

_SAVED_ARRAYS = "parameters", "state", "age", "returns", "observation"


class CompiledGroup:
    """Steps B compiled environments with one instance of their class. It has `Group`'s methods."""

    def __init__(self, env: CompiledEnv, recipe: Recipe, size: int, step_options: StepOptions):
        from rollcast.envserver.compiled import kernels  # it loads Numba

        self.description = describe_compiled(env, recipe)
        self.action_leaves = [env.action_space]
        self.infos: list[dict] = [{} for _ in range(size)]
        self._env = env
        self._recipe = recipe
        self._kernels = kernels
        self._functions = [_compiled(env, *entry) for entry in kernels.SIGNATURES.items()]
        self._gives_infos = step_options.infos
        self._reader = ObservationReader(env.observation_space, env.action_space)
        self._previewer = Previewer(recipe, self._reader, self._render)
        self._shape = self._reader.leaves[0].shape
        self.arrays = kernels.GroupArrays.zeros(
            size,
            flat_floats(env.parameters),
            options=len(env.reset_defaults),
            state=env.state_size,
            action=math.prod(env.action_space.shape or ()),
            observed=math.prod(self._shape),
        )
        self._observation = self.arrays.observation.reshape(size, *self._shape)
        self._final_observation = self.arrays.final_observation.reshape(size, *self._shape)
        self._action = self.arrays.action.reshape(size, *(env.action_space.shape or ()))
        self._choices: range | None = None
        if isinstance(choices := env.action_space, spaces.Discrete):
            self._choices = range(choices.start, choices.start + choices.n)
        self._generators: list[Any] = [None] * size
        self._reset_options: dict = {}
        self.envs: Any = None
        """The group as the kernels take it, from the first reset on."""
        self.steps = 0
        """The steps since the group's reset."""

    def set_reset_options(self, options: dict | None) -> None:
        """Give these options to every later reset, automatic ones too."""
        self.arrays.options[:] = self._env.read_options(options)
        self._reset_options = options or {}

    def reset(self, seeds: Sequence[int | None], options: dict | None = None) -> Leaves:
        arrays = self.arrays
        one_stream = getattr(self._env, "_one_stream_for_a_group", False)
        limit = self._env.max_episode_steps or 0
        flags = one_stream, self._env.action_space.dtype == np.float32
        self.envs = self._kernels.make_envs(*self._functions, arrays, limit, *flags)
        for env, seed in enumerate(seeds):
            if env and one_stream:
                self._generators[env] = self._generators[0]
            elif seed is not None or self._generators[env] is None:
                self._generators[env] = np.random.default_rng(seed)
            self._kernels.add_generator(self.envs, self._generators[env])
        arrays.ended[:] = range(len(seeds))
        arrays.options[:] = self._env.read_options(self._reset_options | (options or {}))
        self._kernels.reset_envs(self.envs, len(seeds))
        self.set_reset_options(self._reset_options)
        self.steps = 0
        self.check(ended=0)
        return (self._observation.copy(),)

    def step(self, action: Leaves) -> Step:
        arrays = self.arrays
        if self._choices:  # compiled code may index by it, and checks no bounds
            chosen = action[0].tolist()
            if min(chosen) not in self._choices or max(chosen) not in self._choices:
                raise RollcastError(
                    f"The actions {chosen!r:.80} are not all in {self._env.action_space}."
                )
        self._action[:] = action[0]
        count, finite = self._kernels.step_envs(self.envs)
        self.steps += 1
        if not finite:
            self.check(count)
        final: Leaves = ()
        episodes: Sequence[Any] = ()
        if count:
            final = (self._final_observation[:count].copy(),)
            columns = arrays.ended, arrays.final_return, arrays.final_length
            episodes = list(zip(*[column[:count].tolist() for column in columns], strict=True))
        infos = self.infos if self._gives_infos else []
        return Step(
            (self._observation.copy(),),
            arrays.reward.copy(),
            arrays.terminated.copy(),
            arrays.truncated.copy(),
            final,
            {},
            episodes,
            infos,
            infos[:count],
        )

    def check(self, ended: int) -> None:
        """Raise if the latest step, in which `ended` episodes ended, gave NaN or infinity."""
        try:
            self._reader.check((self._final_observation[:ended],), self.arrays.ended)
            self._reader.check((self._observation,))
            if self.steps:
                require_finite("a reward", self.arrays.reward)
        except BadValueError as error:
            raise error.with_source(
                self.description.name, range(len(self.infos)), self.steps
            ) from None

    def look(self, envs: Sequence[int], every_frame: bool = False) -> list[Preview]:
        arrays = self.arrays
        observation = (self._observation,)
        return self._previewer.look(envs, every_frame, observation, arrays.age, arrays.returns)

    def snapshot(self) -> Snapshot:
        arrays = {name: getattr(self.arrays, name) for name in _SAVED_ARRAYS}
        generators = save_generators(dict.fromkeys(self._generators))
        rest = {
            "generators": generators,
            "steps": self.steps,
            "code": code_of(self._recipe).digests,
        }
        return Snapshot(pack(arrays | rest))

    def restore(self, snapshot: bytes | None) -> Restoring:
        saved = unpack(snapshot or b"")
        for name in _SAVED_ARRAYS:
            getattr(self.arrays, name)[...] = saved[name]
        load_generators(dict.fromkeys(self._generators), saved["generators"])
        self.steps = saved["steps"]
        return code_of(self._recipe).judge(Restoring(), saved.get("code"), saves_itself=True)

    def close(self) -> None:
        close_env(self._env)

    def _render(self, envs: Sequence[int], every_frame: bool) -> list[Frames]:
        rendered = []
        for env in envs:
            self._env.state = self.arrays.state[env].copy()
            rendered.append(render(self._env))
        return rendered


def describe_compiled(env: CompiledEnv, recipe: Recipe) -> Description:
    """Return the description of a compiled environment. Raise if it lacks what a group needs."""
    observations: Any = getattr(env, "observation_space", None)
    actions: Any = getattr(env, "action_space", None)
    if not _is_box_of(observations, "f4"):
        problem = f"an observation_space that is a Box of float32, not {observations!r:.200}"
    elif not (isinstance(actions, spaces.Discrete) or _is_box_of(actions, "f4", "f8")):
        problem = f"an action_space that is a Discrete or a Box of floats, not {actions!r:.200}"
    elif not isinstance(getattr(env, "state_size", None), int | np.integer):
        problem = "a state_size, the count of the numbers in its state"
    else:
        return Description(
            name=recipe.id,
            observation_space=observations,
            action_space=actions,
            native=True,
            customized=recipe.customized,
            fps=float(env.metadata.get("render_fps") or Description.fps),
            compiled=True,
        )
    raise RollcastError(f"{recipe.id} is a CompiledEnv, so it needs {problem}.")


def _is_box_of(space: Any, *dtypes: str) -> bool:
    return isinstance(space, spaces.Box) and space.dtype in dtypes


def _compiled(env: CompiledEnv, name: str, signature: Any) -> Any:
    """Return one of the environment's functions, compiled and checked against its signature."""
    from numba import TypingError
    from numba.extending import is_jitted

    function: Any = getattr(env, name, None)
    label = f"{type(env).__name__}.{name}"
    if not is_jitted(function):
        raise RollcastError(f"Define {label} under @staticmethod and @numba.njit(cache=True).")
    try:
        returned = function.get_compile_result(signature).signature.return_type
    except (TypingError, TypeError) as error:
        raise RollcastError(f"Numba cannot compile {label}: {error}") from None
    if returned != signature.return_type:
        raise RollcastError(
            f"{label} returns {returned}. Make it return "
            + ("a float and a bool, such as `1.0, False`." if name == "step_state" else "nothing.")
        )
    return function
