"""The base of agents that learn from a data set. Their environments only show how well they do."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.common.schedules import Schedule
from rollcast.agents.common.settings import Activation, Fixed, NeuralConfig
from rollcast.agents.data.datasets import read_dataset
from rollcast.agents.training.from_dataset import DatasetLearner


class OfflineConfig(NeuralConfig):
    dataset: Fixed[str | None] = None
    """A Minari data set: its folder, or the id of one that has been downloaded."""
    minibatch: Fixed[PositiveInt] = 256
    updates_per_step: PositiveFloat = 0.25
    """Gradient updates for each step that the environments take."""
    lr: PositiveFloat = 1e-3
    lr_schedule: Schedule = "linear"
    activation: Fixed[Activation] = "relu"
    max_grad_norm: PositiveFloat | None = 10.0
    normalize_observations: Fixed[bool] = True

    @field_validator("dataset")
    @classmethod
    def _absolute_if_a_folder(cls, name: str | None) -> str | None:
        folder = Path(name or "").expanduser()
        return str(folder.absolute()) if name and folder.exists() else name


C = TypeVar("C", bound=OfflineConfig)


class Offline(OnPolicy[C]):  # type: ignore[type-var]
    """An algorithm gives a `loss` for each minibatch of the data set's steps."""

    Config: ClassVar[type[Any]] = OfflineConfig
    is_offline = True
    _episodes: list[Rollout] | None = None

    @property
    def has_critic(self) -> bool:
        return False

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        return {}

    def learner(self, rank: Rank) -> Learner:
        return DatasetLearner(self, rank)

    def episodes(self) -> list[Rollout]:
        """Return the data set, as a rollout of one environment for each episode."""
        if self._episodes is None:
            self._episodes = read_dataset(self.config.dataset, self.description)
        return self._episodes
