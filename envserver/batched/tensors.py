"""Batched torch simulators: those with rsl_rl's `VecEnv` contract, and Isaac Lab's.

An env server needs no torch, so this uses the one that the simulator has imported.
"""

import sys
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.envserver.batched.base import Adapter, infer_space
from rollcast.envserver.recovery.attributes import find_generators
from rollcast.proto.spaces import leaf_paths, unflatten
from rollcast.runtime.errors import RollcastError

CONTRACT = (
    "rsl_rl's contract is num_envs, num_actions, a get_observations() that gives tensors by name, "
    'and a step(actions) that gives (observations, rewards, dones, {"time_outs": ...}).'
)


class TensorStep(NamedTuple):
    """One step, as tensors on the simulator's device with a row for each environment."""

    observation: list[Any]
    """The observation's leaves. No later step changes them."""
    reward: Any
    terminated: Any
    truncated: Any
    final_observation: list[Any]
    """The last observations of the rows that ended. They are valid until the next step."""
    info: dict[str, Any]
    """Numbers and tensors of any shape, from `extras` and from its `log`."""


class TorchVector(Adapter):
    """A torch simulator as a vector environment.

    `step_tensors` never waits for the device, and `step` converts to NumPy. Isaac Lab's own
    environments step as Gymnasium's do, with five results, and reset by themselves.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._bare = getattr(env, "unwrapped", env)
        self._is_isaac = isinstance(env, gym.Env)
        actions = getattr(self._bare, "single_action_space", None)
        name = type(self._bare).__name__
        needed = ["num_envs", "get_observations", "step", *([] if actions else ["num_actions"])]
        if not self._is_isaac and (lacking := [x for x in needed if not hasattr(env, x)]):
            raise RollcastError(f"{name} has no {' or '.join(lacking)}. {CONTRACT}")
        first = env.reset()[0] if self._is_isaac else env.get_observations()
        size = int(self._bare.num_envs)
        self._torch: Any = sys.modules.get("torch")
        if not self._is_batch(first, size):
            raise RollcastError(
                f"{name} observes {first!r:.200}, and not tensors of {size} rows. {CONTRACT}"
            )
        actions = actions or spaces.Box(-np.inf, np.inf, (int(env.num_actions),))
        super().__init__(size, infer_space(first), actions)
        self._paths = leaf_paths(self.single_observation_space)
        self._observation = self._leaves(first)
        self.device = self._observation[0].device
        self.unused_seed: int | None = None
        """The seed that the simulator was made with, or None after its first reset."""
        has_clock = hasattr(env, "episode_length_buf") and hasattr(env, "max_episode_length")
        self.outlives_group = self._can_restart = has_clock or hasattr(env, "reset")
        config = getattr(self._bare, "cfg", None)
        self._time_outs_terminate = getattr(config, "is_finite_horizon", False)
        if hasattr(config, "compute_final_obs"):
            self._bare.cfg.compute_final_obs = True

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        first = self.seeds_from(seed)[0]
        self._torch.manual_seed(first)  # for every device
        with self._torch.no_grad():
            if self._seed_own(first) or first != self.unused_seed or hasattr(self._env, "reset"):
                self.outlives_group = False  # one that raises here is made again
                self.outlives_group = self._restart()
        self.unused_seed = None
        return self._as_arrays(self._observation), {}

    def step_tensors(self, action: Any) -> TensorStep:
        with self._torch.no_grad():
            results = self._env.step(action)
        if len(results) != 4 + self._is_isaac or not isinstance(results[-1], Mapping):
            raise RollcastError(f"A step gave {len(results)} results. {CONTRACT}")
        observation, reward, *flags, extras = results
        if not self._is_isaac and "time_outs" in extras:
            flags.append(extras["time_outs"])
        first, *others = (flag.reshape(self.num_envs).bool() for flag in flags)
        time_outs = others[0] if others else self._torch.zeros_like(first)
        ended = first | time_outs if self._is_isaac else first
        terminated = first if self._is_isaac else first & ~time_outs
        terminated = ended if self._time_outs_terminate else terminated
        # With no final observation, the one before it has the nearest value, as in rsl_rl.
        final = extras.get("final_obs")
        final = self._observation if final is None else self._leaves(final, copy=False)
        self._observation = self._leaves(observation)
        info = {key: x for key, x in extras.items() if key not in ("time_outs", "final_obs")}
        info |= info.pop("episode", None) or info.pop("log", None) or {}
        reward = reward.reshape(self.num_envs)
        return TensorStep(self._observation, reward, terminated, ended & ~terminated, final, info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        step = self.step_tensors(self._torch.from_numpy(actions).to(self.device))
        reward, terminated, truncated = (x.numpy(force=True) for x in step[1:4])
        numbers = self.numbers_in(step.info).items()
        info: Any = {key: x.cpu().expand(self.num_envs).numpy() for key, x in numbers}
        if terminated.any() or truncated.any():
            info["final_obs"] = self._as_arrays(step.final_observation)
        return self._as_arrays(step.observation), reward, terminated, truncated, info

    def numbers_in(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return each numeric entry of `info` as one value per environment, or else its mean."""
        found = {}
        for key, value in info.items():
            if isinstance(value, self._torch.Tensor | int | float):
                x = self._torch.as_tensor(value).detach().float()
                found[key.strip("/")] = x if x.shape == (self.num_envs,) else x.mean()
        return found

    def close_extras(self, **_: Any) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def _seed_own(self, seed: int) -> bool:
        """Seed the simulator's own generators and `seed` method. Return whether it has either."""
        owned = [x for x in vars(self._bare).values() if isinstance(x, self._torch.Generator)]
        owned += find_generators(self._bare).values()
        seeds = np.random.SeedSequence(seed).generate_state(len(owned)).tolist()
        for generator, own in zip(owned, seeds, strict=True):
            if bits := getattr(generator, "bit_generator", None):
                bits.state = type(bits)(own).state
            else:
                (getattr(generator, "manual_seed", None) or generator.seed)(own)
        if has_method := callable(getattr(self._bare, "seed", None)):
            self._bare.seed(seed)
        return has_method or bool(owned)

    def _restart(self) -> bool:
        """Reset all rows, by timing them out if there is no `reset`. Return whether it worked."""
        env = self._env
        if hasattr(env, "reset"):
            started = env.reset()
            self._observation = self._leaves(
                started[0] if self._is_isaac else env.get_observations()
            )
        elif self._can_restart:
            env.episode_length_buf[:] = env.max_episode_length
            idle = np.zeros((self.num_envs, *(self.single_action_space.shape or ())))
            _, _, terminated, truncated, _ = self.step(idle.astype(self.single_action_space.dtype))
            return bool((terminated | truncated).all())
        return self._can_restart

    def _is_batch(self, value: Any, size: int) -> bool:
        if isinstance(value, Mapping):
            return all(self._is_batch(part, size) for part in value.values())
        return bool(self._torch) and self._torch.is_tensor(value) and value.shape[:1] == (size,)

    def _leaves(self, observation: Any, copy: bool = True) -> list[Any]:
        """Return an observation's leaves, copied by default since a simulator may reuse them."""
        leaves = (reduce(getitem, path, observation).detach() for path in self._paths)
        torch = self._torch
        return [
            x.to(x.dtype if x.dtype == torch.uint8 else torch.float32, copy=copy) for x in leaves
        ]

    def _as_arrays(self, leaves: list[Any]) -> Any:
        return unflatten(self.single_observation_space, (x.numpy(force=True) for x in leaves))
