"""Hosts groups of environments, and is their client. Never imports torch."""

from typing import TYPE_CHECKING

from rollcast.runtime.imports import on_first_use

if TYPE_CHECKING:
    from rollcast.envserver.client.remote_env import RemoteEnv, RemoteVectorEnv

__all__ = ["RemoteEnv", "RemoteVectorEnv"]
__getattr__ = on_first_use(**dict.fromkeys(__all__, "rollcast.envserver.client.remote_env"))
