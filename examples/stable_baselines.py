"""Trains Stable-Baselines3's PPO on env servers: python stable_baselines.py STEPS ADDRESS..."""

import sys

from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from rollcast.envserver import RemoteVectorEnv


class RemoteVecEnv(VecEnv):
    """Adapts a RemoteVectorEnv to Stable-Baselines3's VecEnv, which resets within the step."""

    def __init__(self, addresses):
        env = RemoteVectorEnv(addresses, autoreset_mode=AutoresetMode.SAME_STEP)
        self.env = DictInfoToList(env)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        observation, self.reset_infos = self.env.reset(seed=self._seeds)
        self._reset_seeds()
        return observation

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observation, reward, terminated, truncated, infos = self.env.step(self.actions)
        for env in (terminated | truncated).nonzero()[0]:
            last = {
                "terminal_observation": infos[env]["final_obs"],
                "TimeLimit.truncated": not terminated[env],
            }
            infos[env] = infos[env].get("final_info", {}) | last
        return observation, reward, terminated | truncated, infos

    def close(self):
        self.env.close()

    def get_attr(self, name, indices=None):
        return [getattr(self.env, name) for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False for _ in self._get_indices(indices)]

    def set_attr(self, *arguments, **keywords):
        raise AttributeError("A server's environments are in other processes.")

    env_method = set_attr


steps = int(sys.argv[1])
env = VecMonitor(RemoteVecEnv(sys.argv[2:]))
model = PPO("MlpPolicy", env, n_steps=128, seed=0, device="cpu", verbose=1)
model.learn(steps)
env.close()
