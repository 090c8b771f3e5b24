"""Chooses the devices on which a rank does inference, learning and prioritised replay."""

from pathlib import Path
from typing import NamedTuple

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device
from rollcast.accel.fpga.manifest import read_manifest
from rollcast.accel.graph.ir import Graph
from rollcast.actors.job import RolloutRoute
from rollcast.actors.simulator_device import SimulatorDevice
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.interface import Agent
from rollcast.deploy.device_check import choose_checked_device
from rollcast.deploy.layout import LayoutConfig


class Placement(NamedTuple):
    """A rank's devices, by name."""

    inference: str
    learning: str
    replay: str | None
    """The device of the sum tree, or None if the agent has none."""
    bitstream: str | None

    def __str__(self) -> str:
        through = f" through {self.bitstream}" if self.bitstream else ""
        replay = f", replay {self.replay}" if self.replay else ""
        return f"inference {self.inference}{through}, learning {self.learning}{replay}"


def choose_placement(
    layout: LayoutConfig, agent: Agent, local_rank: int, simulator: SimulatorDevice | None = None
) -> Placement:
    """Choose a rank's devices. `local_rank` is its number among the ranks on its machine."""
    gpu = simulator.name if simulator and simulator.name.startswith("cuda") else ""
    if layout.bitstream:
        _check_bitstream(Path(layout.bitstream), agent)
    prioritized = getattr(agent.config, "prioritized", False)
    replay = choose_device(layout.replay, False, local_rank)
    if replay != "cpu" and not prioritized:
        raise DeviceError(
            f"layout.replay={layout.replay} places the sum tree of prioritised replay, and this "
            "agent has none. Set agent.prioritized=true on a replay agent, or leave that out."
        )
    if gpu and layout.inference == "auto" and not _why_through_host(layout, agent):
        inference = gpu  # it acts in plain torch there, as the simulator steps
    else:
        binary = bool(layout.bitstream)
        inference = choose_checked_device(layout.inference, agent, False, local_rank, binary)
    learning = choose_checked_device(layout.learning, agent, True, local_rank, nearest=gpu)
    if layout.replay == "auto" and learning.startswith("cuda"):
        replay = learning
    return Placement(inference, learning, replay if prioritized else None, layout.bitstream)


def choose_rollouts(
    layout: LayoutConfig, agent: Agent, placement: Placement, simulator: SimulatorDevice | None
) -> tuple[RolloutRoute, str]:
    """Return how an inline torch simulator's steps reach the learner, and a line that says so."""
    device = simulator.name if simulator else ""
    if not simulator:
        cause = "the environment is not a batched torch simulator that is inline in the actors"
    elif not (cause := _why_through_host(layout, agent)) and placement.inference != device:
        cause = f"the simulator is on {device}, and inference on {placement.inference}"
    if cause and layout.rollouts == "device":
        raise DeviceError(f"layout.rollouts=device cannot be, since {cause}. Leave that out.")
    if not simulator or (device == "cpu" and layout.rollouts != "device"):
        return "host", ""
    if cause:
        return "host", f"every step goes through the host, since {cause}"
    is_plain = isinstance(agent, OnPolicy) and type(agent).learner is OnPolicy.learner
    if not is_plain or getattr(agent, "whole_episodes", False):
        cause = f"{type(agent).__name__} keeps them there"
    elif placement.learning != device:
        cause = f"learning is on {placement.learning}"
    elif not simulator.can_share():
        cause = "CUDA cannot pass memory from the actor to the rank here"
    else:
        return "shared", f"observations, actions and rollouts stay on {device}"
    return "downloaded", f"steps stay on {device}; whole rollouts go to the host, since {cause}"


def _why_through_host(layout: LayoutConfig, agent: Agent) -> str:
    if layout.rollouts == "host":
        return "layout.rollouts is host"
    if layout.bind or layout.bitstream:
        return f"layout.{'bind' if layout.bind else 'bitstream'} is set"
    if agent.config.searches or not (isinstance(agent, NeuralAgent) and agent.has_plain_policy):
        return f"{type(agent).__name__} has a policy of its own, which takes arrays"
    return ""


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
