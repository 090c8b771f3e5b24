"""The settings that families of agents share. Reading them needs no torch."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollcast.agents.common.interface import AgentConfig
from rollcast.agents.common.schedules import RateSchedule, Schedule, scheduled_value
from rollcast.proto.codec import MAX_ARRAY_BYTES
from rollcast.proto.step_options import MAX_GOALS, Strategy
from rollcast.runtime.config import CodeName, Fraction, OneOrMore, Section, Trait

MAX_POLICY_PARAMETERS = MAX_ARRAY_BYTES // 4
"""The most parameters in a policy, since actors are sent them as one array of float32."""
ACTOR_LR = "lr of the actor"
"""The name under which `scheduled` gives the rate of each loss but the first. No key has it."""

T = TypeVar("T")
Fixed = Annotated[T, Trait.FIXED_IN_RUN]
Activation = Literal["tanh", "relu", "elu", "silu", "gelu"]
OptimizerKind = Literal["adam", "adamw", "rmsprop"]


class NeuralConfig(AgentConfig):
    lr: PositiveFloat = 3e-4
    lr_schedule: RateSchedule = "constant"
    optimizer: Fixed[OptimizerKind] = "adam"
    optimizer_epsilon: Fixed[PositiveFloat] = 1e-5
    weight_decay: NonNegativeFloat | None = None
    """The optimiser's weight decay. None means 0.01 for `adamw`, and otherwise 0."""
    network_lr: Fixed[dict[str, PositiveFloat]] = {}
    """Learning rates by network, in place of `lr`. They follow `lr_schedule` too."""
    max_grad_norm: PositiveFloat | None = 0.5
    gamma: Fraction = 0.99
    policy_keys: Fixed[OneOrMore[str]] = []
    critic_keys: Fixed[OneOrMore[str]] = []
    """The keys of a Dict observation that the policy and the critic read. Empty means all."""
    hidden: Fixed[tuple[PositiveInt, ...] | None] = None
    """The widths of each head's hidden layers. None means the agent's default."""
    activation: Fixed[Activation] = "tanh"
    layer_norm: Fixed[bool] = False
    """Whether each head's hidden layers are normalised before their activation."""
    bias: Fixed[bool] = True
    cnn: Fixed[Literal["nature", "impala"]] = "nature"
    """The network for images of 36 by 36 or more."""
    small_cnn: Fixed[bool] = False
    """Whether smaller images go through a CNN of their own, and are not flattened."""
    set_width: Fixed[PositiveInt] = 32
    set_layers: Fixed[NonNegativeInt] = 2
    """The layers of attention that read a Sequence, with `set_width` floats for each element."""
    rescale_observations: Fixed[bool] = False
    """Whether to map each bounded Box of floats to [-1, 1]."""
    network: Annotated[CodeName | None, Trait.MAY_CHANGE_IN_TEST, Trait.FIXED_IN_RUN] = None
    """A user's `torch.nn.Module`, which reads observations in place of the built-in encoders."""
    network_kwargs: Fixed[dict[str, Any]] = {}
    save_frozen: Fixed[bool] = False
    """Whether the parameters that `network` freezes are saved and sent, and not built anew."""
    fused: Fixed[bool] = True
    """Whether acting and learning are compiled. If false, both run in eager torch."""

    @field_validator("hidden")
    @classmethod
    def _within_limit(cls, hidden: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if sum(a * b for a, b in pairwise((1, *(hidden or ())))) > MAX_POLICY_PARAMETERS:
            raise ValueError(f"a policy may have at most {MAX_POLICY_PARAMETERS:,} parameters")
        return hidden

    @model_validator(mode="after")
    def _has_a_kl_to_follow(self) -> Self:
        if self.lr_schedule == "adaptive" and not getattr(self, "target_kl", None):
            raise ValueError("lr_schedule=adaptive follows target_kl, so set that too, as PPO can")
        return self

    def progress(self, steps: int) -> float:
        """Return how far schedules have run, from 0 to 1."""
        return min(1.0, steps / self.schedule_steps) if self.schedule_steps else 0.0

    def actor_learns(self, steps: int) -> bool:
        return True

    def scheduled(self, name: str, steps: int) -> float:
        """Return a setting's value after `steps`, under its `NAME_schedule` if it has one."""
        if name == "steps":
            return steps
        if name == ACTOR_LR:
            return self.scheduled("lr", steps) if self.actor_learns(steps) else 0.0
        schedule: Any = getattr(self, f"{name}_schedule", "constant")
        return scheduled_value(getattr(self, name), schedule, steps, self.progress(steps))


class PolicyGradientConfig(NeuralConfig):
    entropy_coef: NonNegativeFloat = 0.0
    entropy_coef_schedule: Schedule = "constant"
    initial_std: Fixed[PositiveFloat] = 1.0
    """The standard deviation that a Box's actions start with."""
    info_keys: Fixed[OneOrMore[str]] = []
    """The keys of `info` whose numbers a batch has, as `batch.info[KEY]`."""
    normalize_observations: Fixed[bool] = False
    center_images: Fixed[bool] = False
    """Whether to subtract the mean image, so that a static background does not hide what moves."""


class RecurrentConfig(Section):
    recurrent: Fixed[Literal["gru", "lstm", "transformer"] | None] = None
    recurrent_size: Fixed[PositiveInt] = 64
    attention_window: Fixed[int] = Field(default=16, ge=2, le=1024)
    """The steps that each layer of a transformer attends over, with the present one."""
    attention_layers: Fixed[int] = Field(default=1, ge=1, le=16)


class OnPolicyConfig(RecurrentConfig, PolicyGradientConfig):
    epochs: PositiveInt = 1
    value_coef: NonNegativeFloat = 0.5
    normalize_rewards: Fixed[bool] = False

    @property
    def smallest_share(self) -> int:
        return self.unroll if self.recurrent else 1


class OffPolicyConfig(RecurrentConfig, NeuralConfig):
    unroll: Fixed[PositiveInt] = 4
    minibatch: Fixed[PositiveInt] = 256
    activation: Fixed[Activation] = "relu"
    max_grad_norm: PositiveFloat | None = 10.0
    buffer_size: Fixed[PositiveInt] = 1_000_000
    warmup_steps: NonNegativeInt = 1000
    """Steps before the first update."""
    random_warmup: bool = True
    """Whether the warm-up's actions are random, and not the policy's."""
    updates_per_step: PositiveFloat = 1.0
    n_step: PositiveInt = 1
    prioritized: Fixed[bool] = False
    priority_alpha: Fixed[Fraction] = 0.6
    priority_beta: Fraction = 0.4
    """The importance-sampling exponent at the start. It rises to 1 over the schedule."""
    fanout: Fixed[int] = Field(default=16, ge=2, le=1024)
    info_keys: Fixed[OneOrMore[str]] = []
    normalize_observations: Fixed[bool] = False
    normalize_rewards: Fixed[bool] = False
    hindsight: Fixed[Strategy | None] = None
    """The strategy by which hindsight replay chooses achieved goals. None turns it off."""
    hindsight_goals: Fixed[int] = Field(default=4, ge=1, le=MAX_GOALS)
    """The relabelled goals for each step. A batch has that many for each real one."""
    sequence_length: Fixed[int] = Field(default=16, ge=1, le=1024)
    """The steps in each of a recurrent agent's sequences."""
    burn_in: Fixed[int] = Field(default=4, ge=0, le=1024)
    """The steps before each sequence that only refresh its stored recurrent state."""

    @model_validator(mode="after")
    def _keeps_its_goals(self) -> Self:
        if self.recurrent and self.hindsight:
            raise ValueError("a recurrent state holds the real goal, so leave out hindsight")
        return self

    @property
    def smallest_share(self) -> int:
        return self.sequence_length if self.recurrent else 1


class QLearningConfig(OffPolicyConfig):
    lr: PositiveFloat = 1e-4
    minibatch: Fixed[PositiveInt] = 32
    updates_per_step: PositiveFloat = 0.25
    target_every: PositiveInt = 250
    """Updates between copies to the target network."""
    huber_delta: PositiveFloat = 1.0
    """The error beyond which the loss is linear."""
    double: bool = False
    dueling: Fixed[bool] = False


class NoiseConfig(Section):
    noise: Literal["gaussian", "ou"] = "gaussian"
    noise_std: NonNegativeFloat = 0.1
    """The (stationary) standard deviation of the noise, for actions in [-1, 1]."""
    noise_decay: Fraction = 0.15
    """The fraction by which Ornstein-Uhlenbeck noise decays in each step."""
    noise_start: Literal["stationary", "zero"] = "stationary"
    """Whether Ornstein-Uhlenbeck noise begins an episode at its full spread, or grows from 0."""


class ContinuousConfig(NoiseConfig, OffPolicyConfig):
    lr: PositiveFloat = 1e-3
    tau: Fraction = 0.005
    """How far the targets move towards the learned networks at each update."""
    critic_warmup_steps: NonNegativeInt = 0
    """Steps after the warm-up in which only the critics learn, which spares a trained actor."""

    def actor_learns(self, steps: int) -> bool:
        return not self.critic_warmup_steps or steps >= self.warmup_steps + self.critic_warmup_steps
