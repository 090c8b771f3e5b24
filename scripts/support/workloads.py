"""The training workloads that Rollcast and its peers are timed on.

The peers import this from environments of their own, so it needs only the standard library.
"""

from pathlib import Path
from typing import NamedTuple

SUPPORT = Path(__file__).resolve().parent
SCALAR = "environment.vectorize=scalar"
ENDLESS_STEPS = 10**9
"""A timed run is stopped by the clock. Over this many steps, its schedules barely move."""
EXPLORATION_FRACTION = 1e-6
"""Of those steps. DQN then acts greedily, as it does for most of a real run."""
REPLAY_STEPS = 100_000
"""The size of a replay buffer, where the usual one would be too large or is not given."""
_FIRST_ROUND_S = 5
"""About the most that recording and compiling add to a run's first round."""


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
    """The ratios to reach: with the default layout, and then served if that has one."""
    agent: str = "ppo"
    subclass: str | None = None
    """A user's class that Rollcast trains in place of `agent`."""
    hidden: tuple[int, ...] = (64, 64)
    critic_hidden: tuple[int, ...] | None = None
    """The critics' layers, if they differ from the actor's."""
    lstm_size: int | None = None
    """The width of an LSTM that the policy and the value share."""
    lr: float = 3e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    overrides: tuple[str, ...] = ()
    seconds: float = 3
    """How long a turn is timed for."""
    variant_of: str | None = None
    """A workload that does the same work another way, and that this one is compared with."""

    @property
    def round_steps(self) -> int:
        return self.envs * self.unroll

    @property
    def epochs(self) -> int:
        return self.updates * self.minibatch // self.round_steps

    @property
    def uses_replay(self) -> bool:
        return self.agent not in ("ppo", "pqn")

    @property
    def has_pixels(self) -> bool:
        return len(self.observation) == 3

    @property
    def is_atari(self) -> bool:
        return "NoFrameskip" in self.env_id

    @property
    def is_emulated(self) -> bool:
        return self.is_atari or self.env_id.startswith("Tetris")

    @property
    def is_batched(self) -> bool:
        """Whether both sides step one batched simulator, in place of Gymnasium's environments."""
        return self.env_id.startswith(("envpool:", "gymnax:")) or "rsl_rl" in self.peers

    def scaled(self, factor: float) -> "Workload":
        return self._replace(seconds=factor * self.seconds)

    @property
    def hyperparameters(self) -> list[str]:
        """Return the workload's overrides, without those that say when to stop."""
        agent = {
            "unroll": self.unroll,
            "minibatch": self.minibatch,
            "hidden": _as_list(self.hidden),
            "lr": self.lr,
            "gamma": self.gamma,
        }
        if self.uses_replay:
            agent |= {"updates_per_step": self.updates / self.round_steps, "warmup_steps": 0}
        else:
            trace = "q_lambda" if self.agent == "pqn" else "gae_lambda"
            agent |= {"epochs": self.epochs, trace: self.gae_lambda}
        if self.critic_hidden:
            agent["critic_hidden"] = _as_list(self.critic_hidden)
        if self.lstm_size:
            agent |= {"recurrent": "lstm", "recurrent_size": self.lstm_size}
        return [
            f"agent={self.subclass or self.agent}",
            f"environment.id={self.env_id}",
            f"environment.count={self.envs}",
            *(f"agent.{key}={value}" for key, value in agent.items()),
            *self.overrides,
        ]

    @property
    def settings(self) -> list[str]:
        """Return the overrides of a run that lasts for its first round and about one turn."""
        exploration = [f"agent.exploration_fraction={EXPLORATION_FRACTION}"]
        return [
            *self.hyperparameters,
            *(exploration if self.agent == "dqn" else []),
            f"training.steps={ENDLESS_STEPS}",
            f"training.seconds={_FIRST_ROUND_S + self.seconds}",
            "training.target_return=null",
            "checkpoint.replay=false",
        ]

    def for_rounds(self, rounds: int) -> list[str]:
        """Return the overrides of a run of a fixed length."""
        steps = rounds * self.round_steps
        return [*self.hyperparameters, f"training.steps={steps}", "training.target_return=null"]


def _as_list(widths: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, widths))}]"


