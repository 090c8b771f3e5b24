"""The work that both sides of the benchmark do."""

from typing import NamedTuple


class Workload(NamedTuple):
    preset: str
    env_id: str
    envs: int
    unroll: int
    minibatch: int
    epochs: int
    rounds: int
    """How many are run. The first is not timed."""
    overrides: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return self.rounds * self.envs * self.unroll

    @property
    def settings(self) -> list[str]:
        return [
            f"environment={self.preset}",
            f"environment.count={self.envs}",
            f"agent.unroll={self.unroll}",
            f"agent.minibatch={self.minibatch}",
            f"agent.epochs={self.epochs}",
            f"training.steps={self.steps}",
            "training.target_return=null",
            *self.overrides,
        ]


_CARTPOLE = Workload("cartpole", "CartPole-v1", 64, 128, 2048, 4, rounds=31)
WORKLOADS = {
    "cartpole-ppo": _CARTPOLE,
    "cartpole-ppo-scalar": _CARTPOLE._replace(overrides=("environment.vectorize=scalar",)),
    "cartpole-ppo-small": Workload("cartpole", "CartPole-v1", 8, 32, 256, 20, rounds=101),
    "pong-ppo": Workload("pong", "PongNoFrameskip-v4", 8, 128, 256, 4, rounds=9),
}
