"""Turns a game's rollouts into each team's transitions, and packs those for a learner.

A player's transition runs from one of its actions to its next turn, or to its end, and has every
reward in between. Packed end to end, transitions make an ordinary rollout with no gaps. Wherever a
player's sequence is broken off, the step is marked as truncated, so that it bootstraps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.teams.policy import IS_CURRENT
from rollcast.agents.teams.roster import Team, team_part
from rollcast.proto.codec import numbered, prefixed, unprefixed
from rollcast.proto.description import REWARD_LEAF, STATUS_LEAF, Status
from rollcast.proto.spaces import Leaves


class OpenActions(NamedTuple):
    """Each seat's latest action, if its transition was not finished when a rollout ended."""

    is_open: np.ndarray
    reward: np.ndarray
    """The reward that has arrived since that action."""
    arrays: NamedArrays
    """The observation that the action was chosen on, and what the policy recorded."""


def frames_after(rollout: Rollout, leaf: int) -> np.ndarray:
    """Return the [T, B, ...] values of a leaf that each step led to, before any reset."""
    after = rollout.frames[leaf][1:].copy()
    after[rollout.ended] = rollout.final_frames[leaf]
    return after


def team_transitions(
    rollout: Rollout, team: Team, earlier: OpenActions | None, with_state: bool = False
) -> tuple[NamedArrays, OpenActions]:
    """Return the transitions that finish in a rollout, seat after seat, and the actions left open.

    `earlier` is what the group's last rollout left open.
    """
    unroll = len(rollout.reward)
    members = len(team.players)

    def by_seat(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, *array.shape[3:])

    def observations(leaves: Sequence[np.ndarray]) -> Leaves:
        own = [x[:, :, team.rows] for x in leaves[team.layout.observation]]
        own += [leaves[-1][:, :, None].repeat(members, 2)] if with_state else []
        return tuple(map(by_seat, own))

    after = [frames_after(rollout, leaf) for leaf in range(len(rollout.frames))]
    status = after[STATUS_LEAF][:, :, team.players]
    # A game that ends takes any player who is still in it along.
    game_status = np.where(rollout.terminated, Status.TERMINATED, Status.TRUNCATED)[..., None]
    is_taken_along = rollout.ended[..., None] & (status < Status.TERMINATED)
    status = by_seat(np.where(is_taken_along, game_status, status))
    reward = by_seat(after[REWARD_LEAF][:, :, team.players])
    is_acting = rollout.frames[STATUS_LEAF][:-1] == Status.ACTING
    acted = by_seat((is_acting & rollout.recorded[IS_CURRENT])[:, :, team.players])
    arrays = numbered("frames", observations([leaf[:-1] for leaf in rollout.frames]))
    recorded = team_part(team.name, rollout.recorded)
    arrays |= prefixed("recorded", {key: by_seat(x) for key, x in recorded.items()})

    # Row 0 stands for the earlier rollout. After a fault the games are new, so nothing is open.
    seats = np.arange(acted.shape[1])
    if earlier is None:
        blank = {key: x[0] for key, x in arrays.items()}
        earlier = OpenActions(np.zeros(len(seats), bool), np.zeros(len(seats)), blank)
    acted = np.vstack([earlier.is_open & (rollout.age[0] > 0).repeat(members), acted])
    arrays = {key: np.concatenate([earlier.arrays[key][None], x]) for key, x in arrays.items()}
    totals = np.vstack([np.zeros(len(seats)), earlier.reward, reward]).cumsum(axis=0)
    rows = np.arange(unroll + 1)[:, None]
    finishes = np.vstack([np.zeros(len(seats), bool), status != Status.WAITING])
    finish_row = np.minimum.accumulate(np.where(finishes, rows, unroll + 1)[::-1])[::-1]

    seat, first = (acted & (finish_row <= unroll)).T.nonzero()
    last = finish_row[first, seat]
    ending = status[last - 1, seat]
    is_seats_last = np.diff(seat, append=-1) != 0
    terminated = ending == Status.TERMINATED
    transitions = {key: x[first, seat] for key, x in arrays.items()}
    transitions |= numbered("next_frames", [x[last - 1, seat] for x in observations(after)])
    transitions["reward"] = (totals[last + 1, seat] - totals[first, seat]).astype(np.float32)
    transitions["terminated"] = terminated
    transitions["truncated"] = ((ending == Status.TRUNCATED) | is_seats_last) & ~terminated

    is_open = acted & (finish_row > unroll)
    row = is_open.argmax(axis=0)
    waiting = {key: x[row, seats] for key, x in arrays.items()}
    so_far = np.where(is_open.any(axis=0), totals[-1] - totals[row, seats], 0)
    return transitions, OpenActions(is_open.any(axis=0), so_far, waiting)


def packed(transitions: NamedArrays, length: int, width: int, group: int, steps: int) -> Rollout:
    """Return the first `length * width` transitions as a rollout, filled column by column."""
    grid = {
        key: np.ascontiguousarray(
            x[: length * width].reshape(width, length, *x.shape[1:]).swapaxes(0, 1)
        )
        for key, x in transitions.items()
    }
    terminated = grid["terminated"]
    truncated = grid["truncated"].copy()
    truncated[-1] = ~terminated[-1]
    ended = terminated | truncated
    rows = np.arange(length + 1)[:, None]
    starts = np.vstack([np.ones(width, bool), ended])
    return Rollout(
        group=group,
        version=0,
        frames=tuple(np.concatenate([x, x[-1:]]) for x in unprefixed("frames", grid).values()),
        age=(rows - np.maximum.accumulate(rows * starts)).astype(np.int32),
        reward=grid["reward"],
        terminated=terminated,
        truncated=truncated,
        final_frames=tuple(x[ended] for x in unprefixed("next_frames", grid).values()),
        recorded=unprefixed("recorded", grid),
        game_steps=steps,
    )


def game_returns(rollout: Rollout, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the [games, players] returns of the games that ended, and the [B, players] so far.

    `before` is the second result for the group's last rollout. Games are in the order of `ended`.
    """
    totals = np.cumsum(
        [before * (rollout.age[0] > 0)[:, None], *frames_after(rollout, REWARD_LEAF)], 0
    )
    totals = np.concatenate([np.zeros_like(totals[:1]), totals])
    rows = np.arange(2, len(totals))[:, None]
    # For each step, the row of `totals` at which its game began, and then the same for the next.
    began = np.maximum.accumulate(np.vstack([np.zeros(len(before), int), rows * rollout.ended]))
    step, env = rollout.ended.nonzero()
    ended = totals[step + 2, env] - totals[began[step, env], env]
    return ended, totals[-1] - totals[began[-1], np.arange(len(before))]