_UNNORMALIZED = "agent.normalize_observations=false", "agent.normalize_rewards=false"
"""The peers normalise nothing."""
_OWN_LOSS = f"{SUPPORT / 'own_loss.py'}:OwnLoss"
_CARTPOLE_SMALL = Workload(
    "CartPole-v1",
    envs=8,
    unroll=32,
    minibatch=256,
    updates=20,
    observation=(4,),
    actions=2,
    peers=("Rejax", "SBX", "Stable-Baselines3"),
    targets=(2.3, 0.8),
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
    targets=(6, 6),
    overrides=_UNNORMALIZED,
)
_CHEETAH_SAC = _CHEETAH._replace(
    agent="sac",
    unroll=4,
    minibatch=256,
    updates=32,
    hidden=(256, 256),
    targets=(1.7, 1.5),
    overrides=("environment.max_group_size=4",),
)
# An id that names its package selects no preset.
_CHEETAH_UNTUNED = _CHEETAH_SAC._replace(env_id="gymnasium:HalfCheetah-v5")
_PENDULUM = Workload(
    "gymnasium:Pendulum-v1",
    envs=4,
    unroll=1024,
    minibatch=256,
    updates=32,
    observation=(3,),
    actions=1,
    peers=("RLtools",),
    targets=(1.2,),
    overrides=(SCALAR, "agent.activation=relu"),  # RLtools's activation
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
# The preset gives the episodes gymnax's time limit. Its CNN would change the work.
_MINATAR = Workload(
    "MinAtar/Breakout-v1",
    envs=64,
    unroll=128,
    minibatch=1024,
    updates=32,
    observation=(10 * 10 * 4,),
    actions=3,
    peers=("Rejax",),
    targets=(2,),
    hidden=(256, 256),
    overrides=("agent.small_cnn=false", "agent.entropy_coef=0"),
)
WORKLOADS = {
    "cartpole-ppo": _CARTPOLE,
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
        targets=(2, 1.5),
        lr=2.3e-3,
        gamma=0.99,
        overrides=("agent.double=false", "agent.dueling=false", *_UNNORMALIZED),
    ),
    "cheetah-sac": _CHEETAH_SAC,
    "cheetah-ppo": _CHEETAH,
    "pong-ppo": _PONG,
    "tetris-ppo": _PONG._replace(
        env_id="TetrisA-v3", lr=2.5e-4, gae_lambda=0.95, seconds=24, targets=(2, 2)
    ),
    "camera-ppo": _PONG._replace(
        env_id=f"{SUPPORT / 'camera_env.py'}:Camera",
        observation=(3, 84, 84),
        gae_lambda=0.95,
        targets=(1, 1),
    ),
    "own-loss": _CARTPOLE._replace(subclass=_OWN_LOSS, targets=(3,)),
    "own-loss-small": _CARTPOLE_SMALL._replace(subclass=_OWN_LOSS, targets=(2,)),
    "cartpole-pqn": _CARTPOLE_SMALL._replace(
        agent="pqn",
        envs=32,
        minibatch=128,
        updates=32,
        peers=("Rejax",),
        targets=(2,),
        lr=5e-4,
        gamma=0.99,
        gae_lambda=0.65,
        overrides=("agent.normalize_rewards=false",),
    ),
    "cheetah-tqc": _CHEETAH_UNTUNED._replace(agent="tqc", peers=("SBX",), targets=(1.6,)),
    "cheetah-crossq": _CHEETAH_UNTUNED._replace(
        agent="crossq", critic_hidden=(512, 512), peers=("SBX",), targets=(1.5,)
    ),
    "cheetah-td3": _CHEETAH_UNTUNED._replace(agent="td3", targets=(2,)),
    "cartpole-lstm": _CARTPOLE_SMALL._replace(
        envs=16,
        unroll=128,
        minibatch=512,
        updates=16,
        lstm_size=64,
        peers=("sb3-contrib",),
        targets=(10,),
    ),
    "minatar-ppo": _MINATAR,
    "breakout-dqn": _PONG._replace(
        env_id="BreakoutNoFrameskip-v4",
        agent="dqn",
        unroll=4,
        minibatch=32,
        updates=8,
        actions=4,
        targets=(2.3,),
        lr=1e-4,
        seconds=3,
        overrides=(f"agent.buffer_size={REPLAY_STEPS}", "agent.final_epsilon=0.05"),
    ),
    # RLtools updates once for a step of all its environments, so there can be only one.
    "pendulum-sac": _PENDULUM._replace(agent="sac", envs=1, unroll=32, minibatch=100, targets=(2,)),
    "pendulum-ppo": _PENDULUM,
    # rsl_rl's defaults, with the layers that are usual for walking on flat ground.
    "torch-ppo": Workload(
        f"{SUPPORT.parents[1] / 'examples/batched_torch_env.py'}:Hover",
        envs=4096,
        unroll=24,
        minibatch=24_576,
        updates=20,
        observation=(16,),
        actions=4,
        peers=("rsl_rl",),
        targets=(2,),
        hidden=(128, 128, 128),
        lr=1e-3,
        overrides=(
            *_UNNORMALIZED,
            "agent.activation=elu",
            "agent.lr_schedule=adaptive",
            "agent.target_kl=0.01",
            "agent.entropy_coef=0.01",
            "agent.value_coef=1",
            "agent.max_grad_norm=1",
        ),
        seconds=6,
    ),
    "gymnax-minatar-ppo": _MINATAR._replace(env_id="gymnax:Breakout-MinAtar", targets=(1,)),
    "gymnax-cartpole-ppo": _CARTPOLE._replace(
        env_id="gymnax:CartPole-v1", peers=("Rejax",), targets=(1,), overrides=_UNNORMALIZED
    ),
    "envpool-cheetah-ppo": _CHEETAH._replace(
        env_id="envpool:HalfCheetah-v5", peers=("SBX",), targets=(3,)
    ),
}
