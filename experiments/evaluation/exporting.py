"""Exports a run's policy, from raw observations to greedy actions, as ONNX or as C."""

import sys
from contextlib import nullcontext
from pathlib import Path

from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.bases.registry import user_modules
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.evaluation.c_export import write_c
from rollcast.experiments.evaluation.loading import asked_instance, one_team, trained_agent
from rollcast.experiments.evaluation.onnx_export import write_onnx
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.ownership import owns_process, without_gc_of_imports


def export(
    run: RunFolder, settings: Settings, which: str | None, file: Path, team: str | None = None
) -> tuple[list[str], list[str]]:
    """Write the policy to `file`, and return the names of its inputs and of its outputs."""
    write = {".onnx": write_onnx, ".c": write_c}.get(file.suffix.lower())
    if not write:
        raise RollcastError(f"{file} must end in .onnx or .c, which says what to write.")
    config = for_test(run, settings)
    checkpoint = run.checkpoint(which)
    instance = asked_instance(config, settings, checkpoint.description)
    agent, own = one_team(trained_agent(config, checkpoint, instance)[0], team, "--team NAME")
    if not isinstance(agent, NeuralAgent):
        raise RollcastError(f"{config.agent.name} has no network to export. Use load_policy.")
    if not agent.policy.__module__.startswith("rollcast."):
        raise RollcastError(
            f"An export has what {type(agent).__name__}.act computes, and would leave out its own "
            "`policy`. Move that work into `act`, or use load_policy."
        )
    recipe = config.environment_settings("python")
    origin = {
        "agent": agent.config.name,
        "steps": checkpoint.counters.steps,
        "environment": recipe | {"id": recipe["id"] or agent.description.name},
    }
    # torch imports its exporter as it goes, and collecting those objects takes seconds.
    may_freeze = owns_process() and not (instance or user_modules(config.agent.model_dump()))
    if may_freeze:  # it would import Triton too, which reports frozen objects as leaks at exit
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    with without_gc_of_imports() if may_freeze else nullcontext():
        return write(agent, own(checkpoint.weights), origin, file)
