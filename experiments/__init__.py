"""Rollcast's Python interface, and the code that configures, launches and evaluates runs."""

from typing import TYPE_CHECKING

from rollcast.runtime.imports import lazy_attributes

if TYPE_CHECKING:
    from rollcast.experiments.api import evaluate, export, train
    from rollcast.experiments.callbacks.callback import Callback
    from rollcast.experiments.evaluation.loading import load_policy
    from rollcast.runtime.errors import RollcastError

__all__ = ["Callback", "RollcastError", "evaluate", "export", "load_policy", "train"]
__getattr__ = lazy_attributes(
    train="rollcast.experiments.api",
    evaluate="rollcast.experiments.api",
    export="rollcast.experiments.api",
    Callback="rollcast.experiments.callbacks.callback",
    load_policy="rollcast.experiments.evaluation.loading",
    RollcastError="rollcast.runtime.errors",
)
