"""Collects a torch simulator's rollout on its own device, and counts the steps afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollcast.actors.collector import Collector
from rollcast.actors.messages import Carry
from rollcast.agents.acting.policies import draw_keys
from rollcast.agents.acting.tensor_rollout import TensorRollout
from rollcast.proto.codec import numbered, prefixed, unprefixed
from rollcast.proto.connection import Waiting


class DeviceCollector(Collector):
    """A collector on a simulator's device. Its rollout stays there too, unless `downloads`."""

    _link: Any
    downloads = False

    def _make_frames(self, carry: Carry, unroll: int) -> Any:
        context = self._context
        first: dict[str, Any] = {"age": carry.age, "place": context.place}
        first |= numbered("frames", carry.frames) | prefixed("memory", carry.memory)
        assert context.rng
        seeds = draw_keys(context.rng, unroll, len(carry.age))[:, 0].tolist()  # as on the host
        self.tensors = TensorRollout(self._policy.in_torch(), first, seeds)  # type: ignore[attr-defined]
        return self.tensors.frames

    def collect(self) -> Waiting[None]:
        while self._taken < self._unroll:
            self._link.take_turn(self._advance)
            yield None
        self._taken = 0
        group = self._link.group
        context = self._context
        with self._link.watched():
            for step, largest in self.tensors.fetch_steps():
                self._steps.append(group.count(step, largest))
                self._count(self._steps[-1])
                context.age = np.where(step.terminated | step.truncated, 0, context.age + 1)
                self._ages.append(context.age)
        group.observation = [_Rows(leaf[-1], self.tensors.device.download) for leaf in self._frames]

    def carry(self) -> Carry:
        memory: Any = unprefixed("memory", self.tensors.given)
        return replace(super().carry(), memory=memory)

    def _advance(self, _: object) -> bool:
        """Take one step, and return whether any are left."""
        simulator = self._link.group.vector
        with self._stopwatch("inference"):
            action = self.tensors.act()
        step = simulator.step_tensors(action)
        self.tensors.store(step, simulator.numbers_in(step.info))
        self._taken += 1
        return self._taken < self._unroll

    def _frames_and_records(self) -> dict[str, Any]:
        return self.tensors.fields(np.array(self._ages[1:]) == 0, self.downloads)


@dataclass
class _Rows:
    """Fetches one environment's observation, when a viewer asks for it."""

    tensor: Any
    download: Callable[[Any], np.ndarray]

    def __getitem__(self, env: int) -> np.ndarray:
        return self.download(self.tensor[env])
