"""Nim: rollcast train environment.id=examples/nim.py:Nim agent.self_play.pool=10"""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Nim(AECEnv):
    """Two players take 1, 2 or 3 of 15 sticks in turn. Whoever takes the last one wins."""

    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Dict(sticks=spaces.Discrete(16), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return {"sticks": self.sticks, "action_mask": np.int8(np.arange(3) < self.sticks)}

    def reset(self, seed=None, options=None):
        self.sticks = 15
        self.agents = list(self.possible_agents)
        self.agent_selection = "first"
        for name in ("rewards", "_cumulative_rewards", "terminations", "truncations"):
            setattr(self, name, dict.fromkeys(self.agents, 0))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.agent_selection = "second" if mover == "first" else "first"
        self.sticks -= action + 1
        if self.sticks == 0:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        return self._accumulate_rewards()
