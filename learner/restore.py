"""Loads a checkpoint into a learner: all of it to resume a run, or its weights to start one."""

from collections.abc import Callable, Sequence

from rollcast.agents.common.interface import Learner, NamedArrays
from rollcast.agents.data.datasets import layout_of
from rollcast.agents.data.stand_in import NO_ENVIRONMENT
from rollcast.agents.teams.learner import TeamsLearner
from rollcast.learner.checkpoints import Checkpoint
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import digest

_NOT_INHERITED = "optimizer.", "pool.", "assessment.", "teacher."
Transfer = Callable[[NamedArrays, NamedArrays], NamedArrays]
"""Takes another agent's state and a learner's own, and returns the state to start from."""


def check_fits(checkpoint: Checkpoint, description: Description) -> None:
    """Raise unless the checkpoint's policy can play the environment that is described."""
    both = checkpoint.description, description
    interfaces = [x.interface for x in both]
    if NO_ENVIRONMENT in (x.name for x in both):  # data does not show the true bounds
        interfaces = [
            (layout_of(x.stacked_space), layout_of(x.action_space), x.masked) for x in both
        ]
    if interfaces[0] != interfaces[1]:
        raise RollcastError(
            f"The policy cannot play this environment.\n  It was trained on "
            f"{checkpoint.description}\n  and this is {description}\n"
            "Give the same id, arguments and wrappers."
        )


def init_weights_from(
    checkpoint: Checkpoint,
    learner: Learner,
    transfer: Transfer | None = None,
    is_misplaced: bool = False,
) -> None:
    """Load the weights and normalisers for a new run, and leave the optimisers and any pool fresh.

    `transfer` is used if the state has other sizes, or is known to be in another order.
    """
    learner.expect(checkpoint.state)
    fresh = learner.state()
    trained = checkpoint.state
    state = {name: x for name, x in trained.items() if not name.startswith(_NOT_INHERITED)}
    state |= {name: x for name, x in fresh.items() if name.startswith(_NOT_INHERITED)}
    if isinstance(learner, TeamsLearner):
        state = learner.with_own_frozen_teams(state)
    if transfer and (is_misplaced or _shapes(state) != _shapes(fresh)):
        state = transfer(trained, fresh)
    _restore(checkpoint, learner, state, 0)


def resume_from(
    checkpoint: Checkpoint, learner: Learner, replay_envs: Sequence[int], count: int
) -> None:
    """Load everything for a resume, with the replay of `replay_envs` if the checkpoint has it.

    `count` is the number of environments in the whole run.
    """
    learner.expect(checkpoint.state)
    _restore(checkpoint, learner, checkpoint.state, checkpoint.counters.steps)
    if not (replay_envs and checkpoint.replay_envs):
        return
    try:
        if checkpoint.replay_envs != count:
            raise ValueError(f"it is of {checkpoint.replay_envs} environments, not {count}")
        for column, env in enumerate(replay_envs):
            learner.restore_experience(column, checkpoint.experience(env))
    except ValueError as error:
        raise RollcastError(
            f"The replay in {checkpoint.path} does not fit: {error}. Keep environment.count and "
            "agent.buffer_size as they were, or go on from an empty buffer with "
            "checkpoint.replay=false."
        ) from None


def _shapes(state: NamedArrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in state.items()}


def _restore(checkpoint: Checkpoint, learner: Learner, state: NamedArrays, steps: int) -> None:
    """Load `state`, checking that its shapes fit and that the learner really took it."""
    ours = _shapes(learner.state())
    theirs = _shapes(state)
    if different := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise RollcastError(
            f"{checkpoint.path} does not fit this agent: its {different[0]} is "
            f"{theirs.get(different[0], 'absent')}, and here {ours.get(different[0], 'absent')}. "
            "Give the agent the network, optimiser and normalisers that its config.yaml has."
        )
    learner.restore(state, steps)
    if any(digest(array) != digest(state[name]) for name, array in learner.state().items()):
        raise RollcastError(
            f"{type(learner).__name__} did not take the checkpoint's state. Have its `state` "
            "return its own arrays, or give it a `restore(state, steps)`."
        )
