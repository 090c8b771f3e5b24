"""Each command's options. Nothing here imports a library, so `--help` is instant."""

import argparse
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from rollcast.runtime.release import release

_TRAIN_EXAMPLES = """examples:
  rollcast train                                   PPO on CartPole
  rollcast train environment=pong seed=3           a preset
  rollcast train environment.id=my_env.py:make_env training.steps=200000
  rollcast train -m agent=a2c,ppo agent.lr=1e-3,3e-4 num_replicas=3
  mpirun -n 8 learner 'environment.servers=[127.0.0.1:5555]'
"""
_TUNE_EXAMPLES = """examples:
  rollcast tune environment=pendulum               the usual ranges for the agent
  rollcast tune 'agent.lr=log(1e-5,1e-2)' agent.epochs=4,10 tune.trials=30
  rollcast tune 'agent.gamma=uniform(0.9,0.999)' 'agent.epochs=int(1,10)' tune.method=population
"""
_PRESETS = "your own presets, as DIR/SECTION/NAME.yaml"
_CHECKPOINT = "best, last or a number of steps (the best, if the run was validated)"
SUMMARIES = {
    "train": "Train an agent, or a sweep of them.",
    "tune": "Search for good settings.",
    "test": "Evaluate runs.",
    "info": "Compare runs, in a table and curves.",
    "export": "Write a run's policy as ONNX or as C.",
    "optimize": "Shrink a C or LLVM file with a run of environment=llvm.",
    "profile": "Say where a run's time went and what to change, or read an XRT summary.",
    "compose": "Choose the devices and processes for a job.",
    "check": "Try an environment, or hold an env server to the protocol.",
    "viewer": "Watch a run, a sweep or an env server in a browser, or record it.",
    "envserver": "Serve environments to one run after another.",
    "learner": "Train as one rank under mpirun. It takes what `train` takes.",
    "actor": "Join a run that is under way, and take over some of its groups.",
    "keygen": "Make the key that lets machines talk to each other.",
    "devices": "List the devices that are here.",
    "fpga": "Generate a policy's kernel for an FPGA, or build one to try without a board.",
}


def print_version() -> NoReturn:
    print(f"rollcast {release()}")
    sys.exit(0)


class _Version(argparse.Action):
    """The `--version` action. Unlike argparse's own, it hashes the source only when it is used."""

    def __call__(self, *_: object, **__: object) -> NoReturn:
        print_version()


def _count(text: str) -> int:
    with suppress(ValueError):
        if (count := float(text)) >= 1 and count.is_integer():
            return int(count)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")


