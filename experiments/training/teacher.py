"""Gives a student its teacher: another run's policy, or the user's code."""

import hashlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from rollcast.accel.devices import load_backend
from rollcast.actors.job import agent_code
from rollcast.agents.bases.student import Student, Teacher, names_code
from rollcast.agents.common.interface import Agent
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.evaluation.loading import one_team, trained_agent
from rollcast.experiments.evaluation.trained_policy import TrainedPolicy
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.sets import plain_value
from rollcast.proto.spaces import (
    Leaves,
    category_counts,
    flatten,
    mask_size,
    parts_of,
    plain_space,
    short_repr,
    unflatten,
)
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import digest
from rollcast.runtime.imports import load_object, module_of
from rollcast.runtime.imports.sources import digests_of, is_installed


def load_teacher(student: Agent) -> None:
    if not isinstance(student, Student):
        return
    if not (name := student.config.teacher):
        raise RollcastError(
            "This agent needs agent.teacher=RUN, or agent.teacher=file.py:function."
        )
    space = plain_space(student.description.observation_space)
    if (key := student.config.teacher_key) and key not in parts_of(space):
        raise RollcastError(f"agent.teacher_key={key} is not a key of {short_repr(space)}.")
    shown = parts_of(space).get(key, space)
    if not names_code(name):
        student.teacher = _from_run(student, shown)
        return
    code = load_object(name)
    code = code() if isinstance(code, type) else code
    predict = getattr(code, "predict", None) or _row_by_row(code, student, shown)
    sha256 = _digest(digests_of([module_of(name)]), name.rpartition(":")[2], key)
    act = partial(_act, student, predict, student.description.stack)
    student.teacher = Teacher(act, sha256, None)


def _from_run(student: Student, shown: spaces.Space) -> Teacher:
    run = RunFolder.find_one(student.config.teacher)
    checkpoint = run.checkpoint(student.config.teacher_checkpoint)
    whole = trained_agent(for_test(run, {}), checkpoint)[0]
    agent, own = one_team(whole, None, "a run with one team")
    weights = own(checkpoint.weights)
    ours = student.description
    theirs = getattr(agent, "policy_features", agent).description
    wanted = plain_space(theirs.observation_space)
    if isinstance(wanted, spaces.Dict) and isinstance(shown, spaces.Dict):
        shown = spaces.Dict({key: part for key, part in shown.items() if key in wanted.spaces})
    needs_more = theirs.stack > ours.stack or theirs.masked > ours.masked
    if needs_more or shown != wanted or theirs.action_space != ours.action_space:
        raise RollcastError(
            f"The teacher {run.path} cannot play here.\n  It takes {theirs.spaces_text}\n  and "
            f"this has {ours.spaces_text}\nKeep what the teacher reads in the observation. If that "
            "lies under one key, give agent.teacher_key=KEY."
        )
    policy = TrainedPolicy(agent, agent.policy(load_backend(), weights), dict, 0, [])
    arrays = digest(*(weights[name] for name in sorted(weights)))
    sha256 = _digest(agent_code(agent.config.model_dump()), arrays, student.config.teacher_key)
    act = partial(_act, student, policy.predict, theirs.stack)
    return Teacher(act, sha256, checkpoint.counters.steps)


def _digest(code: dict[str, str], *others: str | None) -> bytes:
    """Hash a teacher's own code and settings, leaving out installed packages."""
    own = sorted(text for module, text in code.items() if not is_installed(module))
    return hashlib.sha256(repr([own, others]).encode()).digest()


def _row_by_row(function: Any, student: Student, shown: spaces.Space) -> Callable[..., Any]:
    """Return a `predict` for a function from one observation to one action."""
    if not callable(function):
        raise RollcastError(f"{student.config.teacher} must be a function, or have `predict`.")
    batch = batch_space(shown)
    actions = student.description.action_space
    takes_mask = "action_mask" in inspect.signature(function).parameters

    def predict(observation: Any, action_masks: Any = None, **_: Any) -> tuple[Any, None]:
        chosen = []
        for row, one in enumerate(iterate(batch, observation)):
            has_mask = takes_mask and action_masks is not None
            mask = {"action_mask": action_masks[row]} if has_mask else {}
            chosen.append(flatten(actions, function(one, **mask)))
        return unflatten(actions, zip(*chosen, strict=True)), None

    return predict


def _act(
    student: Student, predict: Any, stack: int, leaves: Leaves, state: Any, first: np.ndarray
) -> tuple[Leaves, Any]:
    """Return the teacher's checked actions and next state, given the latest `stack` frames."""
    description = student.description
    latest = (x[:, -1] if stack == 1 else x[:, -stack:] for x in leaves)
    space = description.observation_space
    observation = plain_value(space, unflatten(space, latest))
    if key := student.config.teacher_key:
        observation = observation[key]
    masks = {"action_masks": leaves[-1][:, -1].copy()} if description.masked else {}
    action, state = predict(
        observation, state=state, episode_start=first, deterministic=True, **masks
    )
    parts = zip(description.action_leaves, flatten(description.action_space, action), strict=True)
    flags = None if description.mask_leaf is None else leaves[description.mask_leaf][:, -1]
    return tuple(
        _checked(np.array(x, float), space, len(first), flags) for space, x in parts
    ), state


def _checked(action: np.ndarray, space: Any, rows: int, flags: np.ndarray | None) -> np.ndarray:
    """Return one leaf of the teacher's actions, clipped if it is a Box."""
    fits = action.shape[:1] == (rows,) and action.size == rows * np.prod(space.shape)
    if fits and isinstance(space, spaces.Box) and np.isfinite(action).all():
        return action.reshape(rows, *space.shape).clip(space.low, space.high)
    index = action.reshape(rows, -1) - np.ravel(getattr(space, "start", 0)) if fits else action
    counts = category_counts(space) if mask_size(space) else np.array(2)
    if not (fits and ((index >= 0) & (index < counts) & (index == index.round())).all()):
        raise RollcastError(
            f"The teacher must give actions in {short_repr(space)}, and for {rows} observations it "
            f"gave {action.tolist()!s:.200}."
        )
    if flags is not None:
        allowed = flags.reshape(rows, -1) != 0
        starts = np.cumsum(counts) - counts
        is_allowed = np.take_along_axis(allowed, index.astype(int) + starts, 1)
        if (np.logical_or.reduceat(allowed, starts, 1) & ~is_allowed).any():
            raise RollcastError(
                "The teacher chose an action that the mask forbids. A function gets the mask from "
                "`info` if it has an argument action_mask."
            )
    return action.reshape(rows, *space.shape)
