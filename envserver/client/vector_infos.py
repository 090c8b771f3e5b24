"""Merges groups' infos into a Gymnasium vector's `info`: arrays, each with a `_key` mask."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.proto.steps import Step

_NUMERIC_TYPES = {int}, {float}, {bool}


def infos_of(step: Step) -> Sequence[dict[str, Any]]:
    """Return each environment's `info`, in whichever form the server sent them, if any."""
    if columns := step.info_columns:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return step.infos or [{}] * len(step.reward)


def joined_columns(steps: Sequence[Step]) -> Mapping[str, list]:
    """Return the `info_columns` of all the groups, or {} unless they have the same keys."""
    first = steps[0].info_columns
    if len(steps) == 1:
        return first
    if any(step.info_columns.keys() != first.keys() for step in steps):
        return {}
    return {key: [x for step in steps for x in step.info_columns[key]] for key in first}


def batch_columns(columns: Mapping[str, list], everyone: np.ndarray) -> dict[str, Any]:
    """Return a vector's `info` from columns of numbers. `everyone` is an all-true mask."""
    batch = {}
    for key, values in columns.items():
        batch[key] = np.array(values)
        batch[f"_{key}"] = everyone.copy()
    return batch


def batch_infos(infos: Sequence[dict], add: Callable[[dict, dict, int], Any]) -> dict[str, Any]:
    """Merge the environments' infos into a vector's `info`. `add` is the vector's `_add_info`."""
    batch: dict[str, Any] = {}
    if not any(infos):
        return batch
    if all(info.keys() == infos[0].keys() for info in infos):  # the usual case: a fast path
        columns = {key: [info[key] for info in infos] for key in infos[0]}
        if all({*map(type, values)} in _NUMERIC_TYPES for values in columns.values()):
            return batch_columns(columns, np.ones(len(infos), bool))
    for env, info in enumerate(infos):
        if info:
            add(batch, info, env)
    return batch
