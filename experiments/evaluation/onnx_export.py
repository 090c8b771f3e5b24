"""Exports a policy as one ONNX graph, from raw observations to greedy actions."""

import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rollcast.accel.graph.recorder import without_distribution_checks
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.acting.step import new_module, next_state, state_size, to_action
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.networks.building import copy_into
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.evaluation.loading import one_team, trained_agent
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.spaces import space_to_data
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically
from rollcast.runtime.installation.extras import require

FORMAT = 1


def _constant(array: Any, dtype: Any = None) -> torch.Tensor:
    return torch.from_numpy(np.array(array, dtype))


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
        count = len(description.observation_leaves)
        leaves = [x if description.stack > 1 else x.unsqueeze(1) for x in given[:count]]
        observation = policy.observe(leaves, *given[count:])
        chosen = policy.agent.act(policy.nets, observation)
        greedy = chosen if isinstance(chosen, torch.Tensor) else chosen.mode
        action = to_action(policy.agent, greedy)
        state = next_state(observation)
        return (*action,) if state is None else (*action, state)


def export(
    run: RunFolder, settings: Settings, which: str | None, file: Path, team: str | None = None
) -> dict[str, list[str]]:
    """Write the graph to `file`, and return the names of its inputs and outputs."""
    require("onnx", "Exporting")
    config = for_test(run, settings)
    checkpoint = run.checkpoint(which)
    agent, own = one_team(trained_agent(config, checkpoint)[0], team, "--team NAME")
    description = agent.description
    if not isinstance(agent, NeuralAgent):
        raise RollcastError(f"{config.agent.name} has no network to export. Use load_policy.")
    names = [
        *_leaf_names("observation", description.observation_space),
        *["action_mask"] * description.masked,
    ]
    lead = (2, description.stack) if description.stack > 1 else (2,)
    example = [_constant(np.zeros(lead + x.shape, x.dtype)) for x in description.observation_leaves]
    outputs = list(_leaf_names("action", description.action_space))
    if size := state_size(agent):
        example += [torch.zeros(2, size), torch.zeros(2, dtype=torch.bool)]
        names = [*names, "state", "episode_start"]
        outputs = [*outputs, "next_state"]
    model = _trace(_Graph(agent, own(checkpoint.weights)), example, names, outputs)
    recipe = config.environment_settings("python")
    recorded = {
        "format": FORMAT,
        "agent": agent.config.name,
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


def _leaf_names(name: str, space: spaces.Space) -> Iterator[str]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaf_names(f"{name}.{key}", part)
    else:
        yield name
