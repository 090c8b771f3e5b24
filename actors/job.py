"""What an actor is told when it joins a rank: plain settings."""

from typing import Any

from rollcast.runtime.config import Section


class Job(Section):
    run: str
    seed: int
    agent: dict[str, Any]
    description: dict[str, Any]
    count: int
    group_size: int
    servers: list[str]
    """The server of each group in the run. It is empty when environments are inline."""
    connect_timeout_s: float
    step_timeout_s: float
    tasks: list[int | str] = []
    tracing: bool = False
    server_log: str = ""
    """Where the server's output is, if the run started it."""
