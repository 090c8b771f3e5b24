"""Where programs come from, how they are split, and their bitcode before and after `opt -Oz`."""

import ctypes.util
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically
from rollcast.runtime.machine import usable_cores

_HELD_OUT = 50
REPORT_TASKS = [f"csmith/{1_000_000_000 + n}" for n in range(_HELD_OUT)]
"""The held-out programs for a final score. No setting may be tuned on them."""
_MOST_NAMED = 20
SUFFIXES = ".c", ".ll", ".bc"
_UNOPTIMISED = "-O1", "-Xclang", "-disable-llvm-passes", "-emit-llvm", "-w", "-c"
_INSTALL_HINT = "On Debian, `apt install clang llvm csmith libcsmith-dev`."


class Programs:
    """The task sets of programs. A task is `csmith/SEED`, `llvm-stress/SEED` or `folder/FILE`."""

    def __init__(self, generated: int, folder: str | None, clang_flags: Sequence[str]) -> None:
        self._flags = list(map(str, clang_flags))
        self._folder = Path(folder).expanduser().absolute() if folder else None
        self._files = _files_in(self._folder) if self._folder else {}
        self.sets: dict[str, list[str]] = {}
        for generator in ("csmith", "llvm-stress"):
            seeds = range(2 * _HELD_OUT + generated)
            self.sets |= _split_generated(generator, [f"{generator}/{seed}" for seed in seeds])
        if self._files:
            for name in sorted(self._files):
                self.sets.setdefault(f"folder/{_split_of(name)}", []).append(name)
            self.sets["folder/all"] = sorted(self._files)

    def check_folder(self) -> None:
        """Raise unless every file in the folder compiles.

        Every environment asks, so a success is cached until a program or a header there changes.
        """
        if not (self._folder and self._folder.is_dir()):
            return
        files = sorted(filter(Path.is_file, [*self._files.values(), *self._folder.glob("**/*.h")]))
        stamps = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
        has_c = any(file.suffix.lower() == ".c" for file in files)
        versions = _version_of("opt"), has_c and _version_of("clang")
        key = hashlib.sha256(repr((stamps, self._flags, versions)).encode()).hexdigest()
        marker = _cache_folder() / f"{key}.checked"
        if marker.exists():
            return
        tasks = sorted(self._files)
        with ThreadPoolExecutor(len(usable_cores())) as pool:
            errors = dict(zip(tasks, pool.map(self._compile_error, tasks), strict=True))
        if broken := [task for task in tasks if errors[task]]:
            names = ", ".join(task.removeprefix("folder/") for task in broken[:_MOST_NAMED])
            raise RollcastError(
                f"{len(broken)} of the {len(tasks)} programs in {self._folder} cannot be compiled: "
                f"{names}{', ...' if len(broken) > _MOST_NAMED else ''}\n{errors[broken[0]]}"
            )
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()

    def prepare(self, task: str) -> tuple[Path, Path]:
        """Return the paths of a program's bitcode before and after `opt -Oz`.

        The files are cached, since making them costs more than an episode.
        """
        source, _, seed = task.partition("/")
        if task in self._files:  # C is keyed by its preprocessed text, as headers may change too
            file = self._files[task]
            command = ["clang", "-E", *self._flags, str(file)]
            content = output_of(*command) if file.suffix.lower() == ".c" else file.read_bytes()
        elif source in ("csmith", "llvm-stress") and seed.isascii() and seed.isdecimal():
            content = task.encode() + _version_of(source)
        else:
            raise RollcastError(
                f"There is no program {task!r:.80}. Write csmith/SEED, llvm-stress/SEED, or "
                "folder/FILE for a file in the environment's `folder`."
            )
        key = hashlib.sha256(content + _version_of("opt") + repr(self._flags).encode()).hexdigest()
        cache_folder = _cache_folder()
        start = cache_folder / f"{key}.bc"
        oz = cache_folder / f"{key}.oz.bc"
        if not (start.exists() and oz.exists()):
            cache_folder.mkdir(parents=True, exist_ok=True)
            bitcode = self._compile(task)
            write_atomically(start, bitcode)
            write_atomically(oz, output_of("opt", "-Oz", stdin=bitcode))
        return start, oz

    def _compile_error(self, task: str) -> str:
        try:
            self._compile(task)
        except RollcastError as error:
            return str(error)
        return ""

    def _compile(self, task: str) -> bytes:
        source, _, seed = task.partition("/")
        if source == "llvm-stress":
            return output_of("opt", stdin=output_of(source, f"-seed={seed}", "-size=300", "-o=-"))
        if source == "csmith":
            return compile_csmith(seed, *_UNOPTIMISED)
        file = self._files[task]
        if file.suffix.lower() == ".c":
            return output_of("clang", *_UNOPTIMISED, *self._flags, "-xc", str(file), "-o-")
        return output_of("opt", str(file))


