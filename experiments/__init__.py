"""Configures, launches, monitors, evaluates and compares runs. The names here are public."""

from typing import TYPE_CHECKING

from rollcast.runtime.imports import lazy_attributes

if TYPE_CHECKING:
    from rollcast.experiments.api import train
    from rollcast.experiments.evaluation.loading import load_policy
    from rollcast.runtime.errors import RollcastError

__all__ = ["RollcastError", "load_policy", "train"]
__getattr__ = lazy_attributes(
    train="rollcast.experiments.api",
    load_policy="rollcast.experiments.evaluation.loading",
    RollcastError="rollcast.runtime.errors",
)
