"""A contextual bandit that every agent can solve in a fraction of a second, on any observation."""

import gymnasium as gym
import numpy as np
from envs import SPACES
from rollouts import alone, collect

from rollcast.accel.devices import load_backend
from rollcast.agents import Context, Policy
from rollcast.envserver.recipe import Recipe

CUES = 3
ENVS = 16
BANDIT_OVERRIDES = (
    f"environment.id={__file__}:Bandit",
    "environment.kwargs.observes=discrete",
    "environment.kwargs.takes=discrete",
)
# For each cue, the corner of the Box that pays most.
BEST_CORNERS = np.array([[1, 1, -1, -1], [-1, 1, 1, -1], [1, -1, 1, 1]])


class Bandit(gym.Env):
    """Shows one of three cues, and pays 1 for that cue's own action. An episode is one step.

    A policy that ignores the cue scores at most 1/3 on average.
    """

    def __init__(self, observes, takes):
        self.observes = observes
        self.observation_space = SPACES[observes]
        self.action_space = SPACES[takes]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(CUES))
        return self._observation(), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action), action
        if isinstance(space, gym.spaces.Discrete):
            reward = action - space.start == self.cue
        elif isinstance(space, gym.spaces.Dict):
            choice, bits = action["use"]
            is_first = self.cue == 0
            wanted = [choice - 1 == self.cue, bits[1] == is_first, action["aim"][1] == 2 - self.cue]
            wanted += [(action["move"][1] > 0.2) == is_first, (action["grip"][0] > 0.3) != is_first]
            reward = np.mean(wanted)
        else:
            scaled = 2 * (action - space.low) / (space.high - space.low) - 1
            reward = np.mean(scaled.ravel() * BEST_CORNERS[self.cue])
        return self._observation(), float(reward), True, False, {}

    def _observation(self):
        space = self.observation_space
        if self.observes == "discrete":
            return space.start + self.cue
        if self.observes == "board":
            return np.indices(space.shape)[2] == self.cue
        image = np.zeros(space.shape if self.observes == "image" else space["a"].shape, np.uint8)
        image[:, 12 * self.cue : 12 * (self.cue + 1)] = 255
        if self.observes == "image":
            return image
        return {"z": (self.cue, np.eye(2, dtype=np.int8)), "a": image}


def bandit_recipe(observes, takes):
    return Recipe(f"{__file__}:Bandit", {"observes": observes, "takes": takes})


class Greedy(Policy):
    def __init__(self, policy):
        self.policy = policy

    def act(self, observation, context):
        return self.policy.act(observation, Context(None, context.age, context.place))


def train(agent, recipe, rounds, seed=0):
    """Return the learner and its last metrics. Each round is played by the latest weights."""
    backend = load_backend()
    learner = agent.learner(alone(ENVS, seed))
    unroll = agent.config.unroll
    for number in range(rounds):
        policy = agent.policy(backend, learner.weights())
        rollouts = collect(recipe, ENVS, unroll, policy=policy, seed=number * ENVS)
        metrics = learner.update(rollouts, number * ENVS * unroll)
    return learner, metrics


def greedy_reward(agent, learner, recipe):
    policy = Greedy(agent.policy(load_backend(), learner.weights()))
    (rollout,) = collect(recipe, ENVS, unroll=12, policy=policy)
    return float(rollout.reward.mean())
