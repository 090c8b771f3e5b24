"""Small PettingZoo environments whose results are known."""

from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

GAMES = Path(__file__).resolve()
NIM = f"{GAMES.parents[2] / 'examples/nim.py'}:Nim"

# Each turn's player, the rewards that follow it, and who then joins, dies or is truncated.
SCRIPT = [
    ("a", {"a": 1}, {}),
    ("b", {"a": 2}, {"c": "joins"}),
    ("c", {"a": 4, "b": 8}, {"b": "dies"}),
    ("a", {"c": 16}, {}),
    ("c", {"a": -32, "c": 64}, {"a": "dies", "c": "is truncated"}),
]


class _Script:
    """An observation is the turn's number, and the player's."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.MultiDiscrete([len(SCRIPT) + 1, 3])

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.turn, self.possible_agents.index(agent)])


class ScriptedTurns(_Script, AECEnv):
    def reset(self, seed=None, options=None):
        self.turn = 0
        self.agents = []
        for name in ("rewards", "_cumulative_rewards", "terminations", "truncations", "infos"):
            setattr(self, name, {})
        self._join("a")
        self._join("b")
        self.agent_selection = "a"

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player] or self.truncations[player]:
            self._was_dead_step(action)
            return
        expected, rewards, events = SCRIPT[self.turn]
        assert player == expected
        assert action in (0, 1)
        self.turn += 1
        for name, event in events.items():
            if event == "joins":
                self._join(name)
            else:
                (self.terminations if event == "dies" else self.truncations)[name] = True
        self.rewards = dict.fromkeys(self.agents, 0) | rewards
        self._cumulative_rewards[player] = 0
        self._accumulate_rewards()
        self.agent_selection = SCRIPT[self.turn % len(SCRIPT)][0]
        self._deads_step_first()

    def _join(self, name):
        self.agents.append(name)
        self.rewards[name] = self._cumulative_rewards[name] = 0
        self.terminations[name] = self.truncations[name] = False
        self.infos[name] = {}


class ScriptedParallel(_Script, ParallelEnv):
    """The same game. Only the player whose turn it is gets an observation."""

    def reset(self, seed=None, options=None):
        self.turn = 0
        self.agents = ["a", "b"]
        return {"a": self.observe("a")}, {}

    def step(self, actions):
        player, rewards, events = SCRIPT[self.turn]
        assert list(actions) == [player]
        self.turn += 1
        dead = {name: True for name, event in events.items() if event == "dies"}
        cut = {name: True for name, event in events.items() if event == "is truncated"}
        joined = [name for name, event in events.items() if event == "joins"]
        self.agents = [name for name in self.agents + joined if name not in dead | cut]
        seeing = [*cut, *(name for name, _, _ in SCRIPT[self.turn : self.turn + 1])]
        return {name: self.observe(name) for name in seeing}, rewards, dead, cut, {}


class Cues(ParallelEnv):
    """Each player is paid for naming its own cue. Red has two choices, and blue three.

    With `masked`, `info` forbids one wrong choice. With `secret`, each is also paid a number that
    only `state()` shows.
    """

    possible_agents = ("red_0", "blue_0", "red_1")

    def __init__(self, masked=False, secret=False, fails_after=None):
        self._masked = masked
        self._has_secret = secret
        self._steps_to_failure = fails_after
        self._rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self._choices(agent),))

    def action_space(self, agent):
        return spaces.Discrete(self._choices(agent), start=1)

    def state(self):
        return np.float32([self._secret])

    def reset(self, seed=None, options=None):
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._cues = {x: int(self._rng.integers(self._choices(x))) for x in self.agents}
        self._secret = self._has_secret * self._rng.uniform(-2, 2)
        masks = {x: {"action_mask": self._mask(x)} for x in self.agents if self._masked}
        return self._observations(), masks

    def step(self, actions):
        if self._steps_to_failure is not None:
            self._steps_to_failure -= 1
            assert self._steps_to_failure, "the game crashed"
        assert all(self._mask(x)[action - 1] for x, action in actions.items()) or not self._masked
        rewards = {x: (actions[x] - 1 == cue) + self._secret for x, cue in self._cues.items()}
        self.agents = []
        return self._observations(), rewards, dict.fromkeys(rewards, True), {}, {}

    def _observations(self):
        return {x: np.eye(self._choices(x), dtype="f4")[cue] for x, cue in self._cues.items()}

    def _mask(self, agent):
        count = self._choices(agent)
        return np.int8(np.arange(count) != (self._cues[agent] + 1) % count)

    def _choices(self, agent):
        return 2 if agent.startswith("red") else 3


class Steering(Cues):
    """Red and blue are paid for a Box action near their cue's number."""

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def step(self, actions):
        rewards = {x: -abs(actions[x].item() - cue / 2) for x, cue in self._cues.items()}
        self.agents = []
        return self._observations(), rewards, dict.fromkeys(rewards, True), {}, {}


class PaidThroughLast(AECEnv):
    """Two players each move twice, and each move pays the mover 1 and the other 10.

    `keeps` says which of PettingZoo's two records of rewards is right, and how the other is wrong.
    """

    possible_agents = ("a", "b")

    def __init__(self, keeps="both", flag=False):
        self._keeps = keeps
        self.metadata = {"is_parallelizable": flag}

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.agent_selection = "a"
        self.moves = 0
        for name in ("rewards", "_cumulative_rewards", "terminations", "truncations"):
            setattr(self, name, dict.fromkeys(self.agents, 0))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        self.agent_selection = "b" if mover == "a" else "a"
        self.terminations = dict.fromkeys(self.agents, self.moves == 4)
        self.rewards = {mover: 1, self.agent_selection: 10}
        if self._keeps != "rewards, never cleared":
            self._cumulative_rewards[mover] = 0
        if self._keeps != "rewards, never accumulated":
            self._accumulate_rewards()
        if self._keeps == "last" or (self._keeps == "last at the end" and self.moves == 4):
            self._clear_rewards()
        return None


class OwnLast(PaidThroughLast):
    """Its `last` pays 100 more at the end."""

    def last(self, observe=True):
        observation, reward, terminated, *rest = super().last(observe)
        return observation, reward + 100 * terminated, terminated, *rest


class Echo(PaidThroughLast):
    """It claims to be parallelizable, but b must see a's move, and is paid for repeating it."""

    render_mode = None

    def __init__(self, moves=2):
        super().__init__(flag=True)
        self._length = moves

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return self._shown

    def reset(self, seed=None, options=None):
        super().reset()
        self._shown = 2

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        self.rewards = {"a": 0, "b": float(mover == "b" and action == self._shown)}
        self._shown = action if mover == "a" else 2
        self.agent_selection = "b" if mover == "a" else "a"
        self.terminations = dict.fromkeys(self.agents, self.moves == self._length)
        self._cumulative_rewards[mover] = 0
        return self._accumulate_rewards()


class Lottery(Cues):
    """Every player gets the same random reward, whatever it does."""

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, self._rng.normal()), *rest
