"""An environment whose copies or seeds give the same episodes does not pass unnoticed."""

import numpy as np
import pytest
import torch
from processes import ENVS

from rollcast.envserver.check.copies import CopyWatch

SIMULATORS = ENVS.with_name("batched_envs.py")


@pytest.fixture(autouse=True)
def short_play(monkeypatch):
    monkeypatch.setattr("rollcast.envserver.check.random_play._MAX_STEPS", 30)


@pytest.mark.parametrize(
    ("arguments", "same"),
    [
        *((f"Start|source={x}", "seeds") for x in ("own", "hidden", "reseeded", "own noise")),
        ("Twins", "copies"),
        *((f"Start|source={x}", "") for x in ("seeded", "levels")),
        ("Clock", ""),
        ("IsaacClock", ""),
        ("six_clocks", ""),
        ("Wages|mode=NextStep", ""),
    ],
)
def test_check_fails_only_what_should_differ(cli, arguments, same):
    name, *kwargs = arguments.split("|")
    flags = [f"--kwarg={x}" for x in kwargs]
    output = cli.run("rollcast", "check", f"{SIMULATORS}:{name}", *flags, status=int(bool(same)))
    assert (f"THE SAME episodes from different {same}." if same else "repeats") in output


@pytest.mark.slow
@pytest.mark.parametrize(("source", "warns"), [("own", 1), ("seeded", 0), ("levels", 0)])
def test_training_says_so_once(cli, source, warns):
    run = cli.train(
        f"environment.id={SIMULATORS}:Start",
        f"environment.kwargs.source={source}",
        "agent={unroll:4,epochs:1,hidden:[8]}",
        "training.steps=160",
    )
    assert run.output.count("the same sequence of episodes") == warns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "warns"), [("own", 1), ("reseeded", 1), ("seeded", 0), ("grid", 0)]
)
def test_training_notices_one_group_that_ignores_its_seed(cli, source, warns):
    run = cli.train(
        f"environment.id={SIMULATORS}:Scattered",
        f"environment.kwargs.source={source}",
        "agent={unroll:4,epochs:1,hidden:[8]}",
        "training.steps=32",
    )
    assert run.output.count("seems to ignore its seed") == warns


@pytest.mark.parametrize("are_copies", [False, True])
def test_copies_are_seen_in_rollouts_that_stay_on_a_device(are_copies):
    frames = torch.arange(18.0).reshape(9, 2, 1)
    frames = frames[:, [0, 0]] if are_copies else frames
    assert CopyWatch().sees_copies(0, (frames,), np.zeros((9, 2))) == are_copies
