"""IMPALA (Espeholt et al., 2018): actors run asynchronously, and V-trace corrects for their lag."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from rollcast.agents.a2c import actor_critic_loss
from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.returns import vtrace
from rollcast.agents.common.settings import Fixed, OnPolicyConfig


class ImpalaConfig(OnPolicyConfig):
    unroll: Fixed[PositiveInt] = 20
    lr: PositiveFloat = 6e-4
    entropy_coef: NonNegativeFloat = 0.01
    max_rho: PositiveFloat = 1.0
    max_c: PositiveFloat = 1.0
    max_lag: Fixed[NonNegativeInt] = 4

    @property
    def lag_bound(self) -> int:
        return self.max_lag


class Impala(OnPolicy[ImpalaConfig]):
    Config = ImpalaConfig

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        target, advantage = vtrace(
            reward=rollout.reward,
            value=rollout.value,
            next_value=rollout.next_value,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            log_ratio=rollout.log_prob - rollout.behavior_log_prob,
            gamma=self.config.gamma,
            max_rho=self.config.max_rho,
            max_c=self.config.max_c,
        )
        return {"advantage": advantage, "target": target}

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        return actor_critic_loss(self, nets, batch)
