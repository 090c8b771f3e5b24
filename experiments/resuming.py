"""Continues a run from its folder, or starts one from another's weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollcast.agents.interface import Learner, Named
from rollcast.experiments.config import Config, validate
from rollcast.experiments.expanding import FOLLOW_THE_RANKS, expand
from rollcast.experiments.overrides import Settings, apply
from rollcast.experiments.presets import compose
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint, digest, list_checkpoints
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError


def configure(settings: Settings, ranks: int | None = None, served: str | None = None) -> Config:
    """A resumed run has its own settings under those typed. `ranks` are a launcher's."""
    settings = expand(settings)
    if (run := _run_to_continue(settings)) is None:
        return compose(settings, served)
    saved = validate(run.read_config())
    typed = _without_presets(settings, saved)
    renewed: Settings = {"executor.type": "local"}
    if "executor.nodes" in typed:
        renewed["layout.ranks"] = ranks or typed["executor.nodes"]
    elif ranks:
        renewed["layout.ranks"] = ranks
    if (renewed | typed).get("layout.ranks", saved.layout.ranks) != saved.layout.ranks:
        renewed |= dict.fromkeys(FOLLOW_THE_RANKS)
    config = validate(apply([saved.model_dump()], renewed | typed))
    if config.agent.name.rpartition(":")[2] != saved.agent.name.rpartition(":")[2]:
        raise _another(run, "agent", saved.agent.name)
    if _extends_past_its_target(run, saved, config) and "training.target_return" not in typed:
        training = config.training.model_copy(update={"target_return": None})
        return config.model_copy(update={"training": training})
    return config


def _run_to_continue(settings: Settings) -> RunFolder | None:
    if not (resume := settings.get("resume")):
        return None
    if not settings.get("run_dir"):
        raise RollcastError(
            "resume needs to know the run. Give run_dir=FOLDER, or use --resume RUN."
        )
    run = RunFolder(Path(str(settings["run_dir"])).expanduser())
    if resume is True and not run.exists:
        raise RollcastError(f"There is no run in {run.path}. resume=auto would start one.")
    return run if resume is True or list_checkpoints(run.checkpoints) else None


def _without_presets(settings: Settings, saved: Config) -> Settings:
    """The command that began a run may be typed again, but its presets are already in `saved`."""
    typed, run = dict(settings), RunFolder(Path(str(settings["run_dir"])))
    if "environment" in typed:
        chosen = compose({"environment": typed.pop("environment")}).environment.id
        if "environment.id" not in typed and saved.environment.id not in (None, chosen):
            raise _another(run, "environment", saved.environment.id)
    if "agent" in typed:
        typed["agent.name"] = typed.pop("agent")
        if ":" not in saved.agent.name and typed["agent.name"] != saved.agent.name:
            raise _another(run, "agent", saved.agent.name)
    if "executor" in typed:
        typed["executor.type"] = typed.pop("executor")
    return typed


def _another(run: RunFolder, section: str, name: Any) -> RollcastError:
    return RollcastError(
        f"The run in {run.path} has the {section} {name}. Leave {section} out to continue it, "
        "give a new run_dir, or start from its weights with init_from."
    )


def _extends_past_its_target(run: RunFolder, saved: Config, config: Config) -> bool:
    """Whoever gives more steps to a run that has met its target wants those steps."""
    if not list_checkpoints(run.checkpoints):
        return False
    tally, steps = run.last_checkpoint().tally, config.training.steps
    longer = steps is not None and steps != saved.training.steps and steps > tally.steps
    return longer and tally.reached(config.training) == "target_return"


def check_fits(checkpoint: Checkpoint, description: Description) -> None:
    if checkpoint.description.interface != description.interface:
        raise RollcastError(
            f"The policy cannot play this environment.\n  It was trained on "
            f"{checkpoint.description}\n  and this is {description}\n"
            "Give the same id, arguments and wrappers."
        )


def start_from(checkpoint: Checkpoint, learner: Learner) -> None:
    """Take the weights and normalisers, and leave the optimisers as new."""
    new = {name: x for name, x in learner.state().items() if name.startswith("optimizer.")}
    old = {name: x for name, x in checkpoint.state.items() if not name.startswith("optimizer.")}
    _restore(checkpoint, learner, old | new, 0)


def continue_from(
    checkpoint: Checkpoint, learner: Learner, replay_envs: Sequence[int], count: int
) -> None:
    _restore(checkpoint, learner, checkpoint.state, checkpoint.tally.steps)
    if not (replay_envs and checkpoint.replay_envs):
        return
    try:
        if checkpoint.replay_envs != count:
            raise ValueError(f"it is of {checkpoint.replay_envs} environments, not {count}")
        for column, env in enumerate(replay_envs):
            learner.restore_experience(column, checkpoint.experience(env))
    except ValueError as error:
        raise RollcastError(
            f"The replay in {checkpoint.path} does not fit: {error}. Keep environment.count and "
            "agent.buffer_size as they were, or go on from an empty buffer with "
            "checkpoint.replay=false."
        ) from None


def _restore(checkpoint: Checkpoint, learner: Learner, state: Named, steps: int) -> None:
    ours, theirs = ({name: x.shape for name, x in s.items()} for s in (learner.state(), state))
    if different := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise RollcastError(
            f"{checkpoint.path} does not fit this agent: its {different[0]} is "
            f"{theirs.get(different[0], 'absent')}, and here {ours.get(different[0], 'absent')}. "
            "Give the agent the network, optimiser and normalisers that its config.yaml has."
        )
    learner.restore(state, steps)
    if any(digest(array) != digest(state[name]) for name, array in learner.state().items()):
        raise RollcastError(
            f"{type(learner).__name__} did not take the checkpoint's state. Have its `state` "
            "return its own arrays, or give it a `restore(state, steps)`."
        )
