"""The ranks' side of callbacks: rank 0 reports to them, and every rank applies their answer.

Reports and answers are plain data, since the callbacks may be in the process that launched the
ranks.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.numpy

from rollcast.agents.common.interface import Agent, Learner
from rollcast.learner.collective import World
from rollcast.learner.counters import RunCounters
from rollcast.runtime.config import updated
from rollcast.runtime.files import check_format, read_json, write_json

_FILE = "changes.json"
_FORMAT = 1

ReadLearner = Callable[[], dict[str, bytes]]
"""A function that returns the learner's `weights` and `state`, each as safetensors."""
Notify = Callable[[dict[str, Any], ReadLearner], dict[str, Any]]
"""A function that passes a report to the callbacks, and returns the fields of an `Answer`."""


@dataclass(frozen=True)
class Changes:
    """The reset options and agent settings that callbacks have changed in a run so far."""

    reset_options: dict[str, Any] | None = None
    agent_settings: dict[str, Any] = field(default_factory=dict)
    replaced: dict[str, Any] = field(default_factory=dict)
    """The value that the configuration has for each of `agent_settings`."""

    def write(self, checkpoint: Path) -> None:
        if self != Changes() or (checkpoint / _FILE).exists():
            write_json(checkpoint / _FILE, {"format": _FORMAT, **asdict(self)})

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        if not (checkpoint / _FILE).exists():
            return cls()
        if (document := read_json(checkpoint / _FILE)) is None:
            raise ValueError(f"{_FILE} is not a JSON object")
        check_format(checkpoint / _FILE, document, _FORMAT)
        return cls(document["reset_options"], document["agent_settings"], document["replaced"])

    def resumed_with(self, configured: dict[str, Any]) -> "Changes":
        """Drop the settings to which a resume has given new values in the `agent` section."""
        kept = {key: x for key, x in self.replaced.items() if configured.get(key) == x}
        return Changes(self.reset_options, {key: self.agent_settings[key] for key in kept}, kept)


class Answer(NamedTuple):
    """The callbacks' requests in reply to one report."""

    changes: dict[str, Any] | None = None
    """The fields of the new `Changes`, or None if they are as before."""
    logged: dict[str, float] = {}
    save: bool = False
    stop: bool = False
    error: str | None = None
    wants_validations: bool = False


class Steering:
    """Reports to a run's callbacks, and keeps what they change. Every rank makes the same calls."""

    def __init__(
        self,
        notify: Notify | None,
        introduction: dict[str, Any] | None,
        changes: Changes,
        agent: Agent,
        learner: Learner,
        world: World,
    ) -> None:
        """`introduction` goes with the first report, and is None if there are no callbacks.

        Only rank 0 needs `notify`. `changes` are those of a resumed run.
        """
        self._notify = notify
        self._introduction = introduction
        self._agent = agent
        self._learner = learner
        self._world = world
        self._configured = agent.config
        self.changes = Changes()
        self.wants_validations = False
        """Whether a callback has `on_validation`, so that the run must wait for each result."""
        self._apply(changes)

    def start(self, counters: RunCounters) -> Answer:
        changes = asdict(self.changes)
        answer = self.report("start", counters, changes=changes, **self._introduction or {})
        self.wants_validations = answer.wants_validations
        return answer

    def report(self, event: str, counters: RunCounters, **details: Any) -> Answer:
        if self._introduction is None:
            return Answer()
        fields = None
        if self._notify and self._world.rank == 0:
            report = {
                "event": event,
                "steps": counters.steps,
                "rounds": counters.rounds,
                "episodes": counters.episodes,
                "mean_return": counters.mean_return,
                "mean_length": counters.mean_length,
            }
            fields = self._notify(report | details, self._read_learner)
        answer = Answer(**self._world.gather_objects(fields)[0])
        if answer.changes:
            self._apply(Changes(**answer.changes))
        return answer

    def _apply(self, changes: Changes) -> None:
        if changes.agent_settings != self.changes.agent_settings:
            self._agent.config = updated(self._configured, **changes.agent_settings)
        self.changes = changes

    def _read_learner(self) -> dict[str, bytes]:
        weights = self._learner.kept_weights() or self._learner.weights()
        arrays = {"weights": weights, "state": self._learner.state()}
        return {name: safetensors.numpy.save(named) for name, named in arrays.items()}
