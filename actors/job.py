"""The settings that a rank sends to an actor when it joins."""

from typing import Any

from rollcast.runtime.config import Section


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
    """Whether the agent's acting comes with the weights, so that none of its code is needed."""
    recovery_steps: int = 0
    tasks: list[int | str] = []
    tracing: bool = False
    server_log: str = ""
    """The path of the env server's log, if the run started that server."""
