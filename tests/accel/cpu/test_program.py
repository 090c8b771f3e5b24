"""How a program's threads share its tasks, and a plain network's `Model` on a large batch."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rollcast.accel.cpu.model import CpuModel
from rollcast.accel.cpu.programs.kernel import Block, Integers, Kernel
from rollcast.accel.cpu.programs.program import Program, split_rows
from rollcast.accel.devices import load_backend
from rollcast.accel.network import Dense, Encoder, Head, Network, initial_parameters

UPDATES = 12
ROWS = 3000
BATCH = 1100  # so each epoch is three updates, and the last is short


@Kernel
def count_visits(block: Block, visits: Integers, amount: int) -> None:
    for row in range(block.rows):
        visits[block.position + row] += amount


class NeverRuns:
    """A pool whose threads get no core."""

    def submit(self, *_):
        pass


def counting_program(pool, visits, period=1):
    program = Program(pool, 4)
    program.work = 10**9  # enough for every thread, and for a return to Python now and then
    program.add_phase(split_rows(BATCH, 32, ROWS), [count_visits(visits, 1)])
    program.add_phase(split_rows(BATCH, 32, ROWS), [count_visits(visits, 10)], period=period)
    return program


@pytest.mark.parametrize("has_threads", [True, False])
def test_each_row_is_visited_once_whichever_threads_turn_up(has_threads):
    visits = np.zeros(UPDATES // 3 * ROWS + 1, np.int64)
    with ThreadPoolExecutor(3) as pool:
        program = counting_program(pool if has_threads else NeverRuns(), visits, period=3)
        for _ in range(50):
            program.run(UPDATES, earlier_updates=1)
    epoch = np.repeat([1, 11, 1], [BATCH, BATCH, ROWS - 2 * BATCH])
    np.testing.assert_array_equal(visits, 50 * np.append(np.tile(epoch, UPDATES // 3), 0))


def test_bursts_are_right_whether_threads_are_awake_asleep_or_taken_over():
    visits = np.zeros((2, UPDATES // 3 * ROWS), np.int64)
    expected = np.zeros_like(visits)
    rng = np.random.default_rng(0)
    with ThreadPoolExecutor(3) as pool:
        programs = [counting_program(pool, own, period=3) for own in visits]
        for which, epochs, earlier, pause in rng.integers([2, 2, 6, 8], size=(60, 4)).tolist():
            amounts = [11 if (earlier + update + 1) % 3 == 0 else 1 for update in range(3)]
            epoch = np.repeat(amounts, [BATCH, BATCH, ROWS - 2 * BATCH])
            for _ in range(3):
                programs[which].run(3 * (epochs + 1), earlier)
                expected[which, : (epochs + 1) * ROWS] += np.tile(epoch, epochs + 1)
                np.testing.assert_array_equal(visits, expected)
                time.sleep(0 if pause else 0.01)


def test_an_interrupted_burst_stops_its_threads_between_two_phases():
    visits = np.zeros(UPDATES // 3 * ROWS, np.int64)

    def interrupt(update):
        if update == 2:
            raise KeyboardInterrupt

    with ThreadPoolExecutor(3) as pool:  # it would wait for ever for a thread that still spun
        program = counting_program(pool, visits)
        program.add_host_step(interrupt)
        with pytest.raises(KeyboardInterrupt):
            program.run(UPDATES)
    np.testing.assert_array_equal(visits, 11 * (np.arange(len(visits)) < ROWS))


def test_an_argument_of_the_wrong_type_is_refused():
    with pytest.raises(TypeError, match="count_visits takes"):
        count_visits(np.zeros(3, np.int32), 1)


def test_several_tapes_are_each_good_for_several_backward_passes():
    heads = Head((Dense(19, "tanh"), Dense(6)), constants=2), Head((Dense(9, "relu"), Dense(1)))
    network = Network((Encoder((3,)), Encoder((2,))), heads)
    rng = np.random.default_rng(0)
    parameters = initial_parameters(network, rng) + np.float32(0.1)
    model = load_backend(threads=2).model(network, parameters)
    reference = CpuModel(network, parameters)

    def normal(*widths):
        return [rng.standard_normal((601, width), np.float32) for width in widths]

    model.forward(normal(3, 2))  # its buffers are used again
    batches = [normal(3, 2) for _ in range(3)]
    results = [model.forward(inputs) for inputs in batches]
    for inputs, (outputs, tape) in 2 * list(zip(batches, results, strict=True)):
        expected, expected_tape = reference.forward(inputs)
        d_outputs = normal(8, 1)
        gradient, d_inputs = model.backward(tape, d_outputs, to_inputs=True)
        wanted, wanted_inputs = reference.backward(expected_tape, d_outputs, to_inputs=True)
        pairs = [*outputs, gradient, *d_inputs], [*expected, wanted, *wanted_inputs]
        for ours, theirs in zip(*pairs, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
