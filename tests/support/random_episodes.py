"""Made-up episodes, for the tests of code that stores rollouts."""

import itertools

import numpy as np

from rollcast.agents import Rollout


class RandomEpisodes:
    """Makes rollouts of numbered frames and actions, and keeps each whole episode to check them."""

    def __init__(self, seed, envs, stack):
        self.rng = np.random.default_rng(seed)
        self.stack = stack
        self.numbers = itertools.count(1)
        self.episodes = [self._begin() for _ in range(envs)]
        self.steps = {}

    def _begin(self):
        return {"frames": [next(self.numbers)], "rewards": [], "end": None}

    def stacked(self, episode, t):
        return [episode["frames"][max(0, t - back)] for back in reversed(range(self.stack))]

    def rollout(self, unroll):
        if self.rng.random() < 0.2:
            for episode in self.episodes:
                episode["end"] = "fault"
            self.episodes = [self._begin() for _ in self.episodes]
        shape = unroll, len(self.episodes)
        frames = np.transpose([self.stacked(e, len(e["rewards"])) for e in self.episodes]).tolist()
        age = [[len(e["rewards"]) for e in self.episodes]]
        finals = []
        reward = self.rng.integers(-2, 3, shape).astype("f4")
        terminated, truncated = self.rng.random((2, *shape)) < 0.15
        action = np.array([next(self.numbers) for _ in range(reward.size)]).reshape(shape)
        for t in range(unroll):
            for env, episode in enumerate(self.episodes):
                self.steps[action[t, env]] = episode, len(episode["rewards"])
                episode["rewards"].append(reward[t, env])
                episode["frames"].append(next(self.numbers))
                if terminated[t, env] or truncated[t, env]:
                    episode["end"] = "terminated" if terminated[t, env] else "truncated"
                    finals.append(episode["frames"][-1])
                    self.episodes[env] = self._begin()
            frames.append([e["frames"][-1] for e in self.episodes])
            age.append([len(e["rewards"]) for e in self.episodes])
        seen = (np.array(frames),)
        last = (np.array(finals, int),)
        return Rollout(
            0, 0, seen, np.array(age), reward, terminated, truncated, last, {"action": action}
        )
