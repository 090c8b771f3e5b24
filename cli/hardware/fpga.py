"""The `rollcast fpga generate` and `rollcast fpga emulate` commands."""

import shlex
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from rollcast.accel.devices import choose_device, find_devices
from rollcast.accel.fpga.design import TEMPLATES, Design
from rollcast.accel.fpga.generate import opencl_source, project_files, write_project
from rollcast.accel.fpga.manifest import Layer, describe, heads_for_kernel, layers_of
from rollcast.accel.fpga.specs import read_algo_spec, read_device_spec
from rollcast.deploy.placement import acting_graph_of
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.evaluation.loading import trained_agent
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically


def run(arguments: Namespace) -> int:
    (_generate if arguments.action == "generate" else _emulate)(arguments)
    return 0


def _generate(arguments: Namespace) -> None:
    device = read_device_spec(arguments.device_spec)
    algo = read_algo_spec(arguments.algo_spec, for_kernel=True)
    options = {name: getattr(arguments, name) for name in ("target", "replay", "profile")}
    policy = _policy(arguments.env, arguments.run)
    design = replace(Design.for_policy(device, algo, *policy), **options)
    files = project_files(design)
    out = Path(arguments.out).expanduser()
    manifest = design.manifest
    write_project(files, out, arguments.force)
    quoted = shlex.quote(str(out))
    binary = out / f"top.{design.target}.xclbin"
    rows = {
        "policy": describe(manifest.inputs, manifest.heads),
        "batch": f"N {design.algo.envs}, M {design.algo.minibatch}",
        "observations": f"{design.observation_kb:,g} KB",
        "PLRAM": "enabled" if design.uses_plram else "disabled",
        "memory ports": f"{len(design.wiring)}: "
        + ", ".join(map(" on ".join, design.wiring.items())),
        "profiling": "enabled" if design.profile else "disabled",
        "wrote": f"{', '.join(files)} in {out}",
        "build": f"make -C {quoted}, or without a board, rollcast fpga emulate {quoted}",
        "train with": f"layout.bitstream={binary} {manifest.agent_settings}",
    }
    print("\n".join(f"{name:<14}{text}" for name, text in rows.items()))


def _policy(env: str | None, run: str | None) -> tuple[int, list[list[Layer]]]:
    if run:
        folder = RunFolder.find_one(run)
        agent, _ = trained_agent(for_test(folder, {}), folder.last_checkpoint())
        return layers_of(heads_for_kernel(acting_graph_of(agent)))
    for name, template in TEMPLATES.items():
        if (env or "").lower().removeprefix("ale/").startswith(name):
            return template
    raise RollcastError(
        f"There is no template for {env or 'no environment'}. Give {' or '.join(TEMPLATES)}, or "
        "take the network from a trained run with --run RUN."
    )


def _emulate(arguments: Namespace) -> None:
    folder = Path(arguments.folder).expanduser()
    source = opencl_source(folder)
    name = choose_device(arguments.device, heavy=False)
    if not name.startswith("opencl"):
        raise RollcastError(f"--device must be opencl or opencl:N, not {arguments.device}.")
    from rollcast.accel.opencl.runtime import OpenClRuntime  # PyOpenCL is an extra

    device = next(device for device in find_devices("opencl") if device.name == name)
    binary = folder / "top.bin"
    write_atomically(binary, OpenClRuntime(device).build(source).binaries[0])
    print(f"Built for {device.model}. Use layout.inference={name} layout.bitstream={binary}")