def _counts(text: str) -> list[int]:
    parts = text.split(",")
    if any(part.strip().startswith("0") for part in parts[1:]):
        raise argparse.ArgumentTypeError(f"{text!r} is a list. Write 1000 without a comma")
    return list(map(_count, parts))


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 20 or 0.5")


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _job(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a setting, such as agent.lr=1e-3")
    add("--config-path", metavar="RUN", help="start from this run's settings, or a YAML file's")
    add("--config-dir", metavar="DIR", help=_PRESETS)
    add("--from-zoo", metavar="FILE", help="start from an RL Baselines3 Zoo file, such as ppo.yml")


def _tune(parser: ArgumentParser) -> None:
    parser.add_argument("--resume", metavar="SEARCH", help="continue a search")
    _job(parser)
    parser.epilog = _TUNE_EXAMPLES


def _train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--multirun", action="store_true", help="sweep the values that have commas")
    add("--resume", metavar="RUN", help="continue a run, or a sweep's unfinished jobs")
    add("--trace", action="store_true", help="write trace.json, a timeline for Perfetto")
    add("--settings", default="{}", help=argparse.SUPPRESS)  # from a launcher to its ranks
    _job(parser)
    parser.epilog = _TRAIN_EXAMPLES


def _test(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="RUN", help="folders to search (runs), and KEY=VALUE overrides")
    add("--checkpoint", metavar="WHICH", help=_CHECKPOINT)
    add("--stochastic", action="store_true", help="draw actions as in training")
    add("--no-cache", action="store_true", help="play again, though nothing has changed")
    add("--config-dir", metavar="DIR", help=_PRESETS)
    add("--episodes", type=_count, metavar="N", help="episodes to play (testing.episodes)")
    add("--search", type=int, metavar="N", help="simulations of tree search for each action")
    add("--video", metavar="FILE.mp4", help="also film one episode")
    add("--record", metavar="DIR", help="also write the episodes, as a Minari data set")
    add(
        "--against",
        metavar="OPPONENT",
        help="a run, `random`, `human` or file.py:Player, to play",
    )
    add("--against-checkpoint", metavar="WHICH", help="the checkpoint of that other run")


def _info(parser: ArgumentParser) -> None:
    add = parser.add_argument
    at = parser.add_mutually_exclusive_group().add_argument
    add("folders", nargs="*", metavar="DIR", help="folders to search (runs)")
    at("--steps", type=_count, metavar="N", help="compare here (as far as all have got)")
    at("--seconds", type=_seconds, nargs="?", const=0.0, metavar="S", help="or at equal time")
    add("--format", choices=["table", "csv", "json", "latex"], default="table")
    add("--plot", metavar="FILE", help="a PNG, PDF or SVG file (curves.png in the first DIR)")
    add("--iqm", action="store_true", help="give each method's interquartile mean instead")
    add("--scales", metavar="FILE.csv", help="each environment's low and high return, for that")


def _export(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("file", metavar="FILE", help="NAME.onnx, or NAME.c, which also writes NAME.h")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="agent.network, if its file has moved")
    add("--team", metavar="NAME", help="whose policy, in a game with several teams")
    add("--checkpoint", metavar="WHICH", help=_CHECKPOINT)


def _optimize(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("file", metavar="FILE", help="a .c, .ll or .bc file")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="environment.kwargs.clang_flags=-Iinc")
    add("--out", required=True, metavar="OUT", help="NAME.ll or NAME.bc; its passes go in OUT.sh")
    add("--search", type=int, default=0, metavar="N", help="simulations for each step (0)")
    add("--checkpoint", metavar="WHICH", help=_CHECKPOINT)


def _profile(parser: ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN", help="a run's folder, or XRT's summary.csv")
    parser.add_argument("--json", action="store_true", help="print it for a script")


def _compose(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _job(parser)
    add("--out", default="mapping.json", metavar="FILE", help="where the choice goes (%(default)s)")
    add("--json", action="store_true", help="print it for a script")
    add("--round-trip-ms", type=_positive, metavar="MS", help="to the servers (as measured)")
    add("--mbit", type=_positive, metavar="RATE", help="of the link to them all (as measured)")
    add("--nodes", type=_counts, default=[], metavar="N,...", help="forecast for so many servers")
    add("--latencies", metavar="PT.csv", help="plan from PEARL's tables, and measure nothing")
    add("--links", metavar="BW.csv", help="the other of those tables")
    add("--fpga", metavar="SPEC.json", help="add a modelled FPGA to them")
    add("--train-batch", type=_count, metavar="N", help="with tables (a replay agent's, or 512)")
    add("--insert-batch", type=_count, metavar="N", help="with tables (a replay agent's, or 256)")


def _check(parser: ArgumentParser) -> None:
    _environment(parser, "an environment as `envserver` takes it, or a server's address")
    parser.add_argument(
        "--timeout", type=_seconds, default=60.0, metavar="S", help="for a reply (60)"
    )


def _viewer(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="a run, a sweep, a search or an env server's address")
    add("--port", type=_port, default=0, metavar="N", help="of the page (any free one)")
    add("--envs", type=_count, default=16, metavar="N", help="environments shown, at most (16)")
    add("--fps", type=_count, default=30, metavar="N", help="frames a second, at most (30)")
    add("--record", metavar="FILE.mp4", help="write a video instead of serving a page")
    add("--seconds", type=_seconds, metavar="S", help="how long to record (until the run ends)")


def _envserver(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _environment(parser, "a preset, a Gymnasium id, module:Class or file.py:make_env")
    add("--envs", type=_count, default=8, metavar="N", help="environments on offer (8)")
    add("--workers", type=_count, metavar="N", help="processes that step them (one a core)")
    add("--bind", metavar="ADDRESS", help="loopback, on any free port")
    add("--worker-ports", metavar="FIRST-LAST", help="ports for the workers (any free ones)")
    add("--dialect", choices=["rollcast", "cpprl"], help="cpprl is pytorch-cpp-rl's, on port 10201")
    add("--remove-normalizers", action="store_true", help="leave Normalize* wrappers to the agent")


def _environment(parser: ArgumentParser, what: str) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help=what)
    add("--isolate", action="store_true", help="a process and a folder for each environment")
    add("--kwarg", action="append", default=[], metavar="KEY=VALUE", help="an argument of ENV")
    add("--wrapper", action="append", default=[], help="Name, module:Class or Name(arguments)")
    add("--max-episode-steps", type=_count, metavar="N", help="truncate episodes here")
    add("--state", action="store_true", help="send a game's state() too, for critics")
    add("--vectorize", choices=["auto", "scalar"], help="scalar: no compiled or native vector")


def _actor(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="ADDRESS", help="the address that the run printed, or its folder")
    own_code = "the module or file of the run's own agent or network"
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help=own_code)
    add("--connect-timeout", type=_seconds, metavar="S", help="60, or 600 under Slurm")
    add("--inference", default="auto", metavar="DEVICE", help="cpu, cuda[:N] or opencl[:N] (cpu)")
    add("--bitstream", metavar="FILE", help="a prebuilt OpenCL binary to act through")


def _fpga(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser(
        "generate", help="write a Vitis project", allow_abbrev=False
    ).add_argument
    add("device_spec", metavar="DEVICE_SPEC", help="an FGYM device.in")
    add("algo_spec", metavar="ALGO_SPEC", help="an FGYM algo.in")
    add("env", metavar="ENV", nargs="?", help="cartpole or pong, or an id of either")
    add("--out", required=True, metavar="DIR", help="where the project goes")
    add("--run", metavar="RUN", help="take the network from this run instead")
    add("--replay", action="store_true", help="add the sum-tree kernel")
    add(
        "--target",
        choices=["hw_emu", "hw", "sw_emu"],
        default="hw_emu",
        help="what make builds (hw_emu); sw_emu needs a Vitis before 2025.1",
    )
    add("--profile", action="store_true", help="turn XRT's profiling on")
    add("--force", action="store_true", help="write over files that differ")
    add = actions.add_parser(
        "emulate", help="build top.bin with OpenCL", allow_abbrev=False
    ).add_argument
    add("folder", metavar="DIR", help="a generated project")
    add("--device", default="opencl", help="opencl[:N], as `rollcast devices` lists them")


_NETWORKED = {
    "train": _train,
    "learner": _train,
    "tune": _tune,
    "test": _test,
    "viewer": _viewer,
    "envserver": _envserver,
    "actor": _actor,
    "compose": _compose,
    "check": _check,
}
_LOCAL = {"info": _info, "export": _export, "optimize": _optimize, "profile": _profile}


def read_options(command: str, program: str, words: Sequence[str]) -> argparse.Namespace:
    parser = ArgumentParser(
        prog=program,
        description=SUMMARIES[command],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new option could break a script that shortened an old one
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="name this build"
    )
    if command == "fpga":
        _fpga(parser)
        return parser.parse_args(words)
    if command in _LOCAL:
        _LOCAL[command](parser)
    if command in _NETWORKED:
        _NETWORKED[command](parser)
        parser.add_argument(
            "--insecure", action="store_true", help="do without the key: no encryption, no check"
        )
    return parser.parse_intermixed_args(words)
