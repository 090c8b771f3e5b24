"""The base of agents that act on their own, and learn what a teacher would have done."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from pydantic import field_validator
from torch import Tensor

from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.action_parts import to_sample
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import Learner, NamedArrays, Rank
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts
from rollcast.agents.common.settings import Fixed, OnPolicyConfig
from rollcast.agents.training.from_rounds import RoundLearner
from rollcast.agents.training.stored_round import StoredRound
from rollcast.proto.codec import prefixed, unprefixed
from rollcast.proto.spaces import Leaves
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import with_absolute_path


def names_code(name: str) -> bool:
    return (".py:" in name or (":" in name and "/" not in name)) and not Path(name).is_dir()


class StudentConfig(OnPolicyConfig):
    teacher: Fixed[str | None] = None
    """The teacher: a run's folder, or code as `file.py:Name` or `module:Name`."""
    teacher_checkpoint: Fixed[str | int | None] = None
    teacher_key: Fixed[str | None] = None
    """The key of a Dict observation that holds all that the teacher takes."""

    @field_validator("teacher")
    @classmethod
    def _absolute(cls, name: str | None) -> str | None:
        if name and name.endswith(".py"):
            raise ValueError(f"it should also name a function in that file, as {name}:NAME")
        if not name or names_code(name):
            return name and with_absolute_path(name)
        return str(Path(name).expanduser().absolute())


class Teacher(NamedTuple):
    act: Callable[[Leaves, Any, np.ndarray], tuple[Leaves, Any]]
    """Maps raw [B, stack, ...] leaves, a state and episode starts to actions and the next state."""
    sha256: bytes
    steps: int | None
    """The step count of the teacher's checkpoint, or None if the teacher is code."""


C = TypeVar("C", bound=StudentConfig)


class Student(OnPolicy[C]):
    """The base class of distilling agents. A subclass's `loss` reads `batch.teacher_action`."""

    Config: ClassVar[type[Any]] = StudentConfig
    teacher: Teacher
    """The loaded teacher. Only training sets it, so nothing else needs the teacher's files."""

    @property
    def has_critic(self) -> bool:
        return False

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        return {}

    def learner(self, rank: Rank) -> Learner:
        return _StudentLearner(self, rank)


class _StudentLearner(RoundLearner):
    _teacher_state: Any = None

    def store(self, rollouts: Sequence[Rollout]) -> tuple[Rollout, StoredRound]:
        rollout, stored = super().store(rollouts)
        stored.add(teacher_action=self.trainer.device.upload(self._ask_teacher(rollout)))
        return rollout, stored

    def observe(self, rollouts: Sequence[Rollout], steps: int) -> None:
        self._ask_teacher(concatenate_rollouts(rollouts))  # its memory must follow the episodes

    def _ask_teacher(self, rollout: Rollout) -> np.ndarray:
        observed = rollout.observations()
        by_step = (x.reshape(*rollout.age.shape, *x.shape[1:]) for x in observed)
        actions = []
        for age, *leaves in zip(rollout.age[:-1], *by_step, strict=False):
            with torch.no_grad():
                action, state = self.agent.teacher.act(leaves, self._teacher_state, age == 0)
            self._teacher_state = state
            actions.append(to_sample(self.agent.description.action_space, action))
        return np.concatenate(actions)

    def state(self) -> NamedArrays:
        _, sha256, steps = self.agent.teacher
        known = {"sha256": np.frombuffer(sha256, np.uint8), "steps": np.array([steps or 0])}
        return super().state() | prefixed("teacher", known)

    def restore(self, state: NamedArrays, steps: int) -> None:
        if state["teacher.sha256"].tobytes() != self.agent.teacher.sha256:
            taught = int(state["teacher.steps"][0])
            fix = f"Give that run, with agent.teacher_checkpoint={taught}"
            raise RollcastError(
                f"The teacher {self.agent.config.teacher} is not the one that this run has learned "
                f"from. {fix if taught else 'Restore its code'}, or start a new run with init_from."
            )
        super().restore(state, steps)

    def unfinished(self) -> NamedArrays | None:
        ours = super().unfinished()
        if ours is None or self.agent.teacher.steps is None:  # code may keep any state
            return None
        return ours | prefixed("teacher", self._teacher_state or {})

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        super().restore_unfinished(unfinished)
        self._teacher_state = unprefixed("teacher", unfinished) or None
