"""A run's configuration: made anew or, if it is resumed, its own under what is typed."""

from pathlib import Path
from typing import Any

from rollcast.experiments.config.files import FOLLOW_THE_RANKS, expand
from rollcast.experiments.config.overrides import Settings, apply
from rollcast.experiments.config.presets import make_config
from rollcast.experiments.config.schema import Config, validate
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import list_checkpoints
from rollcast.runtime.errors import RollcastError


def configure(settings: Settings, ranks: int | None = None, served: str | None = None) -> Config:
    """A resumed run has its own settings under those typed. `ranks` are a launcher's."""
    settings = expand(settings)
    if (run := _run_to_continue(settings)) is None:
        return make_config(settings, served)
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
    typed = dict(settings)
    run = RunFolder(Path(str(settings["run_dir"])))
    if "environment" in typed:
        chosen = make_config({"environment": typed.pop("environment")}).environment.id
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
    counters = run.last_checkpoint().counters
    steps = config.training.steps
    longer = steps is not None and steps != saved.training.steps and steps > counters.steps
    return longer and counters.reached(config.training) == "target_return"
