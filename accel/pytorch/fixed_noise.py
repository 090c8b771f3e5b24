"""Takes the usual randomness out of torch code, so that two devices can be compared on it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class FixedNoise(TorchFunctionMode):
    """In this block, `torch.randn_like` gives a fixed pattern and dropout does nothing."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.randn_like:
            like = args[0]
            return torch.arange(like.numel(), device=like.device).sin().view(like.shape).to(like)
        if func is torch.nn.functional.dropout:
            return args[0]
        return func(*args, **kwargs or {})
