"""Chooses a job's layout by measuring this machine."""

from collections.abc import Sequence
from typing import Any

from rollcast.experiments.config.mappings import KEYS
from rollcast.experiments.config.overrides import Settings, as_stored
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError


def measure(
    settings: Settings, launched: int | None = None, far: Sequence[Any] = ()
) -> dict[str, Any]:
    """Time the job's parts, and return the best `mapping` with all that was measured.

    The timing runs in a child process, so that this one loads neither the simulator nor a device.
    `launched` is the number of ranks, if a launcher has already started them. `far` has the
    fields of a `FarNodes`.
    """
    if settings.get("layout.bitstream"):
        raise RollcastError("A bitstream settles where a run acts. Set its layout by hand.")
    local = settings | {"executor.type": "local", "num_replicas": 1, "executor": "local"}
    spec = {"settings": as_stored(local), "launched": launched, "far": far}
    child = Child("Measuring", "rollcast.experiments.composer.layout_search", spec)
    try:
        result = child.report(None) or {}
    finally:
        stop_children([child])
    best = result["placements"][0]
    if problem := best["cannot_run"]:
        raise RollcastError(f"No layout can run this job: {problem}. Leave more to be chosen.")
    return {
        "mapping": {key: best[key] for key in KEYS},
        "steps_per_second": best["steps_per_second"],
        **result,
    }


def with_auto_mapping(settings: Settings, launched: int | None = None) -> Settings:
    """Return the settings with `layout.mapping=auto` replaced by the best layout's keys."""
    print("Timing this job's parts, to choose its layout.", flush=True)
    result = measure(settings, launched)
    chosen = {
        f"layout.{key}": value for key, value in result["mapping"].items() if key != "storage"
    }
    overrides = " ".join(f"{key}={value}" for key, value in chosen.items())
    print(f"Chose {overrides}, for about {result['steps_per_second']:,.0f} steps/s.", flush=True)
    return settings | chosen | {"layout.mapping": None}
