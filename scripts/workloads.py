"""The training workloads that Rollcast and its peers are timed on.

The peers import this from environments of their own, so it needs only the standard library.
"""

from pathlib import Path
from typing import NamedTuple

SUPPORT = Path(__file__).resolve().with_name("support")
SCALAR = "environment.vectorize=scalar"
ENDLESS_STEPS = 10**9
"""A timed run is stopped by the clock. Over this many steps, its schedules barely move."""
EXPLORATION_FRACTION = 1e-6
"""Of those steps. DQN then acts greedily, as it does for most of a real run."""


class Workload(NamedTuple):
    env_id: str
    envs: int
    unroll: int
    minibatch: int
    updates: int
    """Gradient updates in a round."""
    observation: tuple[int, ...]
    """The shape that the network reads. An image's channels come first."""
    actions: int
    peers: tuple[str, ...]
    """The trainers that can do this work, with the usual winner first."""
    targets: tuple[float, ...]
    """The ratios to reach: with the default layout, and then served."""
    agent: str = "ppo"
    hidden: tuple[int, ...] = (64, 64)
    lr: float = 3e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    overrides: tuple[str, ...] = ()
    seconds: float = 3
    """How long a turn lasts."""
    update_path: str = ""
    """Text that the run's log must have, to show that it updated as this workload means it to."""
    variant_of: str | None = None
    """A workload that does the same work another way, and that this one is compared with."""

    @property
    def round_steps(self) -> int:
        return self.envs * self.unroll

    @property
    def epochs(self) -> int:
        return self.updates * self.minibatch // self.round_steps

    @property
    def has_pixels(self) -> bool:
        return len(self.observation) == 3

    @property
    def is_emulated(self) -> bool:
        return self.env_id.startswith(("Pong", "Tetris"))

    @property
    def is_camera(self) -> bool:
        return self.has_pixels and not self.is_emulated

    def scaled(self, factor: float) -> "Workload":
        return self._replace(seconds=factor * self.seconds)

    @property
    def hyperparameters(self) -> list[str]:
        """Return the workload's overrides, without those that say when to stop."""
        agent = {
            "unroll": self.unroll,
            "minibatch": self.minibatch,
            "hidden": str(list(self.hidden)).replace(" ", ""),
            "lr": self.lr,
            "gamma": self.gamma,
        }
        if self.agent in ("dqn", "sac"):
            agent |= {"updates_per_step": self.updates / self.round_steps, "warmup_steps": 0}
        else:
            agent |= {"epochs": self.epochs, "gae_lambda": self.gae_lambda}
        return [
            f"agent={self.agent}",
            f"environment.id={self.env_id}",
            f"environment.count={self.envs}",
            *(f"agent.{key}={value}" for key, value in agent.items()),
            *self.overrides,
        ]

    @property
    def settings(self) -> list[str]:
        """Return the overrides of a run that lasts one turn."""
        exploration = [f"agent.exploration_fraction={EXPLORATION_FRACTION}"]
        return [
            *self.hyperparameters,
            *(exploration if self.agent == "dqn" else []),
            f"training.steps={ENDLESS_STEPS}",
            f"training.seconds={self.seconds}",
            "training.target_return=null",
            "checkpoint.replay=false",
        ]

    def for_rounds(self, rounds: int) -> list[str]:
        """Return the overrides of a run of a fixed length."""
        steps = rounds * self.round_steps
        return [*self.hyperparameters, f"training.steps={steps}", "training.target_return=null"]


_CARTPOLE_SMALL = Workload(
    "CartPole-v1",
    envs=8,
    unroll=32,
    minibatch=256,
    updates=20,
    observation=(4,),
    actions=2,
    peers=("Rejax", "SBX", "Stable-Baselines3"),
    targets=(1.5, 0.8),
    lr=1e-3,
    gamma=0.98,
    gae_lambda=0.8,
)
# Only 12 rounds of this size fit in the pass mark's budget of steps, so each must learn more.
_CARTPOLE = _CARTPOLE_SMALL._replace(
    envs=64,
    unroll=128,
    minibatch=2048,
    updates=16,
    targets=(3, 1.5),
    lr=0.01,
    gae_lambda=0.95,
    overrides=("agent.clip_schedule=constant", "agent.normalize_rewards=true"),
)
_CHEETAH = Workload(
    "HalfCheetah-v5",
    envs=8,
    unroll=256,
    minibatch=64,
    updates=320,
    observation=(17,),
    actions=6,
    peers=("SBX", "Stable-Baselines3"),
    targets=(7, 6),
    # The peers normalise nothing.
    overrides=(
        "agent.normalize_observations=false",
        "agent.normalize_rewards=false",
    ),
)
_PONG = Workload(
    "PongNoFrameskip-v4",
    envs=8,
    unroll=128,
    minibatch=256,
    updates=16,
    observation=(4, 84, 84),
    actions=6,
    peers=("Stable-Baselines3",),
    targets=(3.5, 3.5),
    hidden=(),
    gae_lambda=0.9,
    seconds=9,
)
WORKLOADS = {
    "cartpole-ppo": _CARTPOLE,
    "cartpole-ppo-own-loss": _CARTPOLE._replace(
        agent=f"{SUPPORT / 'own_loss.py'}:OwnLoss",
        update_path="torch on",
        variant_of="cartpole-ppo",
        targets=(0.5,),
    ),
    "cartpole-ppo-callback": _CARTPOLE._replace(
        overrides=(*_CARTPOLE.overrides, f"callbacks=['{SUPPORT / 'idle_callback.py'}:Idle']"),
        variant_of="cartpole-ppo",
        targets=(0.97,),
    ),
    # Rejax compiles its own CartPole, so it cannot step Gymnasium's.
    "cartpole-ppo-scalar": _CARTPOLE._replace(
        peers=("SBX", "Stable-Baselines3"),
        overrides=(*_CARTPOLE.overrides, SCALAR),
        targets=(3, 3),
    ),
    "cartpole-ppo-small": _CARTPOLE_SMALL,
    # Rejax's DQN fixes its own layer sizes.
    "cartpole-dqn": _CARTPOLE_SMALL._replace(
        agent="dqn",
        minibatch=64,
        updates=128,
        hidden=(256, 256),
        peers=("SBX", "Stable-Baselines3"),
        targets=(1.5, 1.5),
        lr=2.3e-3,
        gamma=0.99,
        overrides=("agent.double=false", "agent.dueling=false"),
    ),
    "cheetah-sac": _CHEETAH._replace(
        agent="sac",
        unroll=4,
        minibatch=256,
        updates=32,
        hidden=(256, 256),
        targets=(1.5, 1.5),
        overrides=("environment.max_group_size=4",),
    ),
    "cheetah-ppo": _CHEETAH,
    "pong-ppo": _PONG,
    "tetris-ppo": _PONG._replace(
        env_id="TetrisA-v3", lr=2.5e-4, gae_lambda=0.95, seconds=40, targets=(2.5, 2.5)
    ),
    "camera-ppo": _PONG._replace(
        env_id=f"{SUPPORT / 'camera_env.py'}:Camera",
        observation=(3, 84, 84),
        gae_lambda=0.95,
        targets=(1, 1),
    ),
}
