"""Generated kernels, built by g++ and by PoCL, and the path that loads a prebuilt binary."""

import configparser
import ctypes
import json
import subprocess

import numpy as np
import pytest
import torch
from configs import make_config
from processes import ALONE
from test_accel import assert_close, reference

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device, find_devices, load_backend
from rollcast.accel.fpga.design import TEMPLATES, Design
from rollcast.accel.fpga.generate import opencl_source, project_files, write_project
from rollcast.accel.fpga.manifest import Layer, read_manifest
from rollcast.accel.fpga.specs import AlgoSpec, DeviceSpec, read_algo_spec, read_device_spec
from rollcast.accel.network import Dense, Encoder, Head, Network
from rollcast.accel.opencl.runtime import OpenClRuntime
from rollcast.runtime.errors import RollcastError

BOARD = DeviceSpec("a_board_1", 4, 0, 128)
SIZES = AlgoSpec(8, 64, 32, 2)
TWO_HEADS = [[Layer(units=9, activation="relu"), Layer(units=units)] for units in (3, 1)]
POLICIES = TEMPLATES | {"two heads": (5, TWO_HEADS)}


def network_of(inputs, heads):
    layers = ([Dense(x.units, x.activation, bias=x.bias) for x in head] for head in heads)
    return Network((Encoder((inputs,)),), tuple(Head(tuple(head)) for head in layers))


def compiled(source, *flags):
    library = source.with_suffix(".so")
    strict = "-Wall", "-Werror", "-Wno-unknown-pragmas"
    subprocess.run(
        ["g++", "-O1", "-shared", "-fPIC", *strict, *flags, source, "-o", library], check=True
    )
    return ctypes.CDLL(str(library))


def built(source, binary):
    runtime = OpenClRuntime(
        find_devices("opencl")[int(choose_device("opencl", False).split(":")[1])]
    )
    binary.write_bytes(runtime.build(source).binaries[0])
    return load_backend(runtime.name, learns=False, bitstream=binary)


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_the_kernel_equals_torch_as_cpp_and_as_a_loaded_binary(tmp_path, policy):
    design = Design.of(BOARD, SIZES, *policy)
    network = network_of(*policy)
    rng = np.random.default_rng(0)
    write_project(project_files(design), tmp_path, force=False)
    versions = rng.normal(0, 0.1, (2, network.size)).astype("f4")
    x = rng.random((19, policy[0]), "f4")
    expected = [
        reference(network, torch.tensor(weights), [torch.tensor(x)]) for weights in versions
    ]

    layers = [
        network.span(f"head.{h}.dense.{n}.")
        for h, head in enumerate(policy[1])
        for n in range(len(head))
    ]
    out = np.zeros((sum(y.shape[1] for y in expected[0]), 8), "f4")
    arrays = [x[:8].T.copy(), out, *(versions[0][span] for span in layers)]
    compiled(tmp_path / "top.cpp").top(*(array.ctypes for array in arrays))
    assert_close(out.T, torch.cat(expected[0], 1)[:8])

    backend = built(opencl_source(tmp_path), tmp_path / "top.bin")
    models = [backend.model(network, weights) for weights in versions]
    for version, rows in [(0, 19), (1, 3), (0, 8)]:  # more than a batch, less, and exactly one
        for ours, theirs in zip(models[version].infer([x[:rows]]), expected[version], strict=True):
            assert_close(ours, theirs[:rows])


def test_the_sum_tree_kernel_finds_what_a_running_sum_does(tmp_path):
    design = Design(
        BOARD, SIZES, Design.of(BOARD, SIZES, *TEMPLATES["cartpole"]).manifest, replay=True
    )
    write_project(project_files(design), tmp_path, force=False)
    kernel = compiled(tmp_path / "sum_tree.cpp").sum_tree
    tree = np.zeros(1 + 16 + 256 + 300, "f4")
    priorities = np.random.default_rng(0).integers(3, size=300).astype("f4")
    leaves = np.arange(300, dtype="i4")
    for values in (np.ones(300, "f4"), priorities):
        kernel(tree.ctypes, leaves.ctypes, values.ctypes, 300, 300, 0)
    sums = np.arange(0.5, tree[0], dtype="f4")
    expected = np.searchsorted(priorities.cumsum(), sums)
    found = np.zeros(len(sums), "i4")
    kernel(tree.ctypes, found.ctypes, sums.ctypes, 300, len(sums), 1)
    assert (
        tree[0] == priorities.sum()
        and (found == expected).all()
        and (sums == priorities[found]).all()
    )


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
    design = Design.of(board, SIZES, *TEMPLATES[template])
    ports = [
        f"sp=top_1.{port}:{bank}"
        for port, bank in zip(["In", "Out", "W0", "W1"], wiring, strict=True)
    ]
    head = [f"platform={board.platform}", "debug=1", "", "[connectivity]", "nk=top:1:top_1"]
    assert project_files(design)["dev.cfg"].splitlines() == head + ports
    assert design.observation_kb == kilobytes


