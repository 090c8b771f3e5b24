"""Exports a policy as C99 and a header, from the graph that `predict` runs."""

import json
import re
import zlib
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from rollcast.accel.devices import load_backend
from rollcast.accel.graph import build
from rollcast.accel.graph.constants import with_constants
from rollcast.accel.graph.ir import View, Write, rewrite
from rollcast.accel.graph.recorder import Obstacle
from rollcast.accel.portable.plain_c import PlainC, member
from rollcast.agents.acting.policies import RecordedStep
from rollcast.agents.acting.recording import Acting
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import NamedArrays
from rollcast.experiments.evaluation.export_names import distinct, input_type, leaf_names
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically, writing

_MARK = b"/* Written by rollcast export"
_TEMPLATES = Path(__file__).with_name("templates")


def write_c(
    agent: NeuralAgent, weights: NamedArrays, origin: dict[str, Any], file: Path
) -> tuple[list[str], list[str]]:
    """Write `file` and its header. Return the members of the context to fill in, and to read."""
    header = file.with_suffix(".h")
    _check_paths(file, header)
    step = Acting(agent).record(agent, "greedy")
    if isinstance(step, Obstacle):
        raise RollcastError(f"This policy cannot be written as C: {step}, or export it as ONNX.")
    inputs, outputs = leaf_names(agent.policy_features.description)
    names = distinct([_identifier(label) for label in inputs + outputs])
    places, fields = _leaf_members(agent, step, names, inputs + outputs)
    memory = [key for key in step.inputs if key == "age" or key.startswith("memory.")]
    for key in memory:
        places[key], declaration = member(key.removeprefix("memory."), *step.inputs[key])
        places[f"next_{key}"] = places[key]
        fields.append(declaration)
    graph = tuple(write for write in step.graph if write.target.node.attribute in places)
    fixed: NamedArrays = {"place": np.ones(1, np.float32), "key": np.zeros(1, np.int64)}
    graph = with_constants(graph, weights | fixed, load_backend())
    graph = rewrite(graph, lambda node, _: places[node.attribute] if node.op == "input" else None)
    code = PlainC()
    compute, store = code.statements((*graph, _filled(places["age"], 1)))
    parts = {
        "compute": compute,
        "store": store,
        "reset": code.copies(tuple(_filled(places[key], 0) for key in memory)),
        "tables": "\n".join(code.tables()),
        "inputs": "\n  ".join(fields[: len(inputs)]),
        "outputs": "\n  ".join(fields[len(inputs) : len(names)]),
        "memory": "\n  ".join(fields[len(names) :]),
        "scratch": code.scratch(),
    }
    prefix = _identifier(file.stem)
    parts |= {
        "layout": f"{zlib.crc32(repr((fields, parts['scratch'])).encode()):#x}",
        "name": prefix if prefix[:1].isalpha() else f"policy_{prefix}".rstrip("_"),
        "header": header.name,
        "origin": _as_comment(origin),
    }
    for path in header, file:
        template = Template((_TEMPLATES / f"policy{path.suffix.lower()}").read_text())
        write_atomically(path, template.substitute(parts).encode())
    return names[: len(inputs)], names[len(inputs) :]


def _leaf_members(
    agent: NeuralAgent, step: RecordedStep, names: list[str], labels: list[str]
) -> tuple[dict[str, View], list[str]]:
    """Return the C struct's member for each observation and action, and their declarations."""
    stack = agent.description.stack
    keys = [f"observation.{n}" for n in agent.policy_leaves]
    keys += [key for key in step.outputs if key.startswith("action.")]
    limits = {f"observation.{one.length}": one.size for one in agent.description.sets}
    places: dict[str, View] = {}
    fields = []
    for key, name, label in zip(keys, names, labels, strict=True):
        shape, dtype = (step.inputs | step.outputs)[key]
        is_input = key in step.inputs
        is_mask = label == "action_mask"
        shape = shape[1:] if is_mask or (is_input and stack == 1) else shape
        place, declaration = member(name, shape, input_type(agent, dtype) if is_input else dtype)
        if is_mask:  # as in `predict`, the latest stands for the whole stack
            place = build.cast(place, "bool").insert(0, stack)
        place = build.checked(place, limits[key] + 1) if key in limits else place
        places[key] = build.cast(place, dtype)
        fields.append(f"{declaration} /* {_as_comment(label)}, shape {list(shape)} */")
    return places, fields


def _check_paths(file: Path, header: Path) -> None:
    if not file.name.isprintable() or re.search(r'["\\]|\?\?', file.name):
        raise RollcastError(f"C cannot #include {header.name!r}. Give the file a plainer name.")
    for path in file, header:
        with writing(path):
            text = path.read_bytes() if path.exists() else b""
        if text and _MARK not in text[:80]:
            raise RollcastError(
                f"{path} is not from an earlier export, and would be replaced. Move it, or give "
                "the policy another name."
            )


def _filled(place: View, number: int) -> Write:
    return Write(place, build.const(number, place.dtype, place.shape))


def _identifier(text: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def _as_comment(value: Any) -> str:
    """Return one line of ASCII JSON, which can neither end a comment nor hold a trigraph."""
    return json.dumps(value, default=str).replace("*", r"\u002a").replace("?", r"\u003f")
