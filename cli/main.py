"""The commands and their options. Each command's module is imported only when it is run."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from rollcast.runtime.errors import RollcastError, suggest

_TRAIN_EXAMPLES = """examples:
  rollcast train                                   PPO on CartPole
  rollcast train environment=pong seed=3           a preset
  rollcast train environment.id=my_env.py:make_env training.steps=200000
  mpirun -n 8 learner 'environment.servers=[127.0.0.1:5555]'
"""
_SUMMARIES = {
    "train": "Train an agent.",
    "test": "Evaluate the last checkpoint of a run.",
    "viewer": "Watch a run or an env server in a browser, or record it.",
    "envserver": "Serve environments to one run after another.",
    "learner": "Train as one rank under mpirun. It takes what `train` takes.",
    "actor": "Join a run that is under way, and take over some of its groups.",
    "keygen": "Make the key that lets machines talk to each other.",
}


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _parser(command: str, program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=program,
        description=_SUMMARIES[command],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new option could break a script that shortened an old one
    )
    add = parser.add_argument
    if command == "envserver":
        add("env", metavar="ENV", help="a preset, a Gymnasium id, module:Class or file.py:make_env")
        add("--envs", type=_count, default=8, metavar="N", help="environments on offer (8)")
        add("--workers", type=_count, metavar="N", help="processes that step them (one a core)")
        add("--bind", default="127.0.0.1:*", metavar="ADDRESS", help="loopback, on any free port")
        add("--worker-ports", metavar="FIRST-LAST", help="ports for the workers (any free ones)")
        add("--isolate", action="store_true", help="a process and a folder for each environment")
        add("--kwarg", action="append", default=[], metavar="KEY=VALUE", help="an argument of ENV")
        add("--wrapper", action="append", default=[], help="Name, module:Class or Name(arguments)")
        add("--max-episode-steps", type=_count, metavar="N", help="truncate episodes here")
        add("--vectorize", choices=["auto", "scalar"], help="scalar never uses a native vector")
    elif command == "test":
        add("words", nargs="+", metavar="RUN", help="run folders, and KEY=VALUE overrides")
        add("--episodes", type=_count, metavar="N", help="episodes to play (testing.episodes)")
        add("--video", metavar="FILE.mp4", help="also film one episode")
    elif command == "viewer":
        add("target", metavar="TARGET", help="a run's folder, or an env server's address")
        add("--port", type=_port, default=0, metavar="N", help="of the page (any free one)")
        add("--envs", type=_count, default=16, metavar="N", help="environments shown, at most (16)")
        add("--fps", type=_count, default=30, metavar="N", help="frames a second, at most (30)")
        add("--record", metavar="FILE.mp4", help="write a video instead of serving a page")
        add("--seconds", type=_seconds, metavar="S", help="how long to record (until the run ends)")
    elif command == "actor":
        add("target", metavar="ADDRESS", help="the address that the run printed, or its folder")
        own_code = "the module or file of the run's own agent or network"
        add(
            "--import", dest="imports", action="append", default=[], metavar="MODULE", help=own_code
        )
        add("--connect-timeout", type=_seconds, metavar="S", help="60, or 600 under Slurm")
    elif command != "keygen":
        add("--resume", metavar="RUN", help="continue this run, with any overrides on top")
        add("overrides", nargs="*", metavar="KEY=VALUE", help="a setting, such as agent.lr=1e-3")
        parser.epilog = _TRAIN_EXAMPLES
    if command != "keygen":
        add("--insecure", action="store_true", help="do without the key: no encryption, no check")
    return parser


def _run(command: str, program: str, words: Sequence[str]) -> NoReturn:
    arguments = _parser(command, program).parse_intermixed_args(words)
    # Before NumPy loads, or its pool of threads would spin up only to be held to one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        if getattr(arguments, "insecure", False):
            importlib.import_module("rollcast.proto.keys").allow_insecure()
        module = importlib.import_module(f"rollcast.cli.{command.replace('learner', 'train')}")
        sys.exit(module.run(arguments))
    except RollcastError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def rollcast() -> NoReturn:
    command, *words = sys.argv[1:] or ["--help"]
    if command in _SUMMARIES:
        _run(command, f"rollcast {command}", words)
    if command not in ("-h", "--help"):
        sys.exit(f"error: There is no command {command!r}. {suggest(command, _SUMMARIES)}")
    print("usage: rollcast COMMAND [--help] ...\n\ncommands:")
    print("\n".join(f"  {name:<11}{summary}" for name, summary in _SUMMARIES.items()))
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
