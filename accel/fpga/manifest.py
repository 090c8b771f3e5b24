"""A binary's manifest: the network that its kernel computes, and the layout of its arguments."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, ValidationError, model_validator

from rollcast.accel.backend import DeviceError
from rollcast.accel.graph.dense import Activation, DenseHeads, dense_heads
from rollcast.accel.graph.ir import Graph
from rollcast.runtime.config import OneOrMore, Section, broken_rule
from rollcast.runtime.files import check_format

FORMAT = 1
SUFFIX = ".manifest.json"
_PORT_LAYOUTS = ("env,feature", "feature,env")
_WEIGHT_LAYOUTS = ("input,unit", "unit,input")


class Layer(Section):
    units: PositiveInt
    activation: Activation = "linear"
    bias: bool = True

    def __str__(self) -> str:
        return f"{self.units} {self.activation}{'' if self.bias else ' unbiased'}"


class Argument(Section):
    """One of the kernel's buffers."""

    name: str
    holds: OneOrMore[str] = Field(min_length=1)
    """The buffer's contents: `observations`, `outputs`, or tensors' names in their stored order."""
    layout: Literal["env,feature", "feature,env", "input,unit", "unit,input"]
    """The buffer's two axes, the outer one first."""
    blocks: PositiveInt = 1
    """The number of equal blocks that a weight's units are split into, stored one after another."""

    @property
    def order(self) -> Literal["C", "F"]:
        return "C" if self.layout in ("env,feature", "input,unit") else "F"

    def arrange(self, tensor: np.ndarray) -> np.ndarray:
        """Flatten a weight or a bias into this argument's layout."""
        blocks = np.split(tensor, self.blocks, axis=-1)
        return np.concatenate([block.ravel(self.order) for block in blocks])


class Manifest(Section):
    """The contents of a `.manifest.json` file. docs/fpga.md describes its keys."""

    format: int = FORMAT
    kernel: str = "top"
    batch: int = Field(ge=1, le=65536)
    inputs: PositiveInt
    heads: list[list[Layer]] = Field(min_length=1)
    arguments: list[Argument]

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        held = [name for argument in self.arguments for name in argument.holds]
        names = [argument.name for argument in self.arguments]
        if len(set(held)) < len(held) or len(set(names)) < len(names) or not all(self.heads):
            raise ValueError("nothing may be named or held twice, and each head needs a layer")
        for port in ("observations", "outputs"):
            if not any(a.holds == [port] and a.layout in _PORT_LAYOUTS for a in self.arguments):
                raise ValueError(
                    f"an argument must hold {port} alone, as {' or '.join(_PORT_LAYOUTS)}"
                )
        for argument in self.weights:
            if unknown := set(argument.holds) - set(self._shapes):
                raise ValueError(
                    f"there is no {unknown.pop()}; choose from {', '.join(self._shapes)}"
                )
            uneven = any(self._shapes[name][-1] % argument.blocks for name in argument.holds)
            if uneven or argument.layout not in _WEIGHT_LAYOUTS:
                raise ValueError(
                    f"{argument.name} must be {' or '.join(_WEIGHT_LAYOUTS)}, "
                    "in blocks that divide its units"
                )
        return self

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for number, head in enumerate(self.heads):
            for index, layer in enumerate(head):
                weight = head[index - 1].units if index else self.inputs, layer.units
                names = tensor_names(number, index, layer.bias)
                shapes.update(zip(names, [weight, weight[1:]], strict=False))
        return shapes

    @property
    def weights(self) -> list[Argument]:
        return [a for a in self.arguments if a.holds not in (["observations"], ["outputs"])]

    @property
    def compiled_in(self) -> list[str]:
        """The tensors that no argument holds, and that training therefore cannot change."""
        return [name for name in self._shapes if not any(name in a.holds for a in self.weights)]

    def port(self, holds: str) -> Argument:
        """Return the argument that holds `observations` or `outputs`."""
        return next(argument for argument in self.arguments if argument.holds == [holds])

    def size_of(self, argument: Argument) -> int:
        """Return the number of floats in an argument's buffer."""
        widths = {
            "observations": self.inputs,
            "outputs": sum(head[-1].units for head in self.heads),
        }
        shapes = self._shapes | {name: (self.batch, width) for name, width in widths.items()}
        return sum(math.prod(shapes[name]) for name in argument.holds)

    def check_fits(self, graph: Graph | None, binary: Path, batched: bool = False) -> DenseHeads:
        """Return an acting graph's heads. Raise DeviceError unless the kernel computes them."""
        dense = heads_for_kernel(graph, batched)
        policy = layers_of(dense)
        if policy != (self.inputs, self.heads):
            raise DeviceError(
                f"{binary} does not fit the policy.\n"
                f"  It computes {describe(self.inputs, self.heads)}\n"
                f"  and the policy is {describe(*policy)}\nGenerate a kernel for this policy with "
                f"`rollcast fpga generate --run RUN`, or train with {self.agent_settings}"
            )
        return dense

    @property
    def agent_settings(self) -> str:
        """The overrides that give an agent this network."""
        *hidden, last = self.heads[0]
        settings = [f"'agent.hidden=[{','.join(str(layer.units) for layer in hidden)}]'"]
        settings += [f"agent.activation={layer.activation}" for layer in hidden[:1]]
        dueling = str(len(self.heads) > 1).lower()
        settings.append(f"agent.bias={str(last.bias).lower()}")
        return f"{' '.join(settings)} (and for DQN, agent.dueling={dueling})"


