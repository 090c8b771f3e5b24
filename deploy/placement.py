"""Chooses the devices on which a rank does inference, learning and prioritised replay."""

from pathlib import Path
from typing import NamedTuple

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device
from rollcast.accel.fpga.manifest import read_manifest
from rollcast.accel.graph.ir import Graph
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import Agent
from rollcast.deploy.device_check import choose_checked_device
from rollcast.deploy.layout import LayoutConfig


class Placement(NamedTuple):
    """A rank's devices, by name."""

    inference: str
    learning: str
    replay: str | None
    """None if the agent has no sum tree."""
    bitstream: str | None

    def __str__(self) -> str:
        through = f" through {self.bitstream}" if self.bitstream else ""
        replay = f", replay {self.replay}" if self.replay else ""
        return f"inference {self.inference}{through}, learning {self.learning}{replay}"


def choose_placement(layout: LayoutConfig, agent: Agent, local_rank: int) -> Placement:
    """Choose a rank's devices. `local_rank` is its number among the ranks on its machine."""
    if layout.bitstream:
        _check_bitstream(Path(layout.bitstream), agent)
    prioritized = getattr(agent.config, "prioritized", False)
    replay = choose_device(layout.replay, False, local_rank)
    if replay != "cpu" and not prioritized:
        raise DeviceError(
            f"layout.replay={layout.replay} places the sum tree of prioritised replay, and this "
            "agent has none. Set agent.prioritized=true on a replay agent, or leave that out."
        )
    inference = choose_checked_device(
        layout.inference, agent, False, local_rank, bool(layout.bitstream)
    )
    learning = choose_checked_device(layout.learning, agent, True, local_rank)
    if layout.replay == "auto" and learning.startswith("cuda"):
        replay = learning
    return Placement(inference, learning, replay if prioritized else None, layout.bitstream)


def _check_bitstream(binary: Path, agent: Agent) -> None:
    manifest = read_manifest(binary)
    manifest.check_fits(acting_graph_of(agent), binary)
    if manifest.compiled_in:
        raise DeviceError(
            f"{binary} has {', '.join(manifest.compiled_in)} compiled in, so training would never "
            "change its actions. It can only be tested. Generate one with `rollcast fpga generate`."
        )


def acting_graph_of(agent: Agent) -> Graph | None:
    """Return the graph that the agent acts with, if it has one."""
    return agent.acting_graph() if isinstance(agent, NeuralAgent) else None
