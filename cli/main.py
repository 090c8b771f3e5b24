"""The commands and their options. Each command's module is imported only when it is run."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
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
    "envserver": "Serve environments to one run after another.",
    "learner": "Train as one rank under mpirun. It takes what `train` takes.",
}


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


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
        add("--insecure", action="store_true", help="allow an address that others can reach")
        add("--kwarg", action="append", default=[], metavar="KEY=VALUE", help="an argument of ENV")
        add("--wrapper", action="append", default=[], help="Name, module:Class or Name(arguments)")
        add("--max-episode-steps", type=_count, metavar="N", help="truncate episodes here")
        add("--vectorize", choices=["auto", "scalar"], help="scalar never uses a native vector")
    elif command == "test":
        add("words", nargs="+", metavar="RUN", help="run folders, and KEY=VALUE overrides")
        add("--episodes", type=_count, metavar="N", help="episodes to play (testing.episodes)")
    else:
        add("overrides", nargs="*", metavar="KEY=VALUE", help="a setting, such as agent.lr=1e-3")
        parser.epilog = _TRAIN_EXAMPLES
    return parser


def _run(command: str, program: str, words: Sequence[str]) -> NoReturn:
    arguments = _parser(command, program).parse_intermixed_args(words)
    # Before NumPy loads, or its pool of threads would spin up only to be held to one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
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


if __name__ == "__main__":
    rollcast()