def tensor_names(head: int, layer: int, has_bias: bool) -> list[str]:
    """Return what a manifest calls a layer's weight and, if it has one, its bias."""
    return [f"head.{head}.dense.{layer}.{kind}" for kind in ("weight", "bias")[: 1 + has_bias]]


def heads_for_kernel(graph: Graph | None, batched: bool = False) -> DenseHeads:
    """Return an acting graph's dense heads. Raise DeviceError for any other policy."""
    if not graph or not (dense := dense_heads(graph, batched)):
        raise DeviceError(
            "An FPGA kernel runs dense layers on one vector, with tanh or ReLU between them. This "
            "policy has images, recurrence, action features, other layers or code of its own. "
            "Leave the bitstream out."
        )
    return dense


def layers_of(dense: DenseHeads) -> tuple[int, list[list[Layer]]]:
    """Return the width of the heads' input, and their layers as a manifest has them."""
    return dense.width, [
        [Layer(units=x.units, activation=x.activation, bias=x.bias) for x in head]
        for head in dense.heads
    ]


def describe(inputs: int, heads: list[list[Layer]]) -> str:
    """Describe a policy's layers for a message, as in `4 > 64 tanh > 2 linear`."""
    return " and ".join(" > ".join(map(str, [inputs, *head])) for head in heads)


def read_manifest(binary: Path) -> Manifest:
    """Read a binary's manifest: for `a.hw.xclbin`, `a.hw.manifest.json` or `a.manifest.json`."""
    if not binary.is_file():
        raise DeviceError(f"There is no bitstream {binary}. Check layout.bitstream.")
    paths = [binary.with_name(stem + SUFFIX) for stem in (binary.stem, binary.name.split(".")[0])]
    path = next((path for path in paths if path.is_file()), paths[-1])
    try:
        document = json.loads(path.read_bytes())
        check_format(path, document, FORMAT)
        return Manifest.model_validate(document)
    except OSError as error:
        raise DeviceError(
            f"Cannot read the manifest {path}: {error.strerror}. Copy the one that `rollcast fpga "
            "generate` wrote, or write one for this binary."
        ) from None
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, e['loc']))} {broken_rule(e)}".strip() for e in error.errors()
        )
        raise DeviceError(f"Put the manifest {path} right: {'; '.join(problems)}") from None
    except ValueError as error:
        raise DeviceError(f"The manifest {path} is not JSON. Put this right: {error}") from None
