"""The text of a Vitis project's files."""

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
    manifest = design.manifest
    names = [argument.name for argument in design.manifest.arguments]
    ports = ", ".join(f"GLOBAL {'' if name == 'Out' else 'const '}float *{name}" for name in names)
    policy = describe(manifest.inputs, manifest.heads)
    interfaces = (
        f"#pragma HLS INTERFACE m_axi port={n} offset=slave bundle=gmem_{n}" for n in names
    )
    controls = (
        f"#pragma HLS INTERFACE s_axilite port={n} bundle=control" for n in [*names, "return"]
    )
    body = "\n".join([*interfaces, *controls, *_layers(design)])
    kernels = ["top", "sum_tree"][: 1 + design.replay]
    files = {
        "top.h": _filled("top.h", policy=policy, batch=manifest.batch, ports=ports),
        "top.cpp": _filled("top.cpp", ports=ports, body=body),
        f"top{SUFFIX}": manifest.model_dump_json(indent=2) + "\n",
        "dev.cfg": "".join(f"{line}\n" for line in _configuration(design)),
        "xrt.ini": _filled("xrt.ini", on=str(design.profile).lower()),
        "Makefile": _filled(
            "Makefile",
            target=design.target,
            platform=design.device.platform,
            kernels=" ".join(kernels),
        ),
    }
    return files | ({"sum_tree.cpp": _filled("sum_tree.cpp")} if design.replay else {})


def write_project(files: dict[str, str], folder: Path, force: bool) -> None:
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
    """Return a project's `top` as one piece of OpenCL C."""
    try:
        header, kernel = ((folder / name).read_text("utf-8-sig") for name in ("top.h", "top.cpp"))
    except (OSError, UnicodeError) as error:
        raise RollcastError(f"Cannot read the project: {error}. Give a generated folder.") from None
    return kernel.replace('#include "top.h"', header)


def _filled(name: str, **values: object) -> str:
    return _Template((Path(__file__).with_name("templates") / name).read_text()).substitute(values)


def _layers(design: Design) -> Iterator[str]:
    number = 0
    column = 0
    batch = design.manifest.batch
    for head in design.manifest.heads:
        reads = "In"
        width = design.manifest.inputs
        for layer in head:
            yield f"\n  float layer{number}[{layer.units} * BATCH];"
            yield f"#pragma HLS ARRAY_PARTITION variable=layer{number} cyclic factor={batch}"
            finish = f"{int(layer.bias)}, {layer.activation.upper()}"
            yield f"  DENSE({reads}, {width}, W{number}, layer{number}, {layer.units}, {finish});"
            reads = f"layer{number}"
            width = layer.units
            number = number + 1
        yield f"  for (int i = 0; i < {width} * BATCH; i++) Out[{column} * BATCH + i] = {reads}[i];"
        column += width


def _configuration(design: Design) -> Iterator[str]:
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
