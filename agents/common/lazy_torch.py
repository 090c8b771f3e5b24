"""torch, imported on first use. It takes seconds to load, and the default runs never need it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rollcast.agents.common import distributions
    from rollcast.agents.networks import modules
else:

    class _LazyModule:
        def __init__(self, name: str) -> None:
            self.__name = name

        def __getattr__(self, attribute: str) -> Any:
            if attribute.startswith("__"):  # tools that inspect a module's names must not load it
                raise AttributeError(attribute)
            return getattr(importlib.import_module(self.__name), attribute)

    torch = _LazyModule("torch")
    distributions = _LazyModule("rollcast.agents.common.distributions")
    modules = _LazyModule("rollcast.agents.networks.modules")
    Tensor = Any

__all__ = ["Tensor", "distributions", "modules", "torch"]
