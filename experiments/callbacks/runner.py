"""Makes a run's callbacks, and calls them with rank 0's reports."""

from collections.abc import Callable, Sequence
from typing import Any

from rollcast.experiments.callbacks.callback import Callback
from rollcast.experiments.callbacks.live_run import LiveRun, follow
from rollcast.learner.counters import Episode
from rollcast.learner.steering import ReadLearner
from rollcast.runtime.errors import RollcastError, explain
from rollcast.runtime.imports import load_object

_EVENTS = "start", "episode", "round", "validation", "end"


def callback_name(callback: Any) -> str:
    """Return a callback's name for `config.yaml`. An object's is a note, and cannot be imported."""
    if isinstance(callback, str):
        return callback
    kind = callback if isinstance(callback, type) else type(callback)
    return f"<{kind.__name__} object>"


class CallbackRunner:
    """Calls the callbacks in this process with each of rank 0's reports. It is a `Notify`."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        """Make each of `callbacks`, which may be an instance, a class or a `file.py:Name`."""
        made = list(map(_make, callbacks))
        self._methods = {
            event: [method for callback in made if (method := _own_method(callback, event))]
            for event in _EVENTS
        }
        self.error: BaseException | None = None
        """The exception that a callback raised, if any. No callback is called after one."""

    def __call__(self, report: dict[str, Any], read_learner: ReadLearner) -> dict[str, Any]:
        if self.error:
            return {}
        event = report["event"]
        if event == "start":
            self._run = LiveRun(report, read_learner)
        answer = follow(self._run, report)
        if event == "start":
            answer["wants_validations"] = bool(self._methods["validation"])
        try:
            self._call(event, report)
        except KeyboardInterrupt:  # a second Ctrl-C, which stops at once
            raise
        except BaseException as error:
            self.error = error
            answer["error"] = f"A callback failed.\n{explain(error)}"
        return answer

    def _call(self, event: str, report: dict[str, Any]) -> None:
        if event == "round" and self._methods["episode"]:
            for fields in report["ended"]:
                for method in self._methods["episode"]:
                    method(self._run, Episode(*fields))
        if event == "validation" and report["result"] is None:  # it failed, or was cut short
            return
        arguments = [report["result"]] if event == "validation" else []
        for method in self._methods[event]:
            method(self._run, *arguments)


def _make(given: Any) -> Callback:
    if isinstance(given, str) and given.endswith(" object>"):
        raise RollcastError(
            f"The run was given the callback {given} from Python, and its folder holds no code. "
            "Pass it to train() again in callbacks=[...], or go on without it by callbacks=[]."
        )
    callback = load_object(given) if isinstance(given, str) else given
    if isinstance(callback, type) and issubclass(callback, Callback):
        try:
            callback = callback()
        except Exception as error:
            raise RollcastError(
                f"Cannot make the callback {callback.__name__} with no arguments.\n{explain(error)}"
            ) from None
    if not isinstance(callback, Callback):
        raise RollcastError(
            f"{given!r:.80} is no callback. Subclass rollcast.experiments.Callback, and override "
            "a method such as on_round."
        )
    return callback


def _own_method(callback: Callback, event: str) -> Callable[..., None] | None:
    """Return the callback's method for an event, or None if it has only the empty one."""
    method = getattr(callback, f"on_{event}")
    return None if getattr(method, "__func__", None) is getattr(Callback, f"on_{event}") else method
