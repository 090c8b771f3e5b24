"""Exports a policy as one ONNX graph, from raw observations to greedy actions."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollcast.accel.graph.recorder import without_distribution_checks
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.acting.step import new_module, next_state, state_size, to_action
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.networks.building import copy_into
from rollcast.experiments.evaluation.export_names import distinct, input_type, leaf_names
from rollcast.proto.spaces import space_to_data
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically
from rollcast.runtime.installation.extras import require

FORMAT = 1


class _Graph(torch.nn.Module):
    """The agent's greedy `act`, with the conversion of its result to the environment's space."""

    def __init__(self, agent: NeuralAgent, weights: NamedArrays) -> None:
        super().__init__()
        device = TorchDevice()
        self.policy, tensors = new_module(agent, device)
        copy_into(tensors, weights, device)
        for parameter in self.policy.parameters():  # each is exported by itself
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        policy = self.policy
        description = policy.agent.description
        count = len(policy.agent.policy_leaves)
        leaves = [x if description.stack > 1 else x.unsqueeze(1) for x in given[:count]]
        state, first = given[count:] or (None, None)
        observation = policy.observe(leaves, state, first)
        chosen = policy.agent.act(policy.nets, observation)
        greedy = chosen if isinstance(chosen, torch.Tensor) else chosen.mode
        action = to_action(policy.agent, greedy)
        state = next_state(observation)
        return (*action,) if state is None else (*action, state)


def write_onnx(
    agent: NeuralAgent, weights: NamedArrays, origin: dict[str, Any], file: Path
) -> tuple[list[str], list[str]]:
    """Write the graph to `file`, and return the names of its inputs and outputs."""
    require("onnx", "Exporting")
    description = agent.policy_features.description
    names, outputs = map(distinct, leaf_names(description))
    lead = (2, description.stack) if description.stack > 1 else (2,)
    example = [
        torch.from_numpy(np.zeros(lead + x.shape, input_type(agent, x.dtype.name)))
        for x in description.observation_leaves
    ]
    if size := state_size(agent):
        example += [torch.zeros(2, size), torch.zeros(2, dtype=torch.bool)]
        names = [*names, "state", "episode_start"]
        outputs = [*outputs, "next_state"]
    model = _trace(_Graph(agent, weights), example, names, outputs)
    recorded = {
        "format": FORMAT,
        **origin,
        "observation_space": space_to_data(description.observation_space),
        "action_space": space_to_data(description.action_space),
        "stack": description.stack,
    }
    for key, value in recorded.items():
        model.metadata_props.add(key=f"rollcast.{key}", value=json.dumps(value, default=str))
    write_atomically(file, model.SerializeToString())
    return names, outputs


def _trace(
    graph: _Graph, example: list[torch.Tensor], inputs: list[str], outputs: list[str]
) -> Any:
    for library in ("torch.onnx", "torch.utils.flop_counter", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    try:
        with warnings.catch_warnings(action="ignore"), without_distribution_checks():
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
