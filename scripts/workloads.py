"""The training workloads that Rollcast and Stable-Baselines3 are both timed on."""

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
    """The first round is not timed."""
    agent: str = "ppo"
    overrides: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return self.rounds * self.envs * self.unroll

    @property
    def has_pixels(self) -> bool:
        return self.preset != "cartpole"

    @property
    def hyperparameters(self) -> list[str]:
        """Return the workload's overrides, without those that say when to stop."""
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
        return [
            *self.hyperparameters,
            f"training.steps={self.steps}",
            "training.target_return=null",
        ]


# Only 12 rounds of this size fit in the pass mark's budget of steps, so each must learn more.
_LARGE_ROUND_TUNING = (
    "agent.lr=0.01",
    "agent.clip_schedule=constant",
    "agent.gae_lambda=0.95",
    "agent.normalize_rewards=true",
)
_CARTPOLE = Workload(
    "cartpole",
    "CartPole-v1",
    envs=64,
    unroll=128,
    minibatch=2048,
    passes=4,
    rounds=31,
    overrides=_LARGE_ROUND_TUNING,
)
_PLAIN_DQN = (
    "agent.warmup_steps=0",
    "agent.hidden=[256,256]",
    "agent.double=false",
    "agent.dueling=false",
)
WORKLOADS = {
    "cartpole-ppo": _CARTPOLE,
    "cartpole-ppo-scalar": _CARTPOLE._replace(
        overrides=(*_LARGE_ROUND_TUNING, "environment.vectorize=scalar")
    ),
    "cartpole-ppo-small": Workload(
        "cartpole", "CartPole-v1", envs=8, unroll=32, minibatch=256, passes=20, rounds=101
    ),
    "cartpole-dqn": Workload(
        "cartpole",
        "CartPole-v1",
        envs=8,
        unroll=32,
        minibatch=64,
        passes=128,
        rounds=41,
        agent="dqn",
        overrides=_PLAIN_DQN,
    ),
    "pong-ppo": Workload(
        "pong", "PongNoFrameskip-v4", envs=8, unroll=128, minibatch=256, passes=4, rounds=9
    ),
    "tetris-ppo": Workload(
        "tetris", "TetrisA-v3", envs=8, unroll=128, minibatch=256, passes=4, rounds=7
    ),
}
