"""The base of the learners, which holds a trainer and the normalisers' statistics."""

from __future__ import annotations

from typing import Any

from rollcast.agents.common.interface import Learner, NamedArrays, Rank, copy_arrays
from rollcast.agents.common.layout import Place
from rollcast.agents.data.statistics import Statistics
from rollcast.agents.training.trainer import Trainer


class TorchLearner(Learner):
    def __init__(self, agent: Any, rank: Rank) -> None:
        self.agent = agent
        self.rank = rank
        self.trainer = Trainer(agent, rank)
        self.statistics = Statistics(agent, rank, self.trainer.device)

    @property
    def update_path(self) -> str:  # type: ignore[override]
        return self.trainer.describe()

    def weights(self) -> NamedArrays:
        tables = {name: table.copy() for name, table in self.statistics.tables.items()}
        return self.trainer.weights() | tables

    def state(self) -> NamedArrays:
        return self.trainer.state() | self.statistics.state()

    def layout(self) -> dict[str, Place]:
        return self.trainer.layout()

    def expect(self, state: NamedArrays) -> None:
        self.trainer.expect(state)

    def restore(self, state: NamedArrays, steps: int) -> None:
        self.trainer.restore(state)
        copy_arrays(state, into=self.statistics.state())

    def unfinished(self) -> NamedArrays | None:
        return None if self.trainer.has_unsaved_state() else self._unfinished()

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        copy_arrays(unfinished, into=self._unfinished())

    def _unfinished(self) -> NamedArrays:
        """Return the live arrays that this rank alone carries from round to round."""
        return self.statistics.unfinished()

    def log_std(self) -> None:
        head = getattr(self.trainer.nets.get("policy"), "head", None)
        for log_std in getattr(head, "constants", ()):
            self.trainer.log("train/std", log_std.exp())

    def common_metrics(self, steps: int, samples: int) -> dict[str, float]:
        return {
            "train/learning_rate": self.agent.config.scheduled("lr", steps),
            "train/n_updates": self.trainer.updates,
            "train/samples": samples,
        }
