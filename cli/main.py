"""The console scripts' entry points. Each command's module is imported only when it is run."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from rollcast.cli.options import SUMMARIES, print_version, read_options
from rollcast.deploy.launched import launched_ranks
from rollcast.deploy.rank_restarts import fork_supervised
from rollcast.proto.text import printable_lines
from rollcast.runtime.children import discard_spares, start_spare
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.files import NO_ROOM, WriteError
from rollcast.runtime.ownership import claim_process, without_gc_of_imports

_MODULES = {"learner": "train", "devices": "hardware.devices", "fpga": "hardware.fpga"}


def _run(command: str, program: str, words: Sequence[str]) -> NoReturn:
    arguments = read_options(command, program, words)
    claim_process()
    # Set before NumPy loads, so that OpenBLAS does not start threads that are never used.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        if getattr(arguments, "insecure", False):
            importlib.import_module("rollcast.proto.keys").allow_insecure()
        if command in ("train", "learner") and "numpy" not in sys.modules:
            if command == "train" and "executor=debug" not in words and not launched_ranks():
                arguments.restart_in = fork_supervised()
            start_spare("rollcast.actors.actor")  # it has as much to import as this process
        with without_gc_of_imports():
            module = importlib.import_module(f"rollcast.cli.{_MODULES.get(command, command)}")
        status = module.run(arguments)
        sys.stdout.flush()  # here, so that a full disk is reported
        sys.exit(status)
    except RollcastError as error:
        sys.exit(printable_lines(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        _discard_output()
        sys.exit(141)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        sys.exit(f"error: {WriteError(error.errno, error.strerror, error.filename or 'a file')}")
    finally:
        discard_spares()


def _discard_output() -> None:
    """Send standard output to /dev/null, so that Python's flush at exit cannot fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def rollcast() -> NoReturn:
    command, *words = sys.argv[1:] or ["--help"]
    if command in SUMMARIES:
        _run(command, f"rollcast {command}", words)
    if command == "--version":
        print_version()
    if command not in ("-h", "--help"):
        sys.exit(f"error: There is no command {command!r}. {suggest(command, SUMMARIES)}")
    print("usage: rollcast [--version] COMMAND [--help] ...\n\ncommands:")
    print("\n".join(f"  {name:<11}{summary}" for name, summary in SUMMARIES.items()))
    sys.exit(0)


def envserver() -> NoReturn:
    _run("envserver", "envserver", sys.argv[1:])


def learner() -> NoReturn:
    _run("learner", "learner", sys.argv[1:])


def actor() -> NoReturn:
    _run("actor", "actor", sys.argv[1:])


def viewer() -> NoReturn:
    _run("viewer", "viewer", sys.argv[1:])


if __name__ == "__main__":
    rollcast()
