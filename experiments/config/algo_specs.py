"""Reads `algo_spec`, a file of sizes from FGYM or PEARL, as settings."""

import math
from typing import Any

from rollcast.accel.fpga.specs import read_algo_spec
from rollcast.agents.bases.registry import find_agent
from rollcast.experiments.config.overrides import Settings
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.user_files import read_object, require

_SIZES = ["batch_size_t", "batch_size_i", "replay_size", "replay_fanout"]
_NEEDED = [*_SIZES, "alg", "env", "replay_prioritized", "hiddenl_sizes"]
_DIMENSIONS = ["in_dim", "out_dim"]
"""The optional keys that are only checked against the environment's spaces."""
_MOST_ENVS = 8


def is_pearl_spec(file: str) -> bool:
    return file.lower().endswith(".json")


def from_fgym(file: str, agent: str) -> Settings:
    """Read an `algo.in`. Its K is the epochs or, for a replay agent, the updates in a round."""
    spec = read_algo_spec(file)
    fields = find_agent(agent).Config.model_fields
    if "epochs" in fields:
        passes: Settings = {"agent.epochs": spec.passes}
    elif "updates_per_step" in fields:
        passes = {"agent.updates_per_step": spec.passes / (spec.envs * spec.unroll)}
    else:
        raise RollcastError(f"{agent} has no use for M and K. Leave algo_spec out.")
    return passes | {
        "environment.count": spec.envs,
        "environment.max_group_size": spec.envs,
        "agent.unroll": spec.unroll,
        "agent.minibatch": spec.minibatch,
    }


def from_pearl(file: str) -> Settings:
    """Read PEARL's JSON file of hyperparameters."""
    spec = _read_pearl_spec(file)
    count = math.gcd(spec["batch_size_i"], _MOST_ENVS)
    return {
        "agent": spec["alg"].lower(),
        "environment.id": spec["env"],
        "environment.count": count,
        "agent.unroll": spec["batch_size_i"] // count,
        "agent.minibatch": spec["batch_size_t"],
        "agent.prioritized": str(spec["replay_prioritized"]).lower() == "true",
        "agent.buffer_size": spec["replay_size"],
        "agent.fanout": spec["replay_fanout"],
        "agent.hidden": spec["hiddenl_sizes"],
    }


def dimensions(description: Description) -> tuple[int, int]:
    """Return an environment's `in_dim` and `out_dim`, as PEARL counts them."""
    numbers = sum(math.prod(leaf.shape) for leaf in description.observation_leaves)
    actions = sum(
        int(getattr(x, "n", math.prod(x.shape))) if not x.shape else math.prod(x.shape)
        for x in description.action_leaves
    )
    return numbers * description.stack, actions


def check_dimensions(file: str, description: Description) -> None:
    """Raise if the file's sizes are wrong, unless an override chose another environment."""
    spec = _read_pearl_spec(file)
    sizes = zip(_DIMENSIONS, dimensions(description), strict=True)
    fixes = [f"{key} {size}" for key, size in sizes if spec.get(key, size) != size]
    if fixes and spec["env"] == description.name:
        raise RollcastError(f"{file} does not fit {description}. Make {' and '.join(fixes)}.")


def _read_pearl_spec(file: str) -> dict[str, Any]:
    spec = read_object(file, _NEEDED + _DIMENSIONS)
    require(file, spec, _NEEDED, optional=[*_DIMENSIONS, "replay_depth"])

    def is_size(value: Any) -> bool:
        return type(value) is int and value > 0

    rules = dict.fromkeys(_SIZES + _DIMENSIONS, (is_size, "a whole number of 1 or more")) | {
        "alg": (lambda value: str(value).lower() in ("dqn", "ddpg"), "DQN or DDPG"),
        "env": (lambda value: type(value) is str and bool(value), "an environment's id"),
        "replay_prioritized": (
            lambda value: str(value).lower() in ("true", "false"),
            "True or False",
        ),
        "hiddenl_sizes": (
            lambda value: type(value) is list and all(map(is_size, value)),
            "a list of sizes",
        ),
    }
    for key, (holds, wanted) in rules.items():
        if key in spec and not holds(spec[key]):
            raise RollcastError(f"{file}: {key} is {spec[key]!r:.40}. Write {wanted}.")
    return spec
