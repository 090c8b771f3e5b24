"""An environment that shows its reset options, and a callback that sets them."""

import gymnasium as gym

from rollcast.experiments import Callback

TINY = {"agent.unroll": 4, "agent.hidden": [8], "agent.epochs": 1, "environment.count": 4}
ROUND = 16


class Level(gym.Env):
    """An episode is one step, which pays the `level` that it was reset with."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.level = (options or {}).get("level", 0)
        return 0, {}

    def step(self, action):
        return 0, float(self.level), True, False, {"is_success": self.level > 1}


class LevelUp(Callback):
    """Sets the level to the number of rounds so far, plus 100."""

    def on_start(self, run):
        self.on_round(run)

    def on_round(self, run):
        run.set_reset_options({"level": 100 + run.rounds})
        run.log("level", 100 + run.rounds)
