"""The work that both sides of the benchmark do."""

from typing import NamedTuple


class Workload(NamedTuple):
    preset: str
    env_id: str
    envs: int
    unroll: int
    minibatch: int
    passes: int
    """PPO's epochs over a round, or DQN's updates after one."""
    rounds: int
    """How many are run. The first is not timed."""
    agent: str = "ppo"
    overrides: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return self.rounds * self.envs * self.unroll

    @property
    def has_pixels(self) -> bool:
        return self.preset != "cartpole"

    @property
    def recipe(self) -> list[str]:
        """Its settings, but for when to stop."""
        passes = f"agent.epochs={self.passes}"
        if self.agent == "dqn":
            passes = f"agent.updates_per_step={self.passes / (self.envs * self.unroll)}"
        return [
            f"agent={self.agent}",
            f"environment={self.preset}",
            f"environment.count={self.envs}",
            f"agent.unroll={self.unroll}",
            f"agent.minibatch={self.minibatch}",
            passes,
            *self.overrides,
        ]

    @property
    def settings(self) -> list[str]:
        return [*self.recipe, f"training.steps={self.steps}", "training.target_return=null"]


# With rounds this large the pass mark's budget allows only 12, so each must go further.
_BOLD = (
    "agent.lr=0.01",
    "agent.clip_schedule=constant",
    "agent.gae_lambda=0.95",
    "agent.normalize_rewards=true",
)
_CARTPOLE = Workload("cartpole", "CartPole-v1", 64, 128, 2048, 4, rounds=31, overrides=_BOLD)
_PLAIN = (
    "agent.warmup_steps=0",
    "agent.hidden=[256,256]",
    "agent.double=false",
    "agent.dueling=false",
)
WORKLOADS = {
    "cartpole-ppo": _CARTPOLE,
    "cartpole-ppo-scalar": _CARTPOLE._replace(overrides=(*_BOLD, "environment.vectorize=scalar")),
    "cartpole-ppo-small": Workload("cartpole", "CartPole-v1", 8, 32, 256, 20, rounds=101),
    "cartpole-dqn": Workload("cartpole", "CartPole-v1", 8, 32, 64, 128, 41, "dqn", _PLAIN),
    "pong-ppo": Workload("pong", "PongNoFrameskip-v4", 8, 128, 256, 4, rounds=9),
    "tetris-ppo": Workload("tetris", "TetrisA-v3", 8, 128, 256, 4, rounds=7),
}
