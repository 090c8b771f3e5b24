"""The names and types of an exported policy's inputs and outputs."""

from rollcast.agents.bases.neural import NeuralAgent
from rollcast.proto.description import Description
from rollcast.proto.spaces import leaf_paths


def leaf_names(description: Description) -> tuple[list[str], list[str]]:
    """Return a name for each of the observation's leaves, with any mask, and the action's."""
    inputs, outputs = (
        [".".join([name, *map(str, path)]) for path in leaf_paths(space)]
        for name, space in (
            ("observation", description.observation_space),
            ("action", description.action_space),
        )
    )
    return inputs + ["action_mask"] * description.masked, outputs


def input_type(agent: NeuralAgent, dtype: str) -> str:
    """Return an exported input's dtype. With `policy_keys`, float64 becomes a sensor's float32."""
    return "float32" if agent.config.policy_keys and dtype == "float64" else dtype


def distinct(names: list[str]) -> list[str]:
    """Return the names, with a number added to each that is repeated."""
    while len(set(names)) < len(names):
        names = [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names)]
    return names
