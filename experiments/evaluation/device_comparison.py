"""Times a policy on a device, and checks its actions against the CPU's."""

import time
from dataclasses import replace
from statistics import median

import numpy as np

from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.proto.spaces import Leaves

_TOLERANCE = 1e-3
"""How far apart two continuous actions may be, and still count as the same."""


class ComparedPolicy(Policy):
    """Acts with `policy`, times it, and counts how often `reference` chooses the same action."""

    def __init__(
        self, policy: Policy, reference: Policy, device: str, times: dict[str, float]
    ) -> None:
        self._policy = policy
        self._reference = reference
        self._times = times
        self._device = device
        self._seconds: list[float] = []
        self._agreed = self._actions = 0

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        expected, _ = self._reference.act(
            observation, replace(context, memory=dict(context.memory))
        )
        started = time.perf_counter()
        action, recorded = self._policy.act(observation, context)
        self._seconds.append(time.perf_counter() - started)
        rows = len(context.age)
        same = [
            np.isclose(a, b, 0, _TOLERANCE).reshape(rows, -1)
            for a, b in zip(action, expected, strict=True)
        ]
        self._agreed += int(np.hstack(same).all(axis=1).sum())
        self._actions += rows
        return action, recorded

    def results(self) -> dict[str, str | float]:
        calls = len(self._seconds)
        phases = {
            f"{name.replace(' ', '_')}_ms": 1000 * s / calls for name, s in self._times.items()
        }
        return {
            "device": self._device,
            "batch": self._actions // calls,
            "latency_ms": 1000 * median(self._seconds),
            **phases,
            "agreement": self._agreed / self._actions,
        }