def compile_csmith(seed: str, *flags: str) -> bytes:
    program = _output_in_temp_folder("csmith", "--seed", seed)
    headers = Path(shutil.which("csmith") or "").parent.parent.glob("include/csmith*")
    includes = [f"-I{folder}" for folder in headers]
    return output_of("clang", *flags, *includes, "-xc", "-", "-o-", stdin=program)


@cache
def find_libllvm() -> tuple[str, int]:
    """Return the shared library of the `opt` that is on the PATH, and its major version."""
    version = int(re.findall(rb"version (\d+)", output_of("opt", "--version"))[0])
    folder = Path(shutil.which("opt") or "").resolve().parent.parent / "lib"
    beside = [*folder.glob(f"libLLVM[-.]*{version}*"), *folder.glob("libLLVM.dylib")]
    library = min(beside) if beside else ctypes.util.find_library(f"LLVM-{version}")
    if version < 14 or not library:
        raise RollcastError(
            f"The LLVM environment needs LLVM 14 or later, with its shared library libLLVM, and "
            f"the `opt` on the PATH is {version}, with {library or 'none'}. {_INSTALL_HINT}"
        )
    return str(library), version


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollcast", "llvm").expanduser()


def _split_generated(generator: str, tasks: list[str]) -> dict[str, list[str]]:
    splits = {
        "test": tasks[:_HELD_OUT],
        "validation": tasks[_HELD_OUT : 2 * _HELD_OUT],
        "train": tasks[2 * _HELD_OUT :],
    }
    return {f"{generator}/{split}": part for split, part in splits.items() if part}


def _split_of(name: str) -> str:
    """Choose a file's split by its name alone, so that adding files never moves one to another."""
    digest = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest())
    return ("test", "validation", "train", "train", "train")[digest % 5]


def _files_in(folder: Path) -> dict[str, Path]:
    if folder.is_file() and folder.suffix.lower() in SUFFIXES:
        return {f"folder/{folder.name}": folder}
    files = {
        f"folder/{file.relative_to(folder)}": file
        for file in folder.glob("**/*")
        if file.suffix.lower() in SUFFIXES and file.is_file() and not file.name.startswith(".")
    }
    if not files:
        raise RollcastError(f"There is no .c, .ll or .bc file in {folder}. Check `folder`.")
    return files


@cache
def _version_of(tool: str) -> bytes:
    return _output_in_temp_folder(tool, "--version").strip().partition(b"\n")[0]


def _output_in_temp_folder(*command: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:  # Csmith leaves a file wherever it runs
        return output_of(*command, folder=scratch)


def output_of(*command: str, stdin: bytes = b"", folder: str | None = None) -> bytes:
    if not shutil.which(command[0]):
        raise RollcastError(
            f"The LLVM environment needs `{command[0]}` on the PATH. {_INSTALL_HINT}"
        )
    done = subprocess.run(command, input=stdin, capture_output=True, cwd=folder)
    if done.returncode:
        raise RollcastError(
            f"`{' '.join(command)}` failed. Mend the program, take it out, or give "
            f"environment.kwargs.clang_flags.\n{done.stderr.decode(errors='replace')[:2000]}"
        )
    return done.stdout
