"""The base of `OffPolicy` and `Offline`, which gives them critics and target networks."""

from typing import ClassVar, TypeVar

import torch

from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.batch import Networks
from rollcast.agents.common.settings import NeuralConfig
from rollcast.agents.networks import modules

C = TypeVar("C", bound=NeuralConfig)


class WithCritics(NeuralAgent[C]):
    target_networks: ClassVar[tuple[str, ...]] = ()
    """The networks that have a slowly moving copy, which is `nets["target_NAME"]`."""

    def target_rate(self, update: int) -> float:
        """Return how far the target networks move after this update. The first update is 1."""
        return getattr(self.config, "tau", 0.005)

    def is_due(self, network: str, update: int) -> bool:
        """Return whether a network with its own loss, such as `actor`, learns in this update."""
        return True

    def after_target_update(self, nets: Networks) -> None:
        """Override this to change other tensors in place after each move of the target networks."""

    def make_q_network(self, dueling: bool = False) -> torch.nn.Module:
        """Return a new module that gives [N, actions] values. A forbidden action's is -1e30."""
        return modules.q_network(self.policy_features, 0.1, dueling)

    def make_critics(self, count: int, outputs: int | None = None) -> torch.nn.Module:
        """Return a new module from observations and actions to [count, N] values.

        With `outputs`, it gives [count, N, outputs] for a Box. For Discrete actions it may be
        called without them, and then gives [count, N, actions].
        """
        return modules.critics(self.critic_features, count, outputs)
