"""The agents and environments that `marks.py` trains, each with its budget and its mark."""

from typing import NamedTuple

from support.workloads import WORKLOADS

SEEDS = 5
# The test return that every seed must reach, for each environment.
MARKS = {
    "cartpole": 475,
    "acrobot": -100,
    "lunarlander": 200,
    "pendulum": -200,
    "mountaincar-continuous": 90,
    "inverted-pendulum": 950,
}
_OPENCL_ACTING = ["layout.inference=opencl"]
VARIANTS = {
    "": [],
    "opencl-acting": _OPENCL_ACTING,
    "opencl-all": [
        *_OPENCL_ACTING,
        "layout.learning=opencl",
        "layout.replay=opencl",
        "agent.prioritized=true",
    ],
    "opencl-binary": _OPENCL_ACTING,
    "plain-critic": ["agent.critic_keys=[state]"],
    "timed-large": WORKLOADS["cartpole-ppo"].hyperparameters,
    "timed-scalar": WORKLOADS["cartpole-ppo-scalar"].hyperparameters,
    "timed": WORKLOADS["cartpole-dqn"].hyperparameters,
    "timed-own-loss": WORKLOADS["own-loss"].hyperparameters,
}


class Paper(NamedTuple):
    """How a benchmark that papers use is run and scored."""

    mark: float
    published: str = ""
    """The published figure and its source. Without one, the mark is an estimate."""
    score: str = "return"
    """Or a percentage: `success` or `walking`, of episodes; `teacher` or `clone`, of its return."""
    seeds: int = SEEDS
    stop_at: float | None = None
    """A long run stops early, once its last 100 episodes have this mean return."""
    episodes: int = 100
    stochastic: bool = False
    """Whether the test draws actions. With no random start, greedy episodes are all the same."""


class Case(NamedTuple):
    agent: str
    environment: str
    budget: int
    """The most steps that training may take."""
    ranks: int = 1
    variant: str = ""
    """A key of `VARIANTS`."""
    paper: Paper | None = None

    @property
    def mark(self) -> float:
        return self.paper.mark if self.paper else MARKS[self.environment]

    @property
    def name(self) -> str:
        name = f"{self.agent}-{self.environment}-{self.ranks}"
        return f"{name}-{self.variant}" if self.variant else name


CASES = [
    Case("ppo", "cartpole", 100_000),
    Case("ppo", "cartpole", 100_000, ranks=2),
    Case("ppo", "cartpole", 100_000, ranks=8),
    Case("dqn", "cartpole", 50_000),
    Case("dqn", "cartpole", 50_000, ranks=2),
    Case("apex", "cartpole", 200_000),
    Case("a2c", "cartpole", 500_000),
    Case("impala", "cartpole", 1_000_000),
    Case("reinforce", "cartpole", 1_000_000),
    Case("dqn", "acrobot", 100_000),
    Case("a2c", "acrobot", 500_000),
    Case("ppo", "acrobot", 1_000_000),
    Case("ppo", "lunarlander", 1_000_000),
    Case("ddpg", "pendulum", 20_000),
    Case("ddpg", "pendulum", 20_000, ranks=2),
    Case("td3", "pendulum", 20_000),
    Case("sac", "pendulum", 20_000),
    Case("ppo", "pendulum", 200_000),
    Case("ddpg", "mountaincar-continuous", 300_000),
    Case("ppo", "inverted-pendulum", 100_000),
    Case("sac", "inverted-pendulum", 20_000),
    Case("ppo", "cartpole", 100_000, variant="opencl-acting"),
    Case("dqn", "cartpole", 50_000, variant="opencl-acting"),
    Case("dqn", "cartpole", 50_000, variant="opencl-binary"),
    Case("dqn", "cartpole", 50_000, variant="opencl-all"),
    Case("ppo", "cartpole", 100_000, variant="timed-large"),
    Case("ppo", "cartpole", 100_000, variant="timed-scalar"),
    Case("ppo", "cartpole", 100_000, variant="timed-own-loss"),
    Case("dqn", "cartpole", 50_000, variant="timed"),
]

_ZOO = "RL Baselines3 Zoo"
_WALKING = Paper(90, score="walking", seeds=1, episodes=10)
PAPER_CASES = [
    Case("ppo", "hopper", 1_000_000, paper=Paper(2400, f"2,410 ({_ZOO})", stop_at=2700)),
    Case("ppo", "walker2d", 1_000_000, paper=Paper(3400, f"3,479 ({_ZOO})", stop_at=3500)),
    Case("sac", "halfcheetah", 1_000_000, paper=Paper(9500, f"9,535 ({_ZOO})", seeds=1)),
    Case("sac", "hopper", 1_000_000, paper=Paper(2300, f"2,326 ({_ZOO})", seeds=1, stop_at=2400)),
    Case("td7", "halfcheetah", 300_000, paper=Paper(14_000, "15,031 (TD7's paper)", seeds=1)),
    Case("td7", "walker2d", 300_000, paper=Paper(5000, "5,379 (TD7's paper)", seeds=1)),
    Case("td7", "ant", 300_000, paper=Paper(5500, "6,171 (TD7's paper)", seeds=1)),
    Case("tqc", "fetch-reach", 20_000, paper=Paper(95, f"a return of -1.66 ({_ZOO})", "success")),
    Case("tqc", "pendulum", 20_000, paper=Paper(-200)),
    Case("crossq", "pendulum", 20_000, paper=Paper(-200)),
    Case("rainbow", "acrobot", 100_000, paper=Paper(-85, f"-69 (QR-DQN, {_ZOO})")),
    Case("pqn", "cartpole", 500_000, paper=Paper(475)),
    Case("sac", "cartpole", 100_000, paper=Paper(475)),
    Case("ppo", "minatar", 10_000_000, paper=Paper(28, "28 (gymnax)", seeds=1, stop_at=30)),
    Case("pqn", "minatar", 10_000_000, paper=Paper(28, "28 (PPO, gymnax)", seeds=1, stop_at=30)),
    Case("sac", "pendulum-no-velocity", 50_000, paper=Paper(-200)),
    Case("dqn", "popgym", 1_000_000, paper=Paper(0.9)),
    Case("ppo", "popgym", 1_000_000, paper=Paper(0.9)),
    Case("ppo", "minigrid", 300_000, paper=Paper(0.9)),
    Case("ppo", "pong", 3_000_000, paper=Paper(18, seeds=1, stop_at=18, episodes=30)),
    Case(
        "reinforce",
        "pong",
        15_000_000,
        paper=Paper(-12, seeds=1, stop_at=-12, episodes=30, stochastic=True),
    ),
    Case("ppo", "go1-quick", 8_003_584, paper=_WALKING),
    Case("ppo", "go1-quick", 8_003_584, variant="plain-critic", paper=_WALKING),
    Case("bc", "lunarlander", 100_000, paper=Paper(90, score="teacher")),
    Case("iql", "hopper", 15_360, paper=Paper(150, "164 (IQL's paper, on D4RL)", "clone")),
]
