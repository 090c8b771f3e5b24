"""Records how an environment's episode began, so that another instance can begin the same one."""

from contextlib import nullcontext
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym

from rollcast.envserver.recovery.attributes import (
    attribute_checksums,
    checksum,
    find_generators,
    generator_state,
    load_generators,
    save_generators,
    states_as_json,
)
from rollcast.envserver.recovery.snapshots import has_state_methods, saved_state
from rollcast.runtime.global_generators import GlobalGenerators

_TRIAL_STEPS = 64
STATELESS_WRAPPERS = gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker


class Start(NamedTuple):
    """How an episode began: the first reset, and what `save` gives if it is a later episode."""

    seed: int
    keywords: dict[str, Any] = {}
    later: dict[str, Any] | None = None


class RecordedEnv:
    """Wraps an environment's `reset` and `step`, and records what is needed to restore it.

    An episode is begun again from its generators' states and not from a seed, since seeding can be
    slow. An environment that draws from the global generators in its first steps is given a set of
    its own, which is seeded for each episode.
    """

    def __init__(self, env: gym.Env, may_swap_generators: bool) -> None:
        self._env = env
        self._may_swap = may_swap_generators
        self._saver, self._time_limits = find_saver(env)
        self._first = Start(0)
        self._episode = 0
        self._keywords: dict[str, Any] = {}
        self._generators: dict[str, Any] = {}
        self._states_at_start: list[Any] = []
        self._emulator = None if self._saver else _atari_emulator(env)
        self._emulator_at_start: Any = None
        self._first_checksums: dict[str, int] = {}
        self._first_world: Any = None
        self._globals: GlobalGenerators | None = None
        self._trial_steps = 0

    @property
    def saves_itself(self) -> bool:
        """Whether the environment's `save_state` worked at the first reset, so needs no replay."""
        return self._saver is not None

    @property
    def swaps_generators(self) -> bool:
        return self._globals is not None

    @property
    def problem(self) -> str:
        """Why the environment cannot be restored from `save`, or ""."""
        if self.saves_itself and self._globals and self._globals.were_drawn_from:
            return "it has save_state, but draws from the global random generators"
        keeps_world = self._first_world is not None and _box2d_world(self._env) is self._first_world
        if keeps_world and self._episode and not self.saves_itself:
            return "its Box2D world lasts from one episode to the next"
        return ""

    def reset(self, *, seed: int | None = None, **keywords: Any) -> Any:
        if seed is not None:
            result = self._first_reset(seed, keywords)
            self._first_checksums = attribute_checksums(self._env)
            return result
        self._episode += 1
        self._keywords = keywords and {"options": dict(keywords["options"])}  # it may pop them
        self._states_at_start = list(map(generator_state, self._generators.values()))
        if self._emulator:
            self._emulator_at_start = self._emulator.cloneState(include_rng=True)
        if self._trial_steps:
            self._end_trial()
        if not self._globals:
            return self._env.reset(seed=None, **keywords)
        self._globals = GlobalGenerators("episode", [self._first.seed, self._episode])
        with self._globals:
            return self._env.reset(seed=None, **keywords)

    def step(self, action: Any) -> Any:
        with self._globals or nullcontext():
            result = self._env.step(action)
        if self._trial_steps == 1:
            self._end_trial()
        elif self._trial_steps:
            self._trial_steps -= 1
        return result

    def save(self) -> dict[str, Any]:
        """Return the environment's state if it saves itself, and else how its episode began."""
        saved = {"episode": self._episode}
        if not self._saver:
            return saved | {
                "keywords": self._keywords,
                "generators": states_as_json(self._states_at_start),
                "own_globals": bool(self._globals),
                "emulator": self._emulator_at_start and self._emulator_at_start.serialize(),
            }
        return saved | {
            "state": saved_state(self._saver),
            "generators": save_generators(self._generators.values()),
            "elapsed": [limit._elapsed_steps for limit in self._time_limits],
        }

    def load(self, saved: dict[str, Any]) -> Any:
        """Load the result of `save`, after the same first reset. Return any new reset's result."""
        if self._saver:
            self._saver.load_state(saved["state"])
            for limit, elapsed in zip(self._time_limits, saved["elapsed"], strict=True):
                limit._elapsed_steps = elapsed
        load_generators(self._generators.values(), saved["generators"])
        for path, generator in self._generators.items():
            self._first_checksums[path] = checksum(generator)  # it may never have been seeded
        if self._saver or not saved["episode"]:
            self._episode = saved["episode"]
            return None
        if saved.get("emulator"):
            from ale_py import ALEState

            _atari_emulator(self._env).restoreState(ALEState(saved["emulator"]))
        self._trial_steps = 0
        if not saved["own_globals"]:
            self._share_globals()
        self._episode = saved["episode"] - 1
        return self.reset(**saved["keywords"])

    def start(self) -> Start:
        return self._first._replace(later=self.save() if self._episode else None)

    def begin(self, start: Start) -> Any:
        """Begin the episode that another environment's `start` describes, as a reset does."""
        seed, keywords, later = deepcopy(start)
        if later and seed == self._first.seed:
            return self.load(later)
        result = self._first_reset(seed, keywords)
        return self.load(later) if later else result

    def changed_attributes(self) -> dict[str, int]:
        """Return the checksums of what has changed since the first reset.

        What never changes, such as a port or a process id, may differ in another environment.
        """
        first = self._first_checksums
        return {k: x for k, x in attribute_checksums(self._env).items() if first.get(k) != x}

    def first_difference(self, changed: dict[str, int]) -> str | None:
        """Name an attribute that differs from another environment's `changed_attributes`."""
        ours = attribute_checksums(self._env)
        expected = self._first_checksums | changed
        return next((path for path, x in ours.items() if expected.get(path, x) != x), None)

    def _first_reset(self, seed: int, keywords: dict[str, Any]) -> Any:
        self._first = Start(seed, deepcopy(keywords))
        self._episode = 0
        self._states_at_start = []
        if self._may_swap:
            self._globals = GlobalGenerators("episode", [seed, 0])
            self._trial_steps = _TRIAL_STEPS
        with self._globals or nullcontext():
            result = self._env.reset(seed=seed, **keywords)
        self._generators = find_generators(self._env)
        if self._saver and saved_state(self._saver) is None:
            self._saver = None
        self._first_world = _box2d_world(self._env)
        return result

    def _end_trial(self) -> None:
        self._trial_steps = 0
        if self._globals and not self._globals.were_drawn_from:
            self._share_globals()

    def _share_globals(self) -> None:
        """Stop swapping the global generators, which costs as much as a cheap step."""
        self._globals = None


def find_saver(env: Any) -> tuple[Any, list[Any]]:
    """Return the layer whose `save_state` covers all but the time limits, and those limits."""
    limits = []
    while not has_state_methods(env):
        if type(env) is gym.wrappers.TimeLimit:
            limits.append(env)
        elif type(env) not in STATELESS_WRAPPERS:
            return None, []
        env = env.env
    return env, limits


def _atari_emulator(env: Any) -> Any:
    """Return any Atari emulator. It holds the sticky actions' generator, which no reset seeds."""
    emulator = vars(env.unwrapped).get("ale")
    return emulator if type(emulator).__name__ == "ALEInterface" else None


def _box2d_world(env: Any) -> Any:
    """Return any Box2D world. The order of its contacts depends on every body that it has had."""
    world = vars(env.unwrapped).get("world")
    return world if type(world).__name__ == "b2World" else None
