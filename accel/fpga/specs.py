"""Reads FGYM's `device.in` and `algo.in`. A line is `KEY VALUE`, `KEY=VALUE` or `KEY: VALUE`."""

import re
from typing import NamedTuple

from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.user_files import read_text

_LINE = re.compile(r"([^\s=:]+)\s*[=:]?\s*(.*)")


class DeviceSpec(NamedTuple):
    """A board: its Vitis platform, its numbers of DDR and HBM banks, and the size of its PLRAM."""

    platform: str
    ddr: int
    hbm: int
    plram_kb: int


class AlgoSpec(NamedTuple):
    """An algorithm's sizes, which the file calls N, T, M and K."""

    envs: int
    unroll: int
    minibatch: int
    passes: int


def read_device_spec(file: str) -> DeviceSpec:
    defaults = {"platform": "", "DDR": "0", "HBM": "0", "PLRAM": "0"}
    values = _read_values(file, list(defaults), defaults)
    platform = values.pop("platform")
    spec = DeviceSpec(platform, *(_parse_int(file, key, text, 0) for key, text in values.items()))
    missing = {}
    if not platform:
        missing["platform"] = "a line such as `platform NAME`"
    if not (spec.ddr or spec.hbm):
        missing["memory"] = "the number of banks in DDR or HBM"
    if missing:
        raise RollcastError(
            f"{file} has no {' and no '.join(missing)}. Give {', and '.join(missing.values())}."
        )
    if not re.fullmatch(r"[\w./+][\w./+-]*", platform, re.A):  # it is written into a Makefile
        raise RollcastError(
            f"{file}: the platform {platform!r:.80} must be a Vitis platform's name, or a path "
            "with no spaces."
        )
    return spec


def read_algo_spec(file: str, for_kernel: bool = False) -> AlgoSpec:
    """Read `algo.in`. A kernel does not depend on T or K, so for one they may be left out."""
    defaults = {"T": "1", "K": "1"} if for_kernel else {}
    values = _read_values(file, ["N", "T", "M", "K"], defaults)
    return AlgoSpec(*(_parse_int(file, key, text, 1) for key, text in values.items()))


def _read_values(file: str, keys: list[str], defaults: dict[str, str]) -> dict[str, str]:
    known = {key.lower(): key for key in keys}
    values: dict[str, str] = {}
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        line = line.partition("#")[0].strip()
        if not line:
            continue
        match = _LINE.fullmatch(line)
        typed, value = match.groups() if match else (line, "")
        key = known.get(typed.lower())
        if key is None:
            raise RollcastError(
                f"{file}, line {number}: there is no key {typed!r:.40}. {suggest(typed, keys)}"
            )
        if values.setdefault(key, value) != value:
            raise RollcastError(f"{file}, line {number}: {key} has two values. Keep one.")
    if missing := [key for key in keys if key not in values | defaults]:
        raise RollcastError(
            f"{file} has no {', '.join(missing)}. Add a line such as `{missing[0]} VALUE`."
        )
    return {key: (defaults | values)[key] for key in keys}


def _parse_int(file: str, key: str, text: str, minimum: int) -> int:
    if not re.fullmatch(r"\d{1,9}", text, re.A) or int(text) < minimum:
        raise RollcastError(
            f"{file}: {key} is {text!r:.40}. Write {minimum} or more, in digits alone."
        )
    return int(text)
