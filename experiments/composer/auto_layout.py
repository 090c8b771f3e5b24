"""Chooses a job's layout by measuring this machine."""

from typing import Any

from rollcast.experiments.config.mappings import KEYS
from rollcast.experiments.config.overrides import Settings, as_stored
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError


def measure(settings: Settings, launched: int | None = None) -> dict[str, Any]:
    """In a process of its own, so that the simulator and the devices stay out of this one."""
    if settings.get("layout.bitstream"):
        raise RollcastError("A bitstream settles where a run acts. Set its layout by hand.")
    plain = settings | {"executor.type": "local", "num_replicas": 1, "executor": "local"}
    spec = {"settings": as_stored(plain), "launched": launched}
    child = Child("Measuring", "rollcast.experiments.composer.layout_search", spec)
    try:
        result = child.report(None) or {}
    finally:
        stop_children([child])
    if problem := (best := result["placements"][0])["cannot_run"]:
        raise RollcastError(f"No layout can run this job: {problem}. Leave more to be chosen.")
    return {
        "mapping": {key: best[key] for key in KEYS},
        "steps_per_second": best["steps_per_second"],
        **result,
    }


def with_auto_mapping(settings: Settings, launched: int | None = None) -> Settings:
    print("Timing this job's parts, to choose its layout.", flush=True)
    result = measure(settings, launched)
    chosen = {
        f"layout.{key}": value for key, value in result["mapping"].items() if key != "storage"
    }
    words = " ".join(f"{key}={value}" for key, value in chosen.items())
    print(f"Chose {words}, for about {result['steps_per_second']:,.0f} steps/s.", flush=True)
    return settings | chosen | {"layout.mapping": None}
