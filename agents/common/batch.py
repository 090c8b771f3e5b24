"""The tensors that an agent's methods are given."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from rollcast.agents.common.observation import context_of, with_context_of
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from torch.nn import Module

Networks: TypeAlias = "dict[str, Module]"
"""An agent's modules, by name."""


class Info(dict):
    """The numbers from the steps' `info`, by key."""

    def __missing__(self, key: str) -> NoReturn:
        raise RollcastError(f"The batch has no info[{key!r}]. Add that key to agent.info_keys.")


class Batch:
    """A batch of steps, whose attributes are tensors. Each is read when it is first used."""

    def __init__(self, readers: dict[str, Callable[[], Any]], **tensors: Any) -> None:
        self._readers = readers
        vars(self).update(tensors)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._readers:
            known = sorted(key for key in {*self._readers, *vars(self)} if key[0] != "_")
            raise AttributeError(f"The batch has no {name!r}. It has {', '.join(known)}.")
        value = self._readers[name]()
        setattr(self, name, value)
        return value

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __contains__(self, name: str) -> bool:
        return name in self._readers or name in vars(self)

    def replace(self, **tensors: Any) -> "Batch":
        """Return a copy with these tensors changed or added.

        A new observation keeps the old one's action mask, action features and recurrent state.
        """
        for name in tensors.keys() & {"observation", "next_observation"}:
            tensors[name] = with_context_of(getattr(self, name), tensors[name])
        kept = {name: value for name, value in vars(self).items() if name != "_readers"}
        return Batch(self._readers, **kept | tensors)

    def forget_encodings(self) -> None:
        """Drop the encoders' outputs that the observations hold, since the weights will change."""
        for name in ("observation", "next_observation"):
            if context := context_of(vars(self).get(name)):
                context.encoded.clear()


def check_shape(agent: Any, what: str, tensor: Any, shape: Sequence[int]) -> None:
    """Raise unless a result of the agent's own code has this shape. A wrong one would broadcast."""
    found = getattr(tensor, "shape", None)
    if found is None or not hasattr(tensor, "detach") or tuple(found) != tuple(shape):
        given = f"a {type(tensor).__name__}" + ("" if found is None else f" of shape {list(found)}")
        raise RollcastError(
            f"{type(agent).__name__}'s {what} gave {given}. It must be a tensor of "
            f"shape {list(shape)}."
        )
