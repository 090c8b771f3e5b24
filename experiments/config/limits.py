"""Refuses settings that are short to write, but would take hours or all the memory to read."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import yaml

from rollcast.runtime.errors import RollcastError

MAX_DEPTH = 32
"""How deeply lists, mappings and `${key}` references may be nested."""
MAX_VALUES = 70_000
"""How many values aliases and references may add to those that are written out."""

_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
"""An unescaped `${key}`. Leading dots make the key relative."""
_Path = tuple[str, ...]
_Node = TypeVar("_Node", bound=Hashable)


def check_override(text: str) -> None:
    """Raise if a `key=value` text nests its brackets too deeply to parse."""
    depths = accumulate((character in "[{(") - (character in "]})") for character in text)
    if max(depths, default=0) > MAX_DEPTH:
        raise RollcastError(
            f"{text.partition('=')[0]:.80} has brackets more than {MAX_DEPTH} deep. Use fewer."
        )


def checked_yaml(file: Path, text: str | bytes) -> yaml.Node | None:
    """Parse a document, and raise if it is too large with its aliases written out.

    Bad YAML raises YAMLError.
    """

    def children(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return [part for pair in node.value for part in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    if root and (node := _first_too_large(root, children)):
        raise RollcastError(
            f"{file}, line {node.start_mark.line + 1}: with its aliases written out, this has over "
            f"{MAX_VALUES:,} values or is more than {MAX_DEPTH} deep. Use fewer aliases or levels."
        )
    return root


def load_yaml(file: Path, text: str | bytes) -> Any:
    """Return a checked document's values. It is parsed once, which is most of the time taken."""
    root = checked_yaml(file, text)
    return root and yaml.constructor.SafeConstructor().construct_document(root)


def check_references(data: Any) -> None:
    """Raise if nested settings are too large with each `${key}` written out."""
    values = dict(_walk(data, ()))

    def children(path: _Path) -> Iterator[_Path]:
        value = values.get(path)
        yield from ((*path, key) for key, _ in _items(value))
        for dots, key in _REFERENCE.findall(value) if isinstance(value, str) else ():
            start = path[: -len(dots)] if dots else ()
            yield *start, *re.findall(r"[\w-]+", key)

    root: _Path = ()
    if (path := _first_too_large(root, children)) is not None:
        raise RollcastError(
            f"{'.'.join(path) or 'The configuration'} refers to itself, or with each ${{key}} "
            f"written out has over {MAX_VALUES:,} values or is more than {MAX_DEPTH} deep. Use "
            "fewer references or levels."
        )


def check_integers(data: Any) -> None:
    """Raise if a setting is an integer too large to be sent to the run's other processes."""
    for path, value in _walk(data, ()):
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise RollcastError(f"{'.'.join(path)} does not fit in 64 bits. Make it smaller.")


def _first_too_large(root: _Node, children: Callable[[_Node], Iterable[_Node]]) -> _Node | None:
    """Return a node that expands past a limit, if any does. Shared nodes are measured once."""
    sizes: dict[_Node, int] = {}

    def visit(node: _Node, depth: int) -> _Node | None:
        if depth > MAX_DEPTH:
            return node
        size = 1
        for child in children(node):
            if child not in sizes and (culprit := visit(child, depth + 1)) is not None:
                return culprit
            size += sizes[child]
        sizes[node] = size
        return node if size > len(sizes) + MAX_VALUES else None

    return visit(root, 0)


def _walk(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    yield path, value
    for key, inner in _items(value):
        yield from _walk(inner, (*path, key))


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(str(key), inner) for key, inner in value.items()]
    return [(str(n), inner) for n, inner in enumerate(value)] if isinstance(value, list) else []
