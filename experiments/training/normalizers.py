"""Has the agent do the work of the normalising wrappers that were taken off its environment."""

from rollcast.agents.networks.images import image_in
from rollcast.envserver.config import check_normalizers
from rollcast.experiments.config.defaults import ChosenDefaults
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import is_resumed
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.description import NORMALIZERS, Description
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError


def with_normalizers(
    chosen: ChosenDefaults, settings: Settings, description: Description
) -> ChosenDefaults:
    """Turn on the agent's normalisers for the removed wrappers, even if they were set to false.

    Beside such a wrapper, false only means that nothing should be normalised twice.
    """
    config, text = chosen
    check_normalizers(config.environment, description)
    if is_resumed(settings):
        return chosen
    for kind in description.removed_normalizers:
        key = f"normalize_{kind}"
        if kind == "observations":
            _check_images(config, description)
            _check_source(config, settings)
        if key in type(config.agent).model_fields:
            config = updated(config, agent=updated(config.agent, **{key: True}))
            text += f"{'; ' if text else ''}in place of {NORMALIZERS[kind]}: {key}=true"
        elif not hasattr(config.agent, "normalize_observations"):
            # The built-in agents that lack only `normalize_rewards` ignore the rewards' scale.
            raise RollcastError(
                f"The statistics of {NORMALIZERS[kind]} would reach no checkpoint, test or export, "
                f"and {config.agent.name} has no agent.{key} to take its place. Remove the "
                f"wrapper, and normalise the {kind} in the agent."
            )
    return ChosenDefaults(config, text)


def _check_images(config: Config, description: Description) -> None:
    """Raise for images of floats. The agent normalises no image, and scales only bytes."""
    if getattr(config.agent, "network", None):
        return
    for leaf in description.observation_leaves:
        if leaf.dtype != "uint8" and image_in(leaf, getattr(config.agent, "small_cnn", False)):
            raise RollcastError(
                "The statistics of NormalizeObservation would reach no checkpoint, test or export, "
                f"and the agent cannot take its place for images of {leaf.dtype}. Use "
                "RescaleObservation instead, or put FlattenObservation before it."
            )


def _check_source(config: Config, settings: Settings) -> None:
    if not config.init_from or "environment.keep_normalizers" in settings:
        return
    if RunFolder.find_one(config.init_from).read_config()["environment"].get("keep_normalizers"):
        raise RollcastError(
            f"{config.init_from} kept any NormalizeObservation on its environment, so its policy "
            "may not take raw observations. Add environment.keep_normalizers=true if it had that "
            "wrapper, and environment.keep_normalizers=false if not."
        )
