"""Has a resumed run learn from the round that a release played, whatever actions it drew itself."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from rollcast.agents.common.rollout import STEP_ARRAYS
from rollcast.learner.loop import Loop
from rollcast.proto.codec import numbered, prefixed, unprefixed

ROUNDS = Path(__file__).parents[1] / "compatibility/rounds"


def _before_learning(change):
    learn = Loop._learn

    def changed(loop, results):
        return learn(loop, [replace(x, rollout=change(x.rollout)) for x in results])

    return patch.object(Loop, "_learn", changed)


def saving_round(name):
    def save(rollout):
        arrays = {key: getattr(rollout, key) for key in STEP_ARRAYS}
        arrays |= numbered("frames", rollout.frames) | numbered("final", rollout.final_frames)
        arrays |= prefixed("recorded", rollout.recorded)
        file = ROUNDS / f"{name}-{rollout.group}.safetensors"
        save_file({key: np.ascontiguousarray(x) for key, x in arrays.items()}, file)
        return rollout

    return _before_learning(save)


def _with_log_prob(recorded):
    """The releases recorded a policy's logits, or its means and log deviations."""
    if "params" in recorded:
        params, sample = map(torch.from_numpy, (recorded.pop("params"), recorded["sample"]))
        if sample.is_floating_point():
            mean, log_std = params.chunk(2, -1)
            log_prob = torch.distributions.Normal(mean, log_std.exp()).log_prob(sample).sum(-1)
        else:
            log_prob = torch.distributions.Categorical(logits=params).log_prob(sample)
        recorded["log_prob"] = log_prob.numpy()
    return recorded


def replaying_round(name):
    def load(rollout):
        arrays = dict(sorted(load_file(ROUNDS / f"{name}-{rollout.group}.safetensors").items()))
        return replace(
            rollout,
            frames=tuple(unprefixed("frames", arrays).values()),
            final_frames=tuple(unprefixed("final", arrays).values()),
            recorded=_with_log_prob(unprefixed("recorded", arrays)),
            **{key: arrays[key] for key in STEP_ARRAYS},
        )

    return _before_learning(load)
