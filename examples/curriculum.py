"""A curriculum by callback: PPO opens a combination lock, starting ever further from its end.

Random play opens the whole lock once in a million tries, so PPO alone never sees a reward.

    python examples/curriculum.py
"""

import gymnasium as gym

from rollcast.experiments import Callback, evaluate, train

DIGITS = [int(digit) for digit in "01101000110111001010"]


class Lock(gym.Env):
    """A lock that pays 1 for entering its last `digits` digits, by default all of them."""

    observation_space = gym.spaces.Discrete(len(DIGITS) + 1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = len(DIGITS) - (options or {}).get("digits", len(DIGITS))
        return self.position, {}

    def step(self, action):
        is_right = action == DIGITS[self.position]
        self.position += 1
        is_open = is_right and self.position == len(DIGITS)
        return self.position, float(is_open), bool(is_open or not is_right), False, {}


class Harder(Callback):
    """Adds a digit after every 50 wins, and stops once the whole lock is mastered."""

    def on_start(self, run):
        self.set_digits(run, run.reset_options.get("digits", 1))  # a resumed run goes on from there

    def on_episode(self, run, episode):
        self.wins += episode.total > 0 and episode.length == self.digits

    def on_round(self, run):
        run.log("curriculum/digits", self.digits)
        if self.wins >= 50 and self.digits < len(DIGITS):
            self.set_digits(run, self.digits + 1)
        elif self.wins >= 50 and run.mean_return > 0.9:
            run.stop()

    def set_digits(self, run, digits):
        self.digits = digits
        self.wins = 0
        run.set_reset_options({"digits": digits})


SETTINGS = {"agent.lr": 0.002, "agent.epochs": 4, "training.steps": 100_000}

if __name__ == "__main__":
    run = train(SETTINGS, environment=Lock, callbacks=[Harder()])
    print("The whole lock pays", evaluate(run, environment=Lock)["mean_return"])
