"""Makes, serves and steps groups of environments. Nothing here imports torch."""

from typing import TYPE_CHECKING

from rollcast.runtime.imports import lazy_attributes

if TYPE_CHECKING:
    from rollcast.envserver.client.remote_env import RemoteVectorEnv
    from rollcast.envserver.client.single_env import RemoteEnv
    from rollcast.envserver.compiled.env import CompiledEnv
    from rollcast.envserver.models.model import Outcome

__all__ = ["CompiledEnv", "Outcome", "RemoteEnv", "RemoteVectorEnv"]
__getattr__ = lazy_attributes(
    CompiledEnv="rollcast.envserver.compiled.env",
    Outcome="rollcast.envserver.models.model",
    RemoteEnv="rollcast.envserver.client.single_env",
    RemoteVectorEnv="rollcast.envserver.client.remote_env",
)
