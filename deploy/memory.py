"""Refuses a run that cannot fit in a message or in this machine's memory, before it is made.

Apart from the replay buffer's, the estimates are lower bounds, so no run that would fit is refused.
"""

from collections.abc import Iterator

from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import Agent
from rollcast.agents.common.settings import MAX_POLICY_PARAMETERS, OffPolicyConfig
from rollcast.agents.teams.agent import TeamsAgent
from rollcast.deploy.layout import EnvPartition
from rollcast.proto.codec import MAX_ARRAY_BYTES
from rollcast.proto.spaces import leaf_bytes
from rollcast.runtime.errors import RollcastError

_USABLE_MEMORY = 0.9
_BYTES_PER_PARAMETER = 16
"""The memory of a parameter: a float32 each for it, its gradient, the optimiser and an actor."""
_SMALLER_NETWORK = "Lower agent.hidden, or agent.recurrent_size if it is recurrent."


def check_memory(agent: Agent, partition: EnvPartition, local_ranks: int, available: int) -> None:
    """Raise if the run is too large. `local_ranks` of its ranks share `available` bytes here."""
    _check_messages(agent, partition)
    for what, needed, fix in _needs(agent, partition, local_ranks, available):
        if needed > _USABLE_MEMORY * available:
            raise RollcastError(
                f"{what} needs {needed / 1e9:,.1f} GB on this machine, which has "
                f"{available / 1e9:,.1f} GB available. {fix}"
            )


def _check_messages(agent: Agent, partition: EnvPartition) -> None:
    if (parameters := _policy_size(agent)) > MAX_POLICY_PARAMETERS:
        raise RollcastError(
            f"The policy would have {parameters:,} parameters, and the limit is "
            f"{MAX_POLICY_PARAMETERS:,}. {_SMALLER_NETWORK}"
        )
    largest_leaf = max(leaf_bytes(agent.description.observation_leaves))
    largest = partition.group_size * agent.config.unroll * largest_leaf
    if largest > MAX_ARRAY_BYTES:
        raise RollcastError(
            f"A rollout's observations would take {largest:,} bytes, and the limit is "
            f"{MAX_ARRAY_BYTES:,}. Lower agent.unroll or environment.group_size."
        )


def _needs(
    agent: Agent, partition: EnvPartition, local_ranks: int, available: int
) -> Iterator[tuple[str, float, str]]:
    """Yield each large part of the run, its bytes on this machine, and how to shrink it."""
    config = agent.config
    share = local_ranks / partition.ranks
    frame = sum(leaf_bytes(agent.description.observation_leaves))
    yield "The network", local_ranks * _policy_size(agent) * _BYTES_PER_PARAMETER, _SMALLER_NETWORK
    steps = share * partition.count * config.unroll
    yield "A round", steps * frame, "Lower agent.unroll or environment.count."
    if isinstance(config, OffPolicyConfig):
        # Two observations, the hidden layers' outputs, and a reward and an index for each step.
        row = 2 * frame + 4 * sum(config.hidden or ()) + 12 * config.n_step
        yield (
            "A minibatch",
            share * config.minibatch * row,
            "Lower agent.minibatch or agent.n_step.",
        )
    if needed := share * agent.buffer_bytes():
        fits = 0.9 * getattr(config, "buffer_size", 0) * _USABLE_MEMORY * available / needed
        rounded = int(float(f"{fits:.2g}"))
        fix = f"Spread the ranks over more machines, or use agent.buffer_size={rounded}."
        yield "The replay buffer", needed, fix


def _policy_size(agent: Agent) -> int:
    if isinstance(agent, TeamsAgent):
        return max(map(_policy_size, agent.agents.values()))
    return agent.policy_size() if isinstance(agent, NeuralAgent) else 0
