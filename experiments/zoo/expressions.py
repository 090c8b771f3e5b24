"""Reads the Python expressions in a Zoo file as data, without evaluating them."""

import ast
from typing import Any

from rollcast.runtime.errors import RollcastError

_MAX_CHARACTERS = 4000


def read_mapping(name: str, value: Any) -> dict[str, Any]:
    """Return a mapping that is given in YAML, or as the text of `dict(...)` or `{...}`."""
    if isinstance(value, str) and len(value) <= _MAX_CHARACTERS:
        try:
            value = _as_data(ast.parse(value.replace("\xa0", " ").strip(), mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            value = None
    if not isinstance(value, dict):
        raise RollcastError(
            f"{name} must be a dict(...) of up to {_MAX_CHARACTERS:,} characters. Check its "
            "brackets and quotes."
        )
    return {str(key): inner for key, inner in value.items()}


def _as_data(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _as_data(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return {
                key and str(_as_data(key)): _as_data(x) for key, x in zip(keys, values, strict=True)
            }
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_as_data, items))
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)  # such as `nn.ReLU`
