"""How a program's threads share its tasks, and how a burst of updates is bound and stopped."""

import time
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from compiling import assert_compiles, backend, record

from rollcast.accel.cpu.backend import CpuBackend
from rollcast.accel.cpu.scheduler import MOST_ARGUMENTS
from rollcast.accel.graph.ir import Node, Write
from rollcast.accel.graph.recorder import call_on_host

ROWS = 100_003


def counting_program(cpu, on_host=None, stop=None):
    """Return a program that adds `amount` to each of its visits, and the visits."""
    named = {"visits": torch.zeros(ROWS, dtype=torch.int64), "amount": torch.tensor(1)}

    def work():
        named["visits"].add_(named["amount"])
        if on_host:
            call_on_host(on_host, named["visits"])

    recorder = record(work, named)
    recorder.undo()
    program = cpu.compile(recorder.graph(), stop)
    program.work = 10**9  # enough for every thread, and for a return to Python now and then
    program.bind({name: x.numpy() for name, x in named.items()})
    assert program.phases[0][0].blocks > 3
    return program, named["visits"].numpy()


@pytest.mark.parametrize("has_threads", [True, False])
def test_each_row_is_visited_once_whichever_threads_turn_up(has_threads, monkeypatch):
    cpu = CpuBackend(4)
    if not has_threads:
        monkeypatch.setattr(cpu._pool, "submit", lambda *_: Future())
    program, visits = counting_program(cpu)
    for _ in range(20):
        cpu.run([program] * 12)
    assert (visits == 240).all()


def test_bursts_are_right_whether_threads_are_awake_or_asleep():
    cpu = backend(3)
    programs, visits = zip(*(counting_program(cpu) for _ in range(2)), strict=True)
    amounts = np.arange(1, 11)
    for program in programs:
        program.bind({"amount": amounts}, by_update=True)
    expected = [0, 0]
    rng = np.random.default_rng(0)
    for first, count, pause in rng.integers([6, 5, 8], size=(60, 3)).tolist():
        picks = rng.integers(2, size=count)
        cpu.run([programs[n] for n in picks], first)
        for update, n in enumerate(picks, first):
            expected[n] += amounts[update]
        assert all((x == total).all() for x, total in zip(visits, expected, strict=True))
        time.sleep(0 if pause else 0.01)


def test_an_interrupt_in_a_call_ends_the_burst_and_the_program_can_run_again():
    def interrupt(visits):
        if visits[0] == 3:
            raise KeyboardInterrupt

    program, visits = counting_program(backend(3), interrupt)
    with pytest.raises(KeyboardInterrupt):
        backend(3).run([program] * 12)
    assert (visits == 3).all()
    backend(3).run([program] * 2)
    assert (visits == 5).all()


def test_a_burst_ends_before_the_update_that_finds_the_stop_flag_set():
    flag = np.zeros(1, bool)
    program, visits = counting_program(backend(2), lambda x: flag.fill(x[0] == 4), "stop")
    program.bind({"stop": flag})
    backend(2).run([program] * 12)
    assert (visits == 4).all()


def test_an_array_that_is_missing_too_short_or_of_the_wrong_type_is_refused():
    x = torch.ones(3)
    program = backend(1).compile(record(lambda: x.mul_(2), {"x": x}).graph())
    with pytest.raises(ValueError, match="Update 0 has no array bound for x"):
        backend(1).run([program])
    with pytest.raises(ValueError, match="float32"):
        program.bind({"x": np.ones(3)})
    program.bind({"x": np.ones((2, 3), np.float32)}, by_update=True)
    with pytest.raises(ValueError, match="Update 2"):
        backend(1).run([program] * 3)


def test_a_sum_of_more_arrays_than_a_call_takes_is_cut_into_parts():
    inputs = [torch.randn(3) for _ in range(MOST_ARGUMENTS + 9)]
    assert_compiles(lambda *terms: (sum(terms), torch.stack(terms)), inputs)


def test_a_call_with_too_many_arguments_is_refused():
    x = Node("input", (), (1,), "float32", "x").whole
    call = Node("call", (x,) * MOST_ARGUMENTS, (1,), "float32", print)
    with pytest.raises(ValueError, match="too many"):
        backend(1).compile((Write(x, call.whole),))


def test_a_product_waits_for_all_of_an_operand():
    def function(a, b):
        c = a.sin() @ b.cos()
        return c @ c.tanh(), b.copy_(a @ b)

    torch.manual_seed(0)
    inputs = [torch.randn(300, 300) / 9, torch.randn(300, 300)]
    assert_compiles(function, inputs, threads=(1, 3, 7), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "tokens"), [(150, 7), (9, 33)])
def test_attention_keeps_to_its_batchs_rows_through_every_reshape(rows, tokens):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(24, 3, 17, 0.0, batch_first=True)
    order = torch.randperm(rows)

    def function(x, *parameters):
        named = dict(zip(dict(layer.named_parameters()), parameters, strict=True))
        return torch.func.functional_call(layer, named, x[order].detach()).mean(1)

    inputs = [torch.randn(rows, tokens, 24), *layer.parameters()]
    program = assert_compiles(function, inputs, threads=(1, 3), tolerance=1e-3)
    assert len(program.phases) <= 4  # each change of rows would start another


def test_the_parts_of_a_stack_that_are_not_read_cost_no_products():
    def function(x, *weights):
        return torch.stack([(x @ weight).relu() @ weight for weight in weights])[1].sum(0)

    torch.manual_seed(0)
    inputs = [torch.randn(9, 9, requires_grad=True) for _ in range(4)]
    kernels = assert_compiles(function, inputs)._plan.kernels
    # Two layers, each with one product forward and two backward.
    assert sum(step.op == "dot" for kernel in kernels for step in kernel.steps) == 6
