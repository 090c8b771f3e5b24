"""The program of DQN and Ape-X, and its kernels. Matrices are [features, rows]."""

from typing import Any

import numpy as np

from rollcast.accel.cpu.elementwise import clip, f32
from rollcast.accel.cpu.programs.kernel import (
    Block,
    Call,
    Copies,
    Doubles,
    Kernel,
    Matrix,
    Vector,
)
from rollcast.accel.cpu.programs.layers import DenseHead, layer_input
from rollcast.accel.cpu.programs.steps import add_target_average, new_gradient
from rollcast.accel.network import Network
from rollcast.agents.common.interface import Rank
from rollcast.agents.fused.programs.replay_update import ReplayUpdate
from rollcast.agents.fused.synced_optimizer import SyncedOptimizer
from rollcast.agents.learning.replay import Transitions


@Kernel
def _action_values(block: Block, advantage: Matrix, value: Matrix, out: Matrix) -> None:
    """Join a dueling network's outputs. With no rows in `value`, copy `advantage`."""
    for row in range(block.rows):
        shift = f32(0)
        if len(value):
            for action in range(len(out)):
                shift -= advantage[action, row]
            shift = value[0, row] + shift / f32(len(out))
        for action in range(len(out)):
            out[action, row] = advantage[action, row] + shift


@Kernel
def _td_target(
    block: Block, selection: Matrix, values: Matrix, transition: Matrix, target: Vector
) -> None:
    """Bootstrap from the value of the action that `selection` scores highest."""
    for row in range(block.rows):
        best = 0
        for action in range(1, len(values)):
            best = action if selection[action, row] > selection[best, row] else best
        target[row] = transition[0, row] + transition[1, row] * values[best, row]


@Kernel
def _huber_loss(
    block: Block,
    values: Matrix,
    taken: Vector,
    target: Vector,
    weight: Vector,
    delta: float,
    d_advantage: Matrix,
    d_value: Matrix,
    error: Vector,
    totals: Doubles,
) -> None:
    total = f32(0)
    for row in range(block.rows):
        chosen = int(taken[row])
        error[row] = values[chosen, row] - target[row]
        clipped = clip(error[row], -delta, delta)
        total += weight[row] * clipped * (error[row] - clipped / f32(2))
        slope = weight[row] * clipped / f32(block.batch_rows)
        for action in range(len(values)):
            d_advantage[action, row] = -slope / f32(len(values)) if len(d_value) else f32(0)
        d_advantage[chosen, row] += slope
        if len(d_value):
            d_value[0, row] = slope
    totals[0] += total / block.batch_rows


class QUpdate(ReplayUpdate):
    def __init__(
        self,
        agent: Any,
        rank: Rank,
        size: int,
        network: Network,
        optimizer: SyncedOptimizer,
        target: np.ndarray,
    ) -> None:
        super().__init__(agent, rank, size)
        program = self.program
        parameters = optimizer.parameters
        self._optimizer = optimizer
        self._x = layer_input(program, self.split, network.width)
        self._heads = [
            DenseHead(program, self.split, network, index, parameters)
            for index in range(len(network.heads))
        ]
        self._actions = network.heads[0].layers[-1].units
        self._value_rows = slice(len(self._heads) - 1)  # none, unless the network is dueling
        td_target, values, taken, error = map(self.scratch, (1, self._actions, 1, 1))
        gradient = new_gradient(program, self.split, parameters)
        calls = [
            *self._target_calls(target, td_target.part(0)),
            self.gather("inputs", self._x.part(slice(-1))),
            *self._value_calls(parameters, values),
            self.gather("action", taken),
            _huber_loss(
                values,
                taken.part(0),
                td_target.part(0),
                self._transition.part(2),
                program.number("huber_delta"),
                self._heads[0].d_output,
                self._heads[-1].d_output.part(self._value_rows),
                error.part(0),
                program.totals(self.split, "train/loss"),
            ),
            self._keep_errors(error),
            *(call for head in self._heads for call in head.backward(self._x, gradient)),
        ]
        program.add_phase(self.split, calls)
        self.add_step(gradient, optimizer)
        add_target_average(program, target, parameters, 1.0, agent.config.target_every)

    def __call__(
        self, batches: Transitions, weight: np.ndarray, noise: np.ndarray, steps: int
    ) -> dict[str, tuple[float, int]]:
        config = self._agent.config
        lr = config.scheduled("lr", steps)
        updates = self._fill_batches(batches, weight, mask=batches.next_mask)
        count = self._optimizer.count
        totals = self.run(updates, count, config, lr=lr, huber_delta=config.huber_delta)
        return {name: (total, updates) for name, total in totals.items()}

    def _value_calls(self, parameters: np.ndarray, out: Copies) -> list[Call]:
        calls = [call for head in self._heads for call in head.forward(self._x, parameters)]
        value = self._heads[-1].output.part(self._value_rows)
        return [*calls, _action_values(self._heads[0].output, value, out)]

    def _target_calls(self, target_parameters: np.ndarray, out: Copies) -> list[Call]:
        values = self.scratch(self._actions)
        calls = [
            self.gather("transition", self._transition),
            self.gather("next_inputs", self._x.part(slice(-1))),
            *self._value_calls(target_parameters, values),
        ]
        selection = values
        if self._agent.config.double:
            selection = self.scratch(self._actions)
            calls += self._value_calls(self._optimizer.parameters, selection)
        if self._agent.features.mask_leaf is not None:
            calls += self.mask(selection)
        return [*calls, _td_target(selection, values, self._transition, out)]
