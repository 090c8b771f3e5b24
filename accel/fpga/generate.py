"""Generates and writes the files of a Vitis project."""

from collections.abc import Iterator
from pathlib import Path
from string import Template

from rollcast.accel.fpga.design import Design
from rollcast.accel.fpga.manifest import SUFFIX, describe
from rollcast.runtime.errors import RollcastError

_TREE_PORTS = "Tree", "Leaves", "Values"


class _Template(Template):
    delimiter = "@"  # a Makefile has its own use for $


def project_files(design: Design) -> dict[str, str]:
    """Return the text of each of a project's files, by name."""
    manifest = design.manifest
    names = [argument.name for argument in manifest.arguments]
    ports = ", ".join(f"GLOBAL {'' if name == 'Out' else 'const '}float *{name}" for name in names)
    policy = describe(manifest.inputs, manifest.heads)
    interfaces = (
        f"#pragma HLS INTERFACE m_axi port={n} offset=slave bundle=gmem_{n}" for n in names
    )
    controls = (
        f"#pragma HLS INTERFACE s_axilite port={n} bundle=control" for n in [*names, "return"]
    )
    body = "\n".join([*interfaces, *controls, *_layer_lines(design)])
    kernels = ["top", "sum_tree"] if design.replay else ["top"]
    files = {
        "top.h": _render("top.h", policy=policy, batch=manifest.batch, ports=ports),
        "top.cpp": _render("top.cpp", ports=ports, body=body),
        f"top{SUFFIX}": manifest.model_dump_json(indent=2) + "\n",
        "dev.cfg": "".join(f"{line}\n" for line in _linker_config_lines(design)),
        "xrt.ini": _render(
            "xrt.ini", on=str(design.profile).lower(), detail="fine" if design.profile else "off"
        ),
        "Makefile": _render(
            "Makefile",
            target=design.target,
            platform=design.device.platform,
            kernels=" ".join(kernels),
        ),
    }
    if design.replay:
        files["sum_tree.cpp"] = _render("sum_tree.cpp")
    return files


def write_project(files: dict[str, str], folder: Path, force: bool) -> None:
    """Write the files. Unless `force`, write nothing if a file there has different contents."""
    try:
        paths = {folder / name: text.encode() for name, text in files.items()}
        changed = [p.name for p, data in paths.items() if p.exists() and p.read_bytes() != data]
        if changed and not force:
            raise RollcastError(
                f"{folder} has its own {', '.join(changed)}. Give another --out, or --force to "
                "write over them."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in paths.items():
            path.write_bytes(data)
    except OSError as error:
        raise RollcastError(
            f"Cannot write {error.filename}: {error.strerror}. Give another --out."
        ) from None


def opencl_source(folder: Path) -> str:
    """Return a project's `top` kernel, with its header inlined, as OpenCL C."""
    try:
        header, kernel = ((folder / name).read_text("utf-8-sig") for name in ("top.h", "top.cpp"))
    except (OSError, UnicodeError) as error:
        raise RollcastError(f"Cannot read the project: {error}. Give a generated folder.") from None
    return kernel.replace('#include "top.h"', header)


def _render(name: str, **values: object) -> str:
    return _Template((Path(__file__).with_name("templates") / name).read_text()).substitute(values)


def _layer_lines(design: Design) -> Iterator[str]:
    number = 0
    column = 0
    batch = design.manifest.batch
    for head in design.manifest.heads:
        x = "In"
        width = design.manifest.inputs
        for layer in head:
            yield f"\n  float layer{number}[{layer.units} * BATCH];"
            yield f"#pragma HLS ARRAY_PARTITION variable=layer{number} cyclic factor={batch}"
            options = f"{int(layer.bias)}, {layer.activation.upper()}"
            yield f"  DENSE({x}, {width}, W{number}, layer{number}, {layer.units}, {options});"
            x = f"layer{number}"
            width = layer.units
            number += 1
        yield f"  for (int i = 0; i < {width} * BATCH; i++) Out[{column} * BATCH + i] = {x}[i];"
        column += width


def _linker_config_lines(design: Design) -> Iterator[str]:
    yield from (
        f"platform={design.device.platform}",
        "debug=1",
        "",
        "[connectivity]",
        "nk=top:1:top_1",
    )
    yield from (f"sp=top_1.{port}:{bank}" for port, bank in design.wiring.items())
    if design.replay:
        yield "nk=sum_tree:1:sum_tree_1"
        yield from (f"sp=sum_tree_1.{port}:{design.bank(1)}" for port in _TREE_PORTS)
    if design.profile:
        yield from ("", "[profile]", "data=all:all:all")
