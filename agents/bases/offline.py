"""The base of agents that learn from a data set. An environment, if given, only scores them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from rollcast.agents.bases.critics import WithCritics
from rollcast.agents.bases.off_policy import is_bounded_box
from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.common.schedules import Schedule
from rollcast.agents.common.settings import Activation, Fixed, NeuralConfig
from rollcast.agents.data.datasets import read_dataset
from rollcast.agents.data.tables import TableConfig
from rollcast.agents.training.from_dataset import DatasetLearner


class OfflineConfig(NeuralConfig):
    dataset: Fixed[str | None] = None
    """A CSV or Parquet file, a Minari data set's folder, or the id of one that was downloaded."""
    table: Fixed[TableConfig] = TableConfig()
    held_out: Fixed[float] = Field(default=0.0, ge=0, le=0.5)
    """The share of the steps that is not learned from, and whose losses are reported."""
    minibatch: Fixed[PositiveInt] = 256
    updates_per_step: PositiveFloat = 0.25
    """Gradient updates for each step that the environments take."""
    lr: PositiveFloat = 1e-3
    lr_schedule: Schedule = "linear"
    activation: Fixed[Activation] = "relu"
    max_grad_norm: PositiveFloat | None = 10.0
    normalize_observations: Fixed[bool] = True
    rescale_actions: Fixed[bool] = False
    """Whether the policy's outputs of -1 and 1 stand for a Box's bounds, whatever its units."""

    @field_validator("dataset")
    @classmethod
    def _absolute_if_a_path(cls, name: str | None) -> str | None:
        path = Path(name or "").expanduser()
        return str(path.absolute()) if name and path.exists() else name


C = TypeVar("C", bound=OfflineConfig)


class Offline(WithCritics[C], OnPolicy[C]):  # type: ignore[type-var]
    """The base class of offline agents. A subclass defines `loss` on the data set's minibatches."""

    Config: ClassVar[type[Any]] = OfflineConfig
    is_offline = True
    reads_rewards: ClassVar[bool] = True
    """Whether the agent needs rewards, so that a table must have a column of them."""
    data_summary = ""
    _episodes: list[Rollout] | None = None

    @property
    def has_critic(self) -> bool:
        return False

    @property
    def action_scale(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The centre and half-width of the action bounds under `rescale_actions`, or None."""
        box = self.description.action_space
        if not (
            self.config.rescale_actions and isinstance(box, spaces.Box) and is_bounded_box(box)
        ):
            return None
        low, high = (bound.ravel().astype(np.float32) / 2 for bound in (box.low, box.high))
        return (high + low) * self.config.bias, np.where(high > low, high - low, np.float32(1))

    def distribution(self, outputs: Tensor, allowed: Tensor | None) -> Any:
        if self.action_scale:
            middle, half = (torch.from_numpy(x).to(outputs.device) for x in self.action_scale)
            mean, log_std = outputs.chunk(2, 1)
            outputs = torch.cat([middle + half * mean, log_std + half.log()], 1)
        return super().distribution(outputs, allowed)

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        return {}

    def learner(self, rank: Rank) -> Learner:
        return DatasetLearner(self, rank)

    def episodes(self) -> list[Rollout]:
        """Return the data set, as a rollout of one environment for each episode."""
        if self._episodes is None:
            config = self.config
            self._episodes, self.data_summary = read_dataset(
                config.dataset, self.description, config.table, self.reads_rewards
            )
        return self._episodes
