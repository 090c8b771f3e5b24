"""Atari preprocessing: no-op starts, FIRE for each life, 4 frames a step, 84x84 grey, stacked."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from rollcast.envserver.local.constructors import EnvConstructors
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.snapshots import pack, unpack

_FRAME_SKIP = 4
_STRETCH_STEPS = 64
"""The steps in a stretch of recorded actions, which is longer than any action sticks."""
_CONTINUOUS_FIRE = np.array([0, 0, 1], np.float32)
_NATIVE_ARGUMENTS = {
    "game",
    "repeat_action_probability",
    "full_action_space",
    "max_num_frames_per_episode",
}


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def atari_constructors(spec: EnvSpec, recipe: Recipe) -> EnvConstructors:
    """Return a game's constructors, with ale-py's vector environment if the arguments allow it."""
    kwargs = spec.kwargs | recipe.kwargs
    preprocess = kwargs.pop("preprocess", kwargs.get("obs_type") != "ram")

    def raw(**more: Any) -> gym.Env:
        _silence_ale()
        return gym.make(spec.id, disable_env_checker=True, **kwargs, **more)

    if not preprocess:
        return EnvConstructors(lambda: recipe.with_time_limit(raw()))

    del kwargs["frameskip"]
    skip = recipe.kwargs.get("frameskip", _FRAME_SKIP)
    stack = kwargs.pop("stack", 4)
    clip_reward = kwargs.pop("clip_reward", True)
    life_loss_terminates = kwargs.pop("life_loss_terminates", True)
    threads = kwargs.pop("num_threads", 1)  # a server's workers usually fill the cores

    def scalar() -> gym.Env:
        game = raw(frameskip=1)
        if kwargs.get("continuous"):  # Gymnasium's no-op is the number 0
            game = gym.wrappers.TransformAction(game, lambda x: np.full(3, x, np.float32), None)
        return recipe.with_time_limit(_Preprocessing(game, frame_skip=skip))

    def vector(size: int) -> VectorEnv:
        from ale_py.vector_env import AtariVectorEnv

        _silence_ale()
        games = AtariVectorEnv(
            num_envs=size,
            num_threads=threads,
            frameskip=skip,
            stack_num=1,
            reward_clipping=False,
            **kwargs,
        )
        return _SingleFrames(games)

    native = kwargs.keys() <= _NATIVE_ARGUMENTS and not recipe.max_episode_steps
    return EnvConstructors(
        scalar,
        vector if native else None,
        stack,
        clip_reward,
        life_loss_terminates,
        vector_when_saved=threads != 1,
    )


def _silence_ale() -> None:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def _index_of_fire(joystick: list[Any]) -> int | None:
    names = [action.name for action in joystick]
    return names.index("FIRE") if "FIRE" in names else None


class _Preprocessing(gym.wrappers.AtariPreprocessing):
    """Gymnasium's preprocessing, with FIRE as each life begins, since some games wait for it.

    It saves the emulator's state, since a game would take seconds to play again. That state
    leaves out the action that sticks, which only the emulator's generator and the latest actions
    decide. So it also keeps the latest stretches of actions, each with the state before it.
    """

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = super().reset(seed=seed, options=options)
        game: Any = self.unwrapped
        self._joystick = game.ale.getLegalActionSet()
        if len(self._joystick) != getattr(self.action_space, "n", len(self._joystick)):
            self._joystick = game.ale.getMinimalActionSet()
        self._fire = _CONTINUOUS_FIRE if game.continuous else _index_of_fire(self._joystick)
        self._stretches: deque[tuple[Any, list[Any]]] = deque(maxlen=2)
        if game.ale.getFloat("repeat_action_probability"):
            self._begin_stretch()
        if self._fire is not None:
            observation, _, _, _, info = self._play(self._fire)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        lives = self.ale.lives()
        observation, reward, terminated, truncated, info = self._play(action)
        if 0 < info["lives"] < lives and self._fire is not None and not (terminated or truncated):
            observation, more, terminated, truncated, info = self._play(self._fire)
            reward += more
        return observation, reward, terminated, truncated, info

    def _play(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        """Play one action on the emulator directly, since ale-py would copy each skipped frame."""
        game: Any = self.unwrapped
        if self._stretches:
            if len(self._stretches[-1][1]) == _STRETCH_STEPS:
                self._begin_stretch()
            self._stretches[-1][1].append(action)
        if game.continuous:
            return super().step(action)
        ale = game.ale
        reward = 0.0
        for frames_left in reversed(range(self.frame_skip)):
            reward += ale.act(self._joystick[action])
            if ale.game_over():
                break
            if frames_left < 2:
                ale.getScreenGrayscale(self.obs_buffer[frames_left])
        ended = ale.game_over(with_truncation=False), ale.game_truncated()
        return self._get_obs(), reward, *ended, game._get_info()

    def _begin_stretch(self) -> None:
        self._stretches.append((self.ale.cloneState(include_rng=True), []))

    def save_state(self) -> bytes:
        stretches = [(start.serialize(), actions) for start, actions in self._stretches]
        emulator = self.ale.cloneState(include_rng=True).serialize()
        return pack([emulator, self.obs_buffer, *stretches])

    def load_state(self, state: bytes) -> None:
        from ale_py import ALEState

        emulator, self.obs_buffer, *stretches = unpack(state)
        self.ale.reset_game()  # no action sticks now, as before a game's first stretch
        for start, actions in stretches:
            self.ale.restoreState(ALEState(start))
            for action in actions:
                for _ in range(self.frame_skip):
                    self.unwrapped.step(action)
        if stretches:
            self._stretches.clear()
            self._stretches += ((ALEState(start), actions) for start, actions in stretches)
        self.ale.restoreState(ALEState(emulator))


class _SingleFrames(VectorEnv):
    """ale-py's vector environment without its stack axis.

    It is reset by mask, since its same-step mode replaces the last `info` of an episode. It
    cannot step one game alone, so FIRE takes the place of the action that follows a lost life.
    """

    takes_reset_mask = True

    def __init__(self, games: Any) -> None:
        self._games = games
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = games.num_envs
        self.single_action_space = games.single_action_space
        frame_shape = games.single_observation_space.shape[1:]
        self.single_observation_space = gym.spaces.Box(0, 255, frame_shape, np.uint8)
        self._fire = _index_of_fire(games.ale.get_action_set())
        self._lives = np.zeros(self.num_envs, np.int64)
        self._lost_life = np.zeros(self.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:  # ale-py counts up from one seed, and takes only a C int
            seed_limit = 2**31 - self.num_envs
            seed = (
                np.array([n % seed_limit for n in seed])
                if isinstance(seed, list)
                else seed % seed_limit
            )
        frames, info = self._games.reset(seed=seed, options=options)
        self._lives = info["lives"].copy()
        self._lost_life[(options or {}).get("reset_mask", ...)] = False
        return frames[:, 0], info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if self._fire is not None:
            actions = np.where(self._lost_life, self._fire, actions)
        frames, reward, terminated, truncated, info = self._games.step(actions)
        lives = info["lives"].copy()
        self._lost_life = (lives > 0) & (lives < self._lives)
        self._lives = lives
        del info["env_id"]
        return frames[:, 0], reward, terminated, truncated, info
