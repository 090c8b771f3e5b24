"""What the OpenCL backend copies and allocates, its timings, and devices with no doubles."""

import numpy as np
import pytest
import torch
from backends import record, uses_opencl

from rollcast.accel.devices import choose_device, load_backend

pytestmark = uses_opencl


def watched_backend(learns):
    """Return a new backend, and a list that gets the size in bytes of each copy to it."""
    backend = load_backend(choose_device("opencl", False), learns=learns)
    sizes = []
    write = backend.runtime.write

    def noted(buffer, array, offset=0):
        sizes.append(array.nbytes)
        write(buffer, array, offset)

    backend.runtime.write = noted
    return backend, sizes


@pytest.fixture
def scaling():
    """The graph of y = x * weights[:3], and its arrays."""
    x = torch.ones(3)
    y = torch.zeros(3)
    weights = torch.full((50,), 2.0)
    return record(lambda: y.copy_(x * weights[:3]), x=x, y=y, weights=weights)[:2]


def test_acting_copies_only_what_is_bound_anew_and_allocates_nothing(scaling):
    graph, arrays = scaling
    backend, sizes = watched_backend(learns=False)
    programs = [backend.compile(graph) for _ in range(2)]
    for program in programs:
        program.bind(arrays)
        backend.run([program])
    pool = backend.runtime.pool
    blocks = pool.held_blocks + pool.active_blocks
    sizes.clear()
    for step, program in enumerate(programs * 2):
        program.bind({"x": np.full(3, step, "f4")})
        backend.run([program])
        assert arrays["y"].tolist() == [2 * step] * 3
    assert sizes == [12] * 4
    program.bind({"weights": np.full(50, 5, "f4")})
    backend.run([program])
    assert arrays["y"].tolist() == [15] * 3
    assert pool.held_blocks + pool.active_blocks == blocks
    assert list(backend.times) == ["copy in", "compute", "copy out"]
    assert min(backend.times.values()) > 0


def test_learning_copies_arrays_once_a_run_and_of_a_ring_only_the_changed_rows(scaling):
    graph, arrays = scaling
    backend, sizes = watched_backend(learns=True)
    program = backend.compile(graph)
    program.bind(arrays)
    ring = arrays["weights"].reshape(25, 2)
    backend.rows_changed(ring, np.arange(25))
    backend.run([program])
    sizes.clear()
    ring[[24, 0, 1]] = 7
    arrays["x"][:] = 3
    backend.rows_changed(ring, np.array([24, 0, 1]))
    backend.run([program] * 5)
    assert arrays["y"].tolist() == [21] * 3
    assert sizes == [16, 8, 12]


def test_arrays_that_overlap_on_the_host_do_so_on_the_device(scaling):
    graph, arrays = scaling
    backend, _ = watched_backend(learns=True)
    programs = [backend.compile(graph) for _ in range(2)]
    line = np.ones(9, "f4")
    programs[0].bind(arrays | {"y": line[:3]})
    programs[1].bind(arrays | {"x": line[1:4], "y": line[6:]})
    backend.run(programs)
    assert line.tolist() == [2, 2, 2, 1, 1, 1, 4, 4, 2]


def test_a_device_with_no_doubles_computes_them_as_floats():
    x = torch.tensor([1 / 3, -2.0, 5.0], dtype=torch.float64)
    graph, arrays, expected = record(lambda: x.mul_(torch.tensor([0.1, 0.2, 0.3]).double().exp()))
    backend, _ = watched_backend(learns=True)
    backend.runtime.has_doubles = False
    build = backend.runtime.build
    backend.runtime.build = lambda source: build(source.replace("double", "forbidden"))
    program = backend.compile(graph)
    program.bind(arrays)
    backend.run([program])
    for name, values in expected.items():
        np.testing.assert_allclose(arrays[name], values, 1e-6)
