"""Puts a run's state into the words at the top of the page."""

import math
from typing import Any, NamedTuple

from rollcast.runtime.run_files import STOP_MESSAGES, RunState, RunStatus
from rollcast.viewer.events import with_exception_first

_SILENT_AFTER_S = 5.0
_ACTIVITIES = {
    "learning": "An update",
    "saving": "Saving a checkpoint",
    "validating": "Waiting for a validation",
}


class Health(NamedTuple):
    status: str
    """A word or two, such as `stalled`."""
    headline: str = ""
    details: str = ""
    """The longer explanation, such as a traceback."""


MISSING = Health("missing", "The run's folder has been deleted or moved.")


def running_health(run: RunStatus, unrecovered: str) -> Health:
    """Describe a running run. `unrecovered` is a fault that it has yet to recover from, or ""."""
    if run.silent_s > _SILENT_AFTER_S:
        return Health(
            "silent",
            f"The trainer has not reported for {run.silent_s:.0f} s. It is stopped, frozen or cut "
            "off from its folder or, if it is on another machine, it may have been killed.",
        )
    if run.learner is None:
        return Health("starting", "The run is making its environments and its agent.")
    match run.activity:
        case {"name": "stalled", "seconds": seconds, "cause": cause}:
            return Health("stalled", f"Nothing has been learned for {seconds:.0f} s. {cause}")
        case {"name": "starting", "seconds": seconds}:
            return Health("starting", f"Collecting the first rollouts, for {seconds:.0f} s so far.")
        case {"name": "finishing"}:
            return Health("finishing", "Training has ended, and its results are being written.")
        case {"name": name, "seconds": seconds, "overdue": True} if name in _ACTIVITIES:
            return Health("busy", f"{_ACTIVITIES[name]} has taken {seconds:.0f} s so far.")
    return Health("recovering", unrecovered) if unrecovered else Health("running")


def ended_health(state: RunState, summary: dict[str, Any]) -> Health:
    """Describe a run that is not running and has not failed."""
    if not summary:
        return Health("queued", "The run has not started yet.")
    if state == "stopped":
        return Health("stopped", "Interrupted. `rollcast train --resume` continues it.")
    ending = STOP_MESSAGES.get(summary["stop_reason"], "Finished")
    restarts = summary.get("restarts", 0)
    episodes = summary.get("episodes", math.inf)
    if restarts:
        ending += f", after {restarts:,} restart{'s' * (restarts > 1)}"
    if not episodes:
        advice = "See the faults below" if restarts else "See environment.max_episode_steps"
        return Health("no episodes", f"{ending}, but no episode ended. {advice}.")
    if restarts >= episodes:
        return Health("many faults", f"{ending}, and only {episodes:,} of its episodes ended.")
    return Health("done", f"{ending}.")


def failed_health(cause: str, left_live_file: bool) -> Health:
    if cause:
        headline, _, details = with_exception_first(cause).partition("\n")
        return Health("failed", f"The run failed: {headline}", details)
    if left_live_file:  # a run removes it on any way out that it controls
        return Health(
            "killed",
            "The trainer ended without saving. It was killed, as by SIGKILL, a lack of memory or "
            "a scheduler, or its machine was lost.",
        )
    return Health("failed", "The run ended without recording why. See train.log in its folder.")
