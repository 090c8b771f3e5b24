"""The values that a search may give each key."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.agents.common.interface import AgentConfig
from rollcast.experiments.config.overrides import choices_in
from rollcast.runtime.errors import RollcastError

_RANGE = re.compile(r"\s*([\w.]+)\s*=\s*(log|uniform|int)\s*\((.*)\)\s*")
_FACTORS = 0.8, 1.25
_USUAL = {
    "lr": "log(1e-4,5e-3)",
    "gamma": "0.9,0.95,0.98,0.99,0.995",
    "gae_lambda": "0.8,0.9,0.95,0.98",
    "q_lambda": "uniform(0.3,0.95)",
    "entropy_coef": "log(1e-5,3e-2)",
    "clip": "0.1,0.2,0.3",
    "n_step": "1,3,5",
    "target_every": "50,250,1000",
    "exploration_fraction": "uniform(0.05,0.5)",
    "tau": "log(2e-3,5e-2)",
}
"""The default range of each key, for any agent that has it."""
_USUAL_WITH_CLIPPING = {"epochs": "4,10", "unroll": "32,128,512", "minibatch": "64,128,256"}


class Range(NamedTuple):
    kind: str
    """`log`, `uniform`, `int` or `choice`."""
    values: Sequence[Any]
    """The two ends, or each choice as it was typed."""

    def draw(self, rng: np.random.Generator) -> Any:
        if self.kind == "choice":
            return self.values[int(rng.integers(len(self.values)))]
        low, high = self.values
        if self.kind == "int":
            return int(rng.integers(low, high + 1))
        is_log = self.kind == "log"
        return math.exp(rng.uniform(*np.log([low, high]))) if is_log else rng.uniform(low, high)

    def perturb(self, value: Any, rng: np.random.Generator) -> Any:
        """Return a value near this one."""
        is_up = int(rng.integers(2))
        if self.kind == "choice":
            place = self.values.index(value) + int(rng.integers(-1, 2))
            return self.values[min(max(place, 0), len(self.values) - 1)]
        low, high = self.values
        step = math.ceil((high - low) / 10) if self.kind == "int" else (high - low) / 10
        moved = value * _FACTORS[is_up] if self.kind == "log" else value + step * (2 * is_up - 1)
        return min(max(moved, low), high)


Space = dict[str, Range]


def split_words(words: Sequence[str]) -> tuple[list[str], Space]:
    """Return the overrides that have one value, and the ranges of the others by key."""
    fixed = []
    space = {}
    for word in words:
        if match := _RANGE.fullmatch(word):
            space[match[1]] = Range(match[2], _ends(word, match[2], match[3]))
        elif (choices := choices_in(word)) == [word]:
            fixed.append(word)
        else:
            values = dict.fromkeys(choice.partition("=")[2] for choice in choices)
            space[choices[0].partition("=")[0]] = Range("choice", list(values))
    return fixed, space


def usual_space(agent: AgentConfig, typed: Mapping[str, Any]) -> Space:
    """Return ranges that suit an agent, for the keys that were not typed."""
    fields = type(agent).model_fields
    usual = _USUAL | (_USUAL_WITH_CLIPPING if "clip" in fields else {})
    keys = [key for key in usual if key in fields and f"agent.{key}" not in typed]
    return split_words([f"agent.{key}={usual[key]}" for key in keys])[1]


def as_words(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={x:.6g}" if isinstance(x, float) else f"{key}={x}" for key, x in values.items()]


def _ends(word: str, kind: str, inside: str) -> tuple[float, float]:
    try:
        low, high = map(float, inside.split(","))
    except ValueError:
        low = high = math.nan
    is_fit = {"log": low > 0, "int": low.is_integer() and high.is_integer(), "uniform": True}[kind]
    if not (is_fit and -math.inf < low < high < math.inf):
        rule = {"log": " above 0", "int": " that are whole", "uniform": ""}[kind]
        raise RollcastError(
            f"Cannot search {word!r}. Give {kind} two numbers{rule}, the lower first."
        )
    return (int(low), int(high)) if kind == "int" else (low, high)
