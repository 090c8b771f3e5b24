"""Makes, serves and steps groups of environments. Nothing here imports torch."""

from typing import TYPE_CHECKING

from rollcast.runtime.imports import lazy_attributes

if TYPE_CHECKING:
    from rollcast.envserver.client.remote_env import RemoteEnv, RemoteVectorEnv

__all__ = ["RemoteEnv", "RemoteVectorEnv"]
__getattr__ = lazy_attributes(**dict.fromkeys(__all__, "rollcast.envserver.client.remote_env"))
