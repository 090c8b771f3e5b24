"""Acting through a prebuilt binary, on PoCL."""

import configparser
import json

import numpy as np
import pytest
from backends import uses_opencl
from fpga_designs import dense_graph, load_binary, run_heads
from processes import ALONE

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import load_backend
from rollcast.accel.fpga.manifest import Layer, read_manifest
from rollcast.runtime.errors import RollcastError

FOREIGN_KERNEL = """
__kernel void top(__global const float *A, __global const float *B1, __global float *O) {
  for (int env = 0; env < 2; env++)
    for (int unit = 0; unit < 4; unit++) {
      float sum = 0.25f;
      for (int i = 0; i < 3; i++) sum += A[env * 3 + i] * B1[unit / 2 * 6 + i * 2 + unit % 2];
      O[unit * 2 + env] = sum;
    }
}"""
FOREIGN_MANIFEST = {
    "format": 1,
    "batch": 2,
    "inputs": 3,
    "heads": [[{"units": 4}]],
    "arguments": [
        {"name": "A", "holds": "observations", "layout": "env,feature"},
        {"name": "B1", "holds": "head.0.dense.0.weight", "layout": "input,unit", "blocks": 2},
        {"name": "O", "holds": "outputs", "layout": "feature,env"},
    ],
}


@uses_opencl
def test_a_manifest_written_by_hand_drives_someone_elses_binary(tmp_path):
    manifest = tmp_path / "old.manifest.json"
    manifest.write_text(json.dumps(FOREIGN_MANIFEST), "utf-8-sig")
    binary = tmp_path / "old.hw.xclbin"
    backend = load_binary(FOREIGN_KERNEL, binary)
    rng = np.random.default_rng(0)
    weight = rng.random((3, 4), "f4")
    x = rng.random((5, 3), "f4")
    (y,) = run_heads(backend, [[Layer(units=4)]], [np.append(weight, np.zeros(4, "f4"))], x)
    np.testing.assert_allclose(y, x @ weight + 0.25, 1e-5)
    assert read_manifest(binary).compiled_in == ["head.0.dense.0.bias"]
    with pytest.raises(DeviceError, match=r"computes 3 > 4 linear\n.*is 3 > 2 linear"):
        backend.compile(dense_graph(3, [[Layer(units=2)]]))

    for change, message in [
        ({"arguments": FOREIGN_MANIFEST["arguments"][::2]}, "takes 3 arguments"),
        ({"arguments": FOREIGN_MANIFEST["arguments"][:2]}, "must hold outputs"),
        ({"kernel": "bottom"}, "cannot load the kernel `bottom`"),
        ({"format": 2}, "Upgrade"),
    ]:
        manifest.write_text(json.dumps(FOREIGN_MANIFEST | change))
        with pytest.raises(RollcastError, match=message):
            load_backend(backend.runtime.name, bitstream=binary)


GENERATE = "rollcast", "fpga", "generate", "device.in", "algo.in", "CartPole-v1", "--out", "kernel"
THROUGH_BINARY = "layout.inference=opencl", "layout.bitstream=kernel/top.bin"


@pytest.fixture
def specs(tmp_path):
    (tmp_path / "device.in").write_text("platform=a_board_1\nDDR 4\nHBM 0\nPLRAM 0")
    (tmp_path / "algo.in").write_text("N 16\nT 32\nM 128\nK 64")


@pytest.mark.needs("make")
def test_a_generated_project_has_the_target_and_the_options_asked_for(cli, shell, specs):
    output = cli.run(*GENERATE, "--target", "hw_emu", "--replay", "--profile")
    assert "4 > 64 tanh > 2 linear" in output
    commands = shell.run("make", "--dry-run", "-C", "kernel")
    assert "-k sum_tree" in commands
    assert "-l -t hw_emu --config dev.cfg -o top.hw_emu.xclbin" in commands
    xrt = configparser.ConfigParser()
    xrt.read(shell.folder / "kernel/xrt.ini")
    assert xrt["Debug"]["profile"] == "true"


def test_dqn_learns_through_a_generated_binary_and_is_tested_through_it(cli, shell, specs):
    cli.run(*GENERATE)
    cli.run("rollcast", "fpga", "emulate", "kernel")
    in_process = *ALONE, "executor=debug", "agent=dqn"
    assert "does not fit the policy" in cli.run(*in_process, *THROUGH_BINARY, status=1)

    cli.run(*in_process, "training.steps=256", "run_dir=untrained")
    assert "--force" in cli.run(*GENERATE, "--run", "untrained", status=1)
    cli.run(*GENERATE, "--run", "untrained", "--force")
    cli.run("rollcast", "fpga", "emulate", "kernel")
    dqn = "agent=dqn", "layout.envs=inline", "layout.actors=1", *THROUGH_BINARY
    run = shell.train(*dqn, "training.steps=12000")
    cli.run("rollcast", "test", run.path, *THROUGH_BINARY, "--episodes", 20)
    results = run.read("test-results.json")
    assert results["mean_return"] > 100
    assert results["inference"]["agreement"] > 0.99
    assert results["inference"]["compute_ms"] > 0

    (shell.folder / "kernel/top.bin").write_bytes(b"not a binary")
    assert "cannot load the kernel" in shell.train(*dqn, status=1).output
