"""Generated projects: their kernels, built by g++ and by PoCL, and their memory wiring."""

import configparser
import ctypes
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from fpga_designs import BOARD, SIZES, dense_outputs, layer_sizes, load_binary, run_heads

from rollcast.accel.fpga.design import TEMPLATES, Design
from rollcast.accel.fpga.generate import opencl_source, project_files, write_project
from rollcast.accel.fpga.manifest import Layer
from rollcast.accel.fpga.specs import DeviceSpec

TWO_HEADS = [[Layer(units=9, activation="relu"), Layer(units=units)] for units in (3, 1)]
POLICIES = TEMPLATES | {"two heads": (5, TWO_HEADS)}


def compile_cpp(source):
    library = source.with_suffix(".so")
    strict = "-Wall", "-Werror", "-Wno-unknown-pragmas"
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", *strict, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.subprocess
@pytest.mark.needs("g++")
@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_the_kernel_equals_torch_as_cpp_and_as_a_loaded_binary(tmp_path, policy):
    design = Design.for_policy(BOARD, SIZES, *policy)
    inputs, heads = policy
    sizes = layer_sizes(*policy)
    rng = np.random.default_rng(0)
    write_project(project_files(design), tmp_path, force=False)
    versions = rng.normal(0, 0.1, (2, sum(sizes))).astype("f4")
    x = rng.random((19, inputs), "f4")
    expected = torch.stack(
        [dense_outputs(heads, weights, torch.tensor(x)) for weights in torch.tensor(versions)]
    ).numpy()

    out = np.zeros((expected.shape[2], 8), "f4")
    arrays = [x[:8].T.copy(), out, *np.split(versions[0], np.cumsum(sizes)[:-1])]
    compile_cpp(tmp_path / "top.cpp").top(*(array.ctypes for array in arrays))
    np.testing.assert_allclose(out.T, expected[0, :8], 1e-4, 1e-4)

    backend = load_binary(opencl_source(tmp_path), tmp_path / "top.bin")
    for rows in (19, 1, 8):  # more than a batch, less, and exactly one
        ours = list(run_heads(backend, heads, versions, x[:rows]))
        np.testing.assert_allclose(ours, expected[:, :rows], 1e-4, 1e-4)


@pytest.mark.subprocess
@pytest.mark.needs("g++")
def test_the_sum_tree_kernel_finds_what_a_running_sum_does(tmp_path):
    design = replace(Design.for_policy(BOARD, SIZES, *TEMPLATES["cartpole"]), replay=True)
    write_project(project_files(design), tmp_path, force=False)
    kernel = compile_cpp(tmp_path / "sum_tree.cpp").sum_tree
    tree = np.zeros(1 + 16 + 256 + 300, "f4")
    priorities = np.random.default_rng(0).integers(3, size=300).astype("f4")
    leaves = np.arange(300, dtype="i4")
    for values in (np.ones(300, "f4"), priorities):
        kernel(tree.ctypes, leaves.ctypes, values.ctypes, 300, 300, 0)
    sums = np.arange(0.5, tree[0], dtype="f4")
    expected = np.searchsorted(priorities.cumsum(), sums)
    found = np.zeros(len(sums), "i4")
    kernel(tree.ctypes, found.ctypes, sums.ctypes, 300, len(sums), 1)
    assert tree[0] == priorities.sum()
    assert (found == expected).all()
    assert (sums == priorities[found]).all()


@pytest.mark.parametrize(
    ("board", "template", "kilobytes", "wiring"),
    [
        (BOARD, "cartpole", 0.5, ["PLRAM[0]", "DDR[0]", "DDR[0]", "DDR[0]"]),
        (BOARD, "pong", 800, ["DDR[0]"] * 4),
        (DeviceSpec("b", 2, 32, 0), "cartpole", 0.5, ["HBM[0]"] * 4),
        (DeviceSpec("b", 1, 0, 800), "pong", 800, ["DDR[0]"] * 4),
    ],
)
def test_ports_are_wired_to_the_memory_that_the_board_has(board, template, kilobytes, wiring):
    design = Design.for_policy(board, SIZES, *TEMPLATES[template])
    ports = [
        f"sp=top_1.{port}:{bank}"
        for port, bank in zip(["In", "Out", "W0", "W1"], wiring, strict=True)
    ]
    head = [f"platform={board.platform}", "debug=1", "", "[connectivity]", "nk=top:1:top_1"]
    assert project_files(design)["dev.cfg"].splitlines() == head + ports
    assert design.observation_kb == kilobytes


@pytest.mark.parametrize(
    ("options", "target", "on", "detail"),
    [([], "hw_emu", "false", "off"), (["--target=sw_emu", "--profile"], "sw_emu", "true", "fine")],
)
def test_a_project_has_the_settings_of_todays_vitis_and_xrt(cli, options, target, on, detail):
    (cli.folder / "device.in").write_text("platform a_board\nDDR 1")
    (cli.folder / "algo.in").write_text("N 8\nM 32")  # a kernel needs neither T nor K
    cli.run("rollcast", "fpga", "generate", "device.in", "algo.in", "pong", "--out=.", *options)
    assert f"TARGET ?= {target}\n" in (cli.folder / "Makefile").read_text()
    xrt = configparser.ConfigParser()
    xrt.read(cli.folder / "xrt.ini")
    assert dict(xrt["Debug"]) == {"opencl_trace": on, "device_trace": detail, "profile": on}
