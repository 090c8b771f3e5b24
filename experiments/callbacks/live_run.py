"""`LiveRun`, through which callbacks read and change a run."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from rollcast.experiments.config.schema import is_fixed_in_run
from rollcast.experiments.config.validation import validate
from rollcast.experiments.evaluation.loading import policy_from
from rollcast.experiments.evaluation.trained_policy import TrainedPolicy
from rollcast.learner.steering import Changes, ReadLearner
from rollcast.proto.description import Description
from rollcast.runtime.config import broken_rule, updated
from rollcast.runtime.errors import RollcastError, suggest

_MAX_OPTIONS_BYTES = 1 << 20


class LiveRun:
    """A callback's view of a run between two rounds. Changes apply once the callbacks return."""

    def __init__(self, report: dict[str, Any], read_learner: ReadLearner) -> None:
        self.path = Path(report["path"])
        self._config = validate(report["config"])
        self._description = Description.from_data(report["description"])
        self._changes = Changes(**report["changes"])
        self._read_learner = read_learner
        self._report = report
        self._round: dict[str, Any] = {"metrics": {}, "info": []}
        self._answer: dict[str, Any] = {}

    @property
    def steps(self) -> int:
        return self._report["steps"]

    @property
    def rounds(self) -> int:
        return self._report["rounds"]

    @property
    def episodes(self) -> int:
        return self._report["episodes"]

    @property
    def mean_return(self) -> float:
        """The mean return of the last 100 episodes, or NaN before the first has ended."""
        mean = self._report["mean_return"]
        return math.nan if mean is None else mean

    @property
    def metrics(self) -> dict[str, float]:
        """The latest round's metrics, by their names in `progress.csv`."""
        sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for of_group in self._round["info"]:
            for name, total_and_count in of_group.items():
                sums[name] += total_and_count
        info = {name: float(total / count) for name, (total, count) in sums.items()}
        means = {
            "rollout/ep_rew_mean": self._report["mean_return"],
            "rollout/ep_len_mean": self._report["mean_length"],
            "rollout/success_rate": info.get("final_info/is_success"),
        }
        known = {name: mean for name, mean in means.items() if mean is not None}
        return known | self._round["metrics"] | info

    @property
    def reset_options(self) -> dict[str, Any]:
        """A copy of the options last given to `set_reset_options`, even before a resume."""
        return deepcopy(self._changes.reset_options or {})

    def get(self, key: str) -> Any:
        """Return the present value of an agent's setting, such as `agent.lr`."""
        agent = updated(self._config.agent, **self._changes.agent_settings)
        return getattr(agent, self._agent_field(key))

    def set(self, key: str, value: Any) -> None:
        """Change an agent's setting, such as `agent.lr`."""
        name = self._agent_field(key)
        configured = self._config.agent
        if is_fixed_in_run(type(configured), name):
            raise RollcastError(f"{key} cannot change during a run. Give it to a new run.")
        settings = self._changes.agent_settings | {name: _as_data(value, key)}
        try:
            updated(configured, **settings)
        except ValidationError as error:
            rule = broken_rule(error.errors()[0])
            raise RollcastError(f"{key} cannot be set to {value!r:.80}: {rule}.") from None
        replaced = configured.model_dump(mode="json", include={*settings})
        self._change(agent_settings=settings, replaced=replaced)

    def set_reset_options(self, options: Mapping[str, Any] | None) -> None:
        """Pass `options`, in place of any earlier ones, to every later `env.reset` in training."""
        if not isinstance(options, Mapping | None):
            raise RollcastError(f"Reset options must be a dict or None, not {options!r:.80}.")
        self._change(reset_options=_as_data(dict(options), "Reset options") if options else None)

    def log(self, name: str, value: float) -> None:
        """Add a number to the next row of `progress.csv`, and to TensorBoard."""
        if not (isinstance(name, str) and name[:1].isalnum()) or name.startswith("time/"):
            raise RollcastError(
                f"{name!r:.80} cannot name a metric. Begin with a letter or a digit, and not with "
                "time/, which is for the run's counters."
            )
        self._answer.setdefault("logged", {})[name] = float(value)

    def save(self) -> None:
        """Save a checkpoint."""
        self._answer["save"] = True

    def stop(self) -> None:
        """End the run, with a checkpoint."""
        self._answer["stop"] = True

    def policy(self, team: str | None = None) -> TrainedPolicy:
        """Return a copy of the present policy, as `load_policy` would give it."""
        arrays = {name: safetensors.numpy.load(x) for name, x in self._read_learner().items()}
        agent = updated(self._config.agent, **self._changes.agent_settings)
        config = updated(self._config, agent=agent)
        return policy_from(config, self._description, arrays["weights"], arrays["state"], team)

    def _agent_field(self, key: str) -> str:
        keys = [f"agent.{name}" for name in type(self._config.agent).model_fields]
        if key not in keys:
            raise RollcastError(f"{key} is not one of the agent's settings. {suggest(key, keys)}")
        return key.removeprefix("agent.")

    def _change(self, **fields: Any) -> None:
        if (changes := replace(self._changes, **fields)) != self._changes:
            self._changes = changes
            self._answer["changes"] = asdict(changes)


def follow(run: LiveRun, report: dict[str, Any]) -> dict[str, Any]:
    """Update `run` from a report. Return the reply, which the methods of `run` then fill in."""
    run._report = report
    if report["event"] == "round":
        run._round = report
    run._answer = {}
    return run._answer


def _as_data(value: Any, name: str) -> Any:
    """Return a copy of `value` as plain data, which a message and a checkpoint can hold."""
    try:
        packed = msgpack.packb(value, default=_from_numpy)
        data = msgpack.unpackb(packed)  # it refuses keys that are not text
        json.dumps(data, allow_nan=False)
    except (TypeError, ValueError, OverflowError):
        raise RollcastError(
            f"{name} cannot be {value!r:.80}. Use finite numbers, text, lists, and dicts whose "
            "keys are text."
        ) from None
    if len(packed) > _MAX_OPTIONS_BYTES:
        raise RollcastError(f"{name} may take 1 MiB at most. Put the data in a file, and name it.")
    return data


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError
