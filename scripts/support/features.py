"""Each feature beside its peer or its floor, at a usual size and at ten times that.

A row is a generator of a size, 1 or 10. It sets up, yields the two sides' work, and cleans up.
Its title has in bold what the size multiplies.
"""

import csv
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from peers import features as peers
from support.runs import ROLLCAST, output_of, served
from support.workloads import SUPPORT

from rollcast.runtime.progress import RETURN, SECONDS, STEPS

Work = Callable[[], object]
Sides = Iterator[tuple[Work, Work]]
_BIN = Path(sys.executable).parent
_ENVS = f"environment.count={peers.ENVS}"
_ARM = f"environment.id=gymnasium:{peers.ARM}", _ENVS  # an id with its package selects no preset
_CAMERA = f"environment.id={SUPPORT / 'camera_env.py'}:Camera", _ENVS
_SENSORS = f"{SUPPORT / 'dict_env.py'}:Sensors"
_STEPS = 8192
_SB3 = "Stable-Baselines3"


class Feature(NamedTuple):
    timed: str
    peer: str
    sides: Callable[[int], Any]


FEATURES: dict[str, Feature] = {}


def feature(timed: str, peer: str) -> Callable[[Callable[[int], Sides]], None]:
    def add(sides: Callable[[int], Sides]) -> None:
        FEATURES[sides.__name__.strip("_")] = Feature(timed, peer, contextmanager(sides))

    return add


def command(*words: object) -> Work:
    return partial(output_of, *map(str, words))


def peer(function: str, *arguments: object) -> Work:
    return command(sys.executable, "-m", "peers.features", function, *arguments)


def new_run(steps: int, *settings: str) -> list[str]:
    return [*settings, f"training.steps={steps}", f"run_dir={mkdtemp(dir='.')}"]


def train(steps: int, *settings: str) -> Work:
    return command(*ROLLCAST, "train", *new_run(steps, *settings))


def trained_pair(width: int = 64) -> tuple[Path, Path]:
    """Return the folders of a short run of each side's PPO, which rows share."""
    run = Path(f"ours-{width}")
    theirs = Path(f"theirs-{width}")
    if not run.exists():
        settings = *_ARM, f"agent.hidden=[{width},{width}]", "agent.epochs=1", "training.steps=1024"
        output_of(*ROLLCAST, "train", *settings, f"run_dir={run}")
        peer("train", 0, theirs, width)()
    return run, theirs


@feature("`rollcast train`: PPO on Reacher, **8,192 steps**", _SB3)
def _train(size: int) -> Sides:
    yield train(size * _STEPS, *_ARM), peer("train", size * _STEPS, mkdtemp(dir="."))


@feature("`mpirun -n 2 learner`: the same", "`rollcast train`")
def _learner(size: int) -> Sides:
    launched = command(_BIN / "mpirun", "-n", 2, _BIN / "learner", *new_run(size * _STEPS, *_ARM))
    yield launched, train(size * _STEPS, *_ARM)


@feature("`train()` in a script: the same", "`rollcast train`")
def _script(size: int) -> Sides:
    code = f"from rollcast.experiments import train; train(*{new_run(size * _STEPS, *_ARM)})"
    yield command(sys.executable, "-c", code), train(size * _STEPS, *_ARM)


@feature("`test`: **100 episodes**", f"{_SB3}'s `evaluate_policy`")
def _test(size: int) -> Sides:
    run, theirs = trained_pair()
    ours = command(*ROLLCAST, "test", run, "--no-cache", "--episodes", 100 * size)
    yield ours, peer("test", 100 * size, theirs)


def _predictions(width: int, rows: tuple[int, ...], calls: int) -> tuple[Work, Work]:
    from rollcast.experiments import load_policy

    run, theirs = trained_pair(width)
    policy = load_policy(run)
    model, env = peers.load(theirs)
    observation = np.random.default_rng(0).normal(size=(*rows, *env.observation_space.shape))

    def repeated(predict: Callable[[], object]) -> Work:
        predict()  # the first call compiles
        return lambda: [predict() for _ in range(calls)]

    return (
        repeated(lambda: policy.predict(observation, deterministic=True)),
        repeated(lambda: model.predict(env.normalize_obs(observation), deterministic=True)),
    )


@feature("`predict`: 5,000 calls on one observation, **layers of 64**", _SB3)
def _predict(size: int) -> Sides:
    yield _predictions(64 * size, (), 5000)


@feature("`predict`: 200 calls on a **batch of 1,000**", _SB3)
def _batch(size: int) -> Sides:
    yield _predictions(64, (1000 * size,), 200)


@feature("`export` to ONNX: **layers of 64**", f"{_SB3} and `torch.onnx`")
def _onnx(size: int) -> Sides:
    run, theirs = trained_pair(64 * size)
    yield command(*ROLLCAST, "export", run, "policy.onnx"), peer("export", theirs)


@feature("`export` to C: **layers of 64**", "Importing torch")
def _c(size: int) -> Sides:
    ours = command(*ROLLCAST, "export", trained_pair(64 * size)[0], "policy.c")
    yield ours, command(sys.executable, "-c", "import torch")


@feature("`info`: **15 runs** of 2,000 rows", "pandas and Matplotlib")
def _info(size: int) -> Sides:
    run = trained_pair()[0]
    sweep = Path(f"sweep-{size}")
    with (run / "progress.csv").open() as file:
        (row,) = csv.DictReader(file)
    for number in range(0 if sweep.exists() else 15 * size):
        copy = shutil.copytree(run, sweep / f"config-{number // 5}/replica-{number % 5}")
        config = copy / "config.yaml"
        config.write_text(config.read_text().replace("unroll: ", f"unroll: {1 + number // 5}"))
        returns = np.random.default_rng(number).normal(size=2000).cumsum()
        with (copy / "progress.csv").open("w") as file:
            log = csv.DictWriter(file, row)
            log.writeheader()
            log.writerows(
                row | {STEPS: 2048 * n, SECONDS: n, RETURN: x} for n, x in enumerate(returns, 1)
            )
    yield command(*ROLLCAST, "info", sweep), peer("info", sweep)


@feature("`tune`: **4 trials** of 2,048 steps", f"Optuna and {_SB3}")
def _tune(size: int) -> Sides:
    search = "agent.lr=log(1e-5,1e-2)", f"tune.trials={4 * size}", "tune.best=0", "tune.prune=false"
    ours = command(*ROLLCAST, "tune", *new_run(2048, *_ARM, *search))
    yield ours, peer("tune", 4 * size, 2048)


@feature("`check`: a Dict of **4 keys**", "Gymnasium's `check_env`, and as many steps")
def _check(size: int) -> Sides:
    ours = command(*ROLLCAST, "check", _SENSORS, f"--kwarg=keys={4 * size}")
    yield ours, peer("check", 4 * size, 6000)


@feature("`RemoteVectorEnv`: 300 steps of **8 Reachers**", "`SyncVectorEnv`")
def _remote(size: int) -> Sides:
    def stepped(env: gym.vector.VectorEnv) -> Work:
        env.reset(seed=0)
        action = env.action_space.sample()
        return lambda: [env.step(action) for _ in range(300)]

    with (
        served(f"gymnasium:{peers.ARM}", f"--envs={8 * size}") as remote,
        closing(gym.make_vec(peers.ARM, 8 * size, "sync")) as local,
    ):
        yield stepped(remote), stepped(local)


@feature("A resume: DQN loads **4,800 images** (100 MB), takes a round and saves", _SB3)
def _resume(size: int) -> Sides:
    steps = 4800 * size
    folder = Path(mkdtemp(dir="."))
    fills = "agent=dqn", f"agent.buffer_size={steps}", f"agent.warmup_steps={2 * steps}"
    output_of(
        *ROLLCAST, "train", *_CAMERA, *fills, f"training.steps={steps}", f"run_dir={folder}/a"
    )
    peer("resume", steps, folder)()
    ours = command(*ROLLCAST, "train", "--resume", folder / "a", f"training.steps={steps + 32}")
    yield ours, peer("resume", steps, folder)
    shutil.rmtree(folder)


@feature("A game: PPO on `simple_tag`, **2,048 steps**", "Importing torch, and random play")
def _game(size: int) -> Sides:
    yield train(2048 * size, "environment.id=mpe2.simple_tag_v4", _ENVS), peer("game", 2048 * size)


@feature("Hindsight: SAC on FetchPush, **640 steps**", f"{_SB3}'s `HerReplayBuffer`")
def _hindsight(size: int) -> Sides:
    settings = "agent=sac", "environment.id=FetchPush-v4", _ENVS
    learning = "agent.hindsight=future", "agent.warmup_steps=512", "agent.updates_per_step=0.0625"
    yield train(640 * size, *settings, *learning), peer("hindsight", 640 * size)


@feature("Dict observations: PPO on **4 keys**, 16,384 steps", _SB3)
def _dict(size: int) -> Sides:
    sensors = f"environment.id={_SENSORS}", f"environment.kwargs.keys={4 * size}", _ENVS
    yield train(2 * _STEPS, *sensors), peer("dicts", 4 * size, 2 * _STEPS)


@feature("IMPALA's network: PPO on 84x84 images, **128 steps**", f"{_SB3}, channels last")
def _impala(size: int) -> Sides:
    network = "agent.cnn=impala", "agent.hidden=[]"
    learning = "agent.unroll=16", "agent.minibatch=64", "agent.epochs=4"
    yield train(128 * size, *_CAMERA, *network, *learning), peer("impala", 128 * size)
