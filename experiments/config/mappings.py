"""Reads and writes `mapping.json`, which holds a layout in Rollcast's or PEARL's names."""

import itertools
import re
import shutil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollcast.deploy.layout import LayoutConfig
from rollcast.runtime.config import broken_rule
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.files import check_format, write_json
from rollcast.runtime.user_files import read_object

FORMAT = 1
DEVICES = ["inference", "learning", "replay", "storage"]
KEYS = [*DEVICES, "envs", "ranks", "actors", "threads"]
_STORAGE_IS_ON_HOST = "Rollcast stores steps in the host's memory"
_PEARL_KEYS = {"DS": "storage", "RM": "replay", "Learner": "learning"}


def from_pearl_device(name: str) -> str:
    """Translate one of PEARL's device names into Rollcast's. PEARL counts GPUs from 1."""
    if gpu := re.fullmatch(r"gpu ?([1-9]\d{0,3})?", name := name.lower(), re.A):
        return f"cuda:{int(gpu[1] or 1) - 1}"
    return "opencl" if name == "igpu" else name


def why_unsupported(job: str, device: str) -> str:
    """Return why Rollcast cannot put this job on this kind of device, or else an empty string."""
    if job == "storage" and device != "cpu":
        return _STORAGE_IS_ON_HOST
    return "Rollcast only acts on an FPGA, through layout.bitstream" if device == "fpga" else ""


def read_mapping(file: str) -> dict[str, Any]:
    """Return the file's settings, as keys of the `layout` section."""
    known = [*KEYS, *_PEARL_KEYS, "format"]
    layout = {}
    document = {"format": FORMAT} | read_object(file, known)
    check_format(Path(file), document, FORMAT)
    del document["format"]
    for typed, value in document.items():
        if typed not in known:
            raise RollcastError(f"{file}: there is no key {typed!r:.40}. {suggest(typed, known)}")
        if (key := _PEARL_KEYS.get(typed, typed)) in layout:
            raise RollcastError(f"{file}: {key} is given twice, once by PEARL's name. Keep one.")
        layout[key] = from_pearl_device(value) if isinstance(value, str) else value
        if problem := why_unsupported(key, str(layout[key])):
            raise RollcastError(f"{file}: {typed} is {value}, but {problem}. Write CPU.")
    layout.pop("storage", None)
    try:
        LayoutConfig.model_validate(layout)
    except ValidationError as error:
        first = error.errors()[0]
        raise RollcastError(
            f"{file}: {first['loc'][0]} is {first['input']!r:.40}, but {broken_rule(first)}."
        ) from None
    return layout


def write_mapping(file: str, mapping: dict[str, Any]) -> Path | None:
    """Write the mapping. If that replaces a different one, keep a copy and return its path."""
    path = Path(file).expanduser()
    document = {"format": FORMAT, **mapping}
    kept = None
    try:
        before = path.read_bytes() if path.is_file() else None
        if before is not None:
            spare = (path.with_name(f"{path.name}.{n}") for n in itertools.count(1))
            shutil.copyfile(path, kept := next(name for name in spare if not name.exists()))
        write_json(path, document)
        if kept and before == path.read_bytes():
            kept.unlink()
            return None
        return kept
    except OSError as error:
        raise RollcastError(f"Cannot write {file}: {error.strerror}. Give another --out.") from None
