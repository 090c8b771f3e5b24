"""Builds a rollout on a torch simulator's device, with no wait for that device between steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.agents.acting.recording import EagerPolicy
from rollcast.envserver.batched.tensors import TensorStep
from rollcast.proto.codec import numbered, prefixed, unprefixed
from rollcast.proto.steps import Step


class TensorRollout:
    def __init__(self, policy: EagerPolicy, first: dict[str, Any], seeds: list[int]) -> None:
        """Start from `first`, the first step's arrays or tensors, with a seed for each step."""
        self._policy = policy
        self._seeds = seeds
        self.device = policy.device
        self.given = {
            name: x if isinstance(x, Tensor) else self.device.upload(x) for name, x in first.items()
        }
        leaves = unprefixed("frames", self.given).values()
        self._finals = [leaf.new_empty(len(seeds), *leaf.shape[1:]) for leaf in leaves]
        self.frames = tuple(map(torch.cat, zip(leaves, self._finals, strict=True)))
        self._recorded: list[dict[str, Tensor]] = []
        self.numbers: list[dict[str, Tensor]] = []
        """Each step's `outcome`, and its `info.KEY`."""

    def act(self) -> Tensor:
        """Return the next actions as a copy, since a simulator may change them."""
        t = len(self.numbers)
        observation = numbered("observation", [leaf[t].unsqueeze(1) for leaf in self.frames])
        results = self._policy.step_tensors("explore", self.given | observation, self._seeds[t])
        self.given |= prefixed("memory", unprefixed("next_memory", results))
        self._recorded.append(unprefixed("recorded", results))
        return results["action.0"].clone()

    def store(self, step: TensorStep, info: dict[str, Tensor]) -> None:
        t = len(self.numbers)
        for leaf, frames in enumerate(self.frames):
            frames[t + 1] = step.observation[leaf]
            self._finals[leaf][t] = step.final_observation[leaf]
        self.given["age"] = (self.given["age"] + 1).masked_fill(step.terminated | step.truncated, 0)
        outcome = torch.stack([step.reward.float(), step.terminated, step.truncated])
        info = {key: x.to(outcome.device, non_blocking=True, copy=True) for key, x in info.items()}
        self.numbers.append({"outcome": outcome} | prefixed("info", info))

    def fetch_steps(self) -> Iterator[tuple[Step, np.ndarray]]:
        """Bring the steps to the host in one copy, with only each observation's largest number."""
        ended = torch.stack([numbers["outcome"][1:].any(0) for numbers in self.numbers])
        sizes = [_largest(leaf[1:]) for leaf in self.frames]
        sizes += [_largest(leaf).where(ended, 0) for leaf in self._finals]
        parts = [torch.stack(sizes).amax(0), *(x for y in self.numbers for x in y.values())]
        flat = self.device.download(torch.cat([part.flatten() for part in parts]))
        fetched = iter(np.split(flat, np.cumsum([part.numel() for part in parts])))
        for largest, numbers in zip(next(fetched).reshape(ended.shape), self.numbers, strict=True):
            reward, *flags = next(fetched).reshape(3, -1)
            terminated, truncated = np.array(flags, bool)
            keys = unprefixed("info", numbers)
            info = {key: np.full(reward.shape, next(fetched), np.float64) for key in keys}
            yield Step((), reward, terminated, truncated, (), info), largest

    def fields(self, ended: np.ndarray, downloads: bool) -> dict[str, Any]:
        """Return the `Rollout` fields that can stay on the device. `ended` is [T, B]."""
        leave: Any = self.device.download if downloads else Tensor.detach
        rows = self.device.upload(np.flatnonzero(ended))
        steps = self._recorded
        return {
            "frames": tuple(map(leave, self.frames)),
            "final_frames": tuple(leave(leaf.flatten(0, 1)[rows]) for leaf in self._finals),
            "recorded": {name: leave(torch.stack([x[name] for x in steps])) for name in steps[0]},
        }


def _largest(frames: Tensor) -> Tensor:
    return frames.reshape(*frames.shape[:2], -1).abs().amax(2).float()
