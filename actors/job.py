"""The settings that a rank sends to an actor when it joins."""

from typing import Any, Literal

from rollcast.agents.bases.registry import user_modules
from rollcast.runtime.config import Section
from rollcast.runtime.imports import module_of
from rollcast.runtime.imports.sources import digests_of

RolloutRoute = Literal["host", "downloaded", "shared"]
"""How a rollout reaches its rank: collected on the host, or downloaded or shared from a device."""


class Job(Section):
    """All that an actor needs to know about the run. It is plain data, and is sent as such."""

    run: str
    """The id under which the run holds its env servers."""
    seed: int
    agent: dict[str, Any]
    description: dict[str, Any]
    count: int
    """The number of environments in the whole run."""
    group_size: int
    servers: list[str]
    """The server of each group in the run. For an inline group, it is the actor that has it."""
    connect_timeout_s: float
    step_timeout_s: float
    is_recorded: bool = False
    """Whether a recording of the agent's acting comes with the weights, in place of its code."""
    searches: bool = False
    code: dict[str, str] = {}
    """The rank's `agent_code`, unless the acting is recorded."""
    narrow_servers: list[str] = []
    """The servers whose links are slow enough for compression to pay."""
    is_beside_servers: bool = False
    """Whether the actor is on its servers' machine, so that its steps' bytes are not counted."""
    rollouts: RolloutRoute = "host"
    recovery_steps: int = 0
    tasks: list[int | str] = []
    tracing: bool = False
    server_log: str = ""
    """The path of the env server's log, if the run started that server."""


def agent_code(settings: dict[str, Any]) -> dict[str, str]:
    """Return the digests of the user's modules that an agent's settings name, and their imports."""
    return digests_of(module_of(f"{module}:") for module in user_modules(settings).values())
