"""Exports a policy as one ONNX graph, from raw observations to greedy actions."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rollcast.accel.torch_network import TorchNetwork
from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.neural import NeuralAgent
from rollcast.agents.common.off_policy import OffPolicy
from rollcast.agents.learning.normalizers import CLIP, ImageCenterer, normalizers_for
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.evaluation.loading import trained_agent
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.spaces import category_counts, space_to_data
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically

FORMAT = 1


def _constant(array: Any, dtype: Any = None) -> torch.Tensor:
    return torch.from_numpy(np.array(array, dtype))


class _Graph(torch.nn.Module):
    """A torch version of `Features` and the agent's policy. A test checks that they agree."""

    def __init__(self, agent: NeuralAgent, weights: NamedArrays) -> None:
        super().__init__()
        self._agent = agent
        self._description = agent.description
        self._network = TorchNetwork(agent.acting_network, torch.device("cpu"))
        self._flat = _constant(weights["parameters"])
        self._normalizers = normalizers_for(agent.features, weights)

    def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        spaces_ = self._description.observation_leaves
        stacked = self._description.stack > 1
        leaves = [x if stacked else x.unsqueeze(1) for x in given[: len(spaces_)]]
        inputs = self._inputs(leaves)
        for index, normalizer in self._normalizers.items():
            if isinstance(normalizer, ImageCenterer):
                half = _constant(normalizer.half, np.float32).view(inputs[index].shape[1:])
                inputs[index] = (inputs[index] / 2).floor() - half
            else:
                centred = inputs[index] - _constant(normalizer.mean)
                inputs[index] = (centred * _constant(normalizer.scale)).clamp(-CLIP, CLIP)
        outputs = self._network(self._flat, [*inputs, *given[len(spaces_) :]])
        action = self._action(outputs[0], leaves)
        return (action, outputs[-1]) if self._agent.acting_network.core else (action,)

    def _inputs(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        features = self._agent.features
        parts = []
        for index, vector in features.vectors:
            x = leaves[index]
            if vector.offsets is not None:
                columns = x.long().unsqueeze(-1).flatten(2) + _constant(vector.offsets)
                x = (columns.unsqueeze(-1) == torch.arange(vector.size)).float().sum(2)
            elif vector.affine:
                x = (x.float() - _constant(vector.affine[0])) * _constant(vector.affine[1])
            parts.append(x.float().flatten(1))
        inputs = [torch.cat(parts, 1)] if parts else []
        for index, shape in features.images.items():
            x = leaves[index].float()
            if x.ndim == 5 and tuple(x.shape[2:]) != shape:
                x = x.permute(0, 1, 4, 2, 3)
            inputs.append(x.flatten(1, -3))
        return inputs + (
            []
            if features.action_features_leaf is None
            else [leaves[features.action_features_leaf][:, -1].float()]
        )

    def _action(self, outputs: torch.Tensor, leaves: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the greedy action. A dueling network's value cannot change it, so is left out."""
        space: Any = self._description.action_space
        if isinstance(space, spaces.Box):
            low, high = (_constant(x.ravel(), np.float32) for x in (space.low, space.high))
            action = outputs[:, : low.numel()]
            if isinstance(self._agent, OffPolicy):
                action = (high / 2 + low / 2) + (high / 2 - low / 2) * action.tanh()
            action = action.maximum(low).minimum(high)
        elif isinstance(space, spaces.MultiBinary):
            action = outputs > 0
        else:
            counts = category_counts(space).tolist()
            mask = self._agent.features.mask_leaf
            scores = list(outputs.split(counts, 1))
            for n, flags in enumerate(
                () if mask is None else leaves[mask][:, -1].flatten(1).float().split(counts, 1)
            ):
                forbidden = (flags == 0) & (flags.abs().sum(1, keepdim=True) > 0)
                scores[n] = scores[n].masked_fill(forbidden, -1e30)
            action = torch.stack([x.argmax(1) for x in scores], 1) + _constant(
                np.ravel(space.start), np.int64
            )
        return action.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))


def export(
    run: RunFolder, settings: Settings, which: str | None, file: Path
) -> dict[str, list[str]]:
    """Write the graph to `file`, and return the names of its inputs and outputs."""
    if not importlib.util.find_spec("onnxscript"):
        raise RollcastError("Exporting needs `pip install onnx onnxscript`.")
    config = for_test(run, settings)
    checkpoint = run.checkpoint(which)
    agent = trained_agent(config, checkpoint)[0]
    description = checkpoint.description
    if not isinstance(agent, NeuralAgent):
        raise RollcastError(f"{config.agent.name} has no network to export. Use load_policy.")
    names = [
        *_input_names("observation", description.observation_space),
        *["action_mask"] * description.masked,
    ]
    lead = (2, description.stack) if description.stack > 1 else (2,)
    example = [_constant(np.zeros(lead + x.shape, x.dtype)) for x in description.observation_leaves]
    outputs = ["action"]
    if core := agent.acting_network.core:
        example += [torch.zeros(2, core.state_size), torch.zeros(2, dtype=torch.bool)]
        names = [*names, "state", "episode_start"]
        outputs = [*outputs, "next_state"]
    model = _trace(_Graph(agent, checkpoint.weights), example, names, outputs)
    recipe = config.environment_settings("python")
    recorded = {
        "format": FORMAT,
        "agent": config.agent.name,
        "steps": checkpoint.counters.steps,
        "environment": recipe | {"id": recipe["id"] or description.name},
        "observation_space": space_to_data(description.observation_space),
        "action_space": space_to_data(description.action_space),
        "stack": description.stack,
    }
    for key, value in recorded.items():
        model.metadata_props.add(key=f"rollcast.{key}", value=json.dumps(value, default=str))
    try:
        write_atomically(file, model.SerializeToString())
    except OSError as error:
        raise RollcastError(f"Cannot write {file}: {error.strerror}. Give another path.") from None
    return {"inputs": names, "outputs": outputs}


def _trace(
    graph: _Graph, example: list[torch.Tensor], inputs: list[str], outputs: list[str]
) -> Any:
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                graph.eval(),
                tuple(example),
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RollcastError(
            f"torch cannot export this network: {error.__cause__}\nIn a module of your own, take "
            "the batch's size from x.shape[0], and do not branch on values."
        ) from None
    model = program.model_proto
    for node in model.graph.node:  # these hold stack traces, and so the paths of this machine
        del node.metadata_props[:]
    return model


def _input_names(name: str, space: spaces.Space) -> Iterator[str]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _input_names(f"{name}.{key}", part)
    else:
        yield name