def test_specs_are_read_by_key_however_they_were_typed(tmp_path):
    (spec := tmp_path / "spec.in").write_bytes(
        b"\xef\xbb\xbf# mine\r\n\r\nk: 2\r\nM\t32 \r\n N = 8\r\nT 64 # steps"
    )
    assert read_algo_spec(spec) == SIZES
    config = make_config({"algo_spec": str(spec), "agent.minibatch": 16})
    assert (
        config.environment.count,
        config.agent.unroll,
        config.agent.minibatch,
        config.agent.epochs,
    ) == (8, 64, 16, 2)
    assert make_config({"algo_spec": str(spec), "agent": "dqn"}).agent.updates_per_step == 2 / 512
    (earlier := tmp_path / "earlier.yaml").write_text("agent: {unroll: 5, minibatch: 8}")
    both = {"config_path": str(earlier), "algo_spec": str(spec)}
    agent = make_config(both | {"agent.minibatch": 16}).agent
    assert (agent.unroll, agent.minibatch) == (64, 16)
    spec.write_text("PLRAM 128\nDDR 4 \nplatform =a_board_1")
    assert read_device_spec(spec) == BOARD


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_algo_spec, "N 8\nT 1,024\nM 1\nK 1", "T is '1,024'"),
        (read_algo_spec, "N 8\nT 1\nM 1", "has no K"),
        (read_algo_spec, "N 8\nN 9", "line 2: N has two values"),
        (read_algo_spec, "platform=x", "no key 'platform'"),
        (read_device_spec, "platform=x\nDDR 0", "has no memory"),
        (read_device_spec, "platform=$(shell reboot)\nDDR 1", "platform's name"),
    ],
)
def test_a_spec_that_cannot_be_read_says_why(tmp_path, read, text, message):
    (tmp_path / "spec.in").write_text(text)
    with pytest.raises(RollcastError, match=message):
        read(tmp_path / "spec.in")


SOMEONE_ELSES = """
__kernel void top(__global const float *A, __global const float *B1, __global float *O) {
  for (int env = 0; env < 2; env++)
    for (int unit = 0; unit < 4; unit++) {
      float sum = 0.25f;
      for (int i = 0; i < 3; i++) sum += A[env * 3 + i] * B1[unit / 2 * 6 + i * 2 + unit % 2];
      O[unit * 2 + env] = sum;
    }
}"""
BY_HAND = {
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


def test_a_manifest_written_by_hand_drives_someone_elses_binary(tmp_path):
    (manifest := tmp_path / "old.manifest.json").write_text(json.dumps(BY_HAND), "utf-8-sig")
    backend = built(SOMEONE_ELSES, binary := tmp_path / "old.hw.xclbin")
    rng = np.random.default_rng(0)
    weight = rng.random((3, 4), "f4")
    x = rng.random((5, 3), "f4")
    model = backend.model(network_of(3, [[Layer(units=4)]]), np.append(weight, np.zeros(4, "f4")))
    np.testing.assert_allclose(model.infer([x])[0], x @ weight + 0.25, 1e-5)
    assert read_manifest(binary).compiled_in == ["head.0.dense.0.bias"]
    with pytest.raises(DeviceError, match=r"computes 3 > 4 linear\n.*is 3 > 2 linear"):
        backend.model(network_of(3, [[Layer(units=2)]]), np.zeros(8, "f4"))

    for change, message in [
        ({"arguments": BY_HAND["arguments"][::2]}, "takes 3 arguments"),
        ({"arguments": BY_HAND["arguments"][:2]}, "must hold outputs"),
        ({"kernel": "bottom"}, "cannot load the kernel `bottom`"),
        ({"format": 2}, "Upgrade"),
    ]:
        manifest.write_text(json.dumps(BY_HAND | change))
        with pytest.raises(RollcastError, match=message):
            load_backend(backend.runtime.name, bitstream=binary)


def test_dqn_learns_through_a_generated_binary_and_is_tested_through_it(shell):
    (shell.folder / "device.in").write_text("platform=a_board_1\nDDR 4\nHBM 0\nPLRAM 0")
    (shell.folder / "algo.in").write_text("N 16\nT 32\nM 128\nK 64")
    generate = (
        "rollcast",
        "fpga",
        "generate",
        "device.in",
        "algo.in",
        "CartPole-v1",
        "--out",
        "kernel",
    )
    assert "4 > 64 tanh > 2 linear" in shell.run(
        *generate, "--target", "hw_emu", "--replay", "--profile"
    )
    commands = shell.run("make", "--dry-run", "-C", "kernel")
    assert (
        "-k sum_tree" in commands
        and "-l -t hw_emu --config dev.cfg -o top.hw_emu.xclbin" in commands
    )
    (xrt := configparser.ConfigParser()).read(shell.folder / "kernel/xrt.ini")
    assert xrt["Debug"]["profile"] == "true"
    shell.run("rollcast", "fpga", "emulate", "kernel")
    through = "layout.inference=opencl", "layout.bitstream=kernel/top.bin"
    assert "does not fit the policy" in shell.run(*ALONE, "agent=dqn", *through, status=1)

    model = shell.train("agent=dqn", "training.steps=256")
    assert "--force" in shell.run(*generate, "--run", model.path, status=1)
    shell.run(*generate, "--run", model.path, "--force")
    shell.run("rollcast", "fpga", "emulate", "kernel")
    run = shell.train("agent=dqn", "training.steps=12000", *through)
    shell.run("rollcast", "test", run.path, *through, "--episodes", 20)
    results = run.read("test-results.json")
    assert results["mean_return"] > 100 and results["inference"]["agreement"] > 0.99
    assert results["inference"]["compute_ms"] > 0

    (shell.folder / "kernel/top.bin").write_bytes(b"not a binary")
    assert "cannot load the kernel" in shell.train("agent=dqn", *through, status=1).output
