"""Makes, serves and steps groups of environments. Nothing here imports torch."""

from typing import TYPE_CHECKING

from rollcast.runtime.imports import lazy_attributes

if TYPE_CHECKING:
    from rollcast.envserver.client.remote_env import RemoteVectorEnv
    from rollcast.envserver.client.single_env import RemoteEnv
    from rollcast.envserver.compiled.env import CompiledEnv

__all__ = ["CompiledEnv", "RemoteEnv", "RemoteVectorEnv"]
__getattr__ = lazy_attributes(
    CompiledEnv="rollcast.envserver.compiled.env",
    RemoteEnv="rollcast.envserver.client.single_env",
    RemoteVectorEnv="rollcast.envserver.client.remote_env",
)
