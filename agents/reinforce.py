"""REINFORCE (Williams, 1992): the policy gradient from whole returns, with their mean as baseline.

With no critic there is nothing to bootstrap from, so a truncation ends a return too.
"""

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.returns import importance_weight
from rollcast.agents.common.settings import Fixed, PolicyGradientConfig


class ReinforceConfig(PolicyGradientConfig):
    unroll: Fixed[PositiveInt] = 64
    minibatch: None = None
    lr: PositiveFloat = 1e-3
    episodes_per_update: PositiveInt = 10
    reward_ends_return: bool = False
    """Whether a return stops at each reward that is not 0, as suits a game played in points."""


class Reinforce(OnPolicy[ReinforceConfig]):
    Config = ReinforceConfig
    whole_episodes = True

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        return {"advantage": self.standardize(rollout.returns)}

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        policy = nets["policy"](batch.observation)
        log_prob = policy.log_prob(batch.action)
        # An episode may have begun under an older policy.
        weight = importance_weight(log_prob.detach() - batch.behavior_log_prob)
        policy_loss = -(weight * batch.advantage * log_prob).mean()
        entropy_loss = -policy.entropy().mean()

        self.log("train/policy_gradient_loss", policy_loss)
        self.log("train/entropy_loss", entropy_loss)
        return policy_loss + self.scheduled("entropy_coef") * entropy_loss
