"""Checks by random play that copying an environment shows a search no hidden information.

Information is hidden if two positions have different futures under the same actions and the same
chance, though the player to move has seen and done the same in both.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollcast.envserver.check.random_play import random_action
from rollcast.envserver.models.model import SearchError
from rollcast.envserver.models.spare import DEFINE_SAVE_STATE, Position, Spare
from rollcast.envserver.recovery.recorded_env import Start
from rollcast.runtime.seeding import stream

_EPISODES = 128
_EPISODES_WITH_NO_CHANCE = 8
_FIRST_MOVES = 4
_FUTURE_MOVES = range(12, 200)
_COMPARED_MOVES = 600
_COMPARISONS_OF_ONE = 8


def check_fair(spare: Spare, is_trusted: bool) -> None:
    """Raise if the environment hides information or, unless `is_trusted`, if it might."""
    name = spare.description.name
    first = spare.after(Start(0), ())
    if _future(spare, first) != _future(spare, first):
        raise SearchError(
            f"{name} cannot be copied for a search, since the same actions from one position gave "
            f"other results. {DEFINE_SAVE_STATE}"
        )
    positions: dict[Any, Position] = {}
    futures: dict[Any, list[Any]] = {}
    compared = Counter[Any]()
    moves = 0
    repeats = []
    for known, position, may_be_new_secret, follows_chance in _walk(spare, first, positions):
        other = positions.setdefault(known, position)
        repeats += [other is not position] * follows_chance
        is_due = may_be_new_secret and compared[known] < _COMPARISONS_OF_ONE
        if is_due and other.place != position.place:
            compared[known] += 1
            futures[known] = futures.get(known) or _future(spare, other)
            if _future(spare, position) != futures[known]:
                raise SearchError(
                    f"{name} has hidden information, so it cannot be searched fairly: a copy would "
                    "show what the player cannot see. Leave the search out."
                )
            moves += len(futures[known])
        if moves > _COMPARED_MOVES and compared.total() >= _COMPARISONS_OF_ONE and any(repeats):
            return
    if repeats and not any(repeats) and not is_trusted:
        raise SearchError(
            f"{name} may have hidden information, which a search would see: chance made each of "
            "its episodes look different, so no two could be compared. If its observations show "
            "all that chance has decided so far, give environment.fully_observed=true."
        )


def _walk(
    spare: Spare, first: Position, met: dict[Any, Position]
) -> Iterator[tuple[Any, Position, bool, bool]]:
    """Yield positions of random play, each with a hash of what its player has seen and done.

    The two flags say whether hidden state may just have been made, and whether chance has had a
    part. An episode goes on for as long as it looks like one that has been `met`.
    """
    is_game = bool(spare.description.roles)  # a player may not see the other's moves
    has_secrets = is_game
    for seed in range(_EPISODES):
        # One player repeats its actions, so that only chance parts its episodes.
        rng = stream(seed if is_game else seed % 2, "fairness")
        position = spare.after(Start(seed), ())
        has_secrets |= seed > 0 and position.place != first.place
        follows_chance = _seen(position) != _seen(first)
        drew = True
        histories = [0, 1]
        for move in range(_FUTURE_MOVES.stop):
            player = position.player
            known = hash((histories[player], _seen(position)))
            goes_on = move < _FIRST_MOVES or seed < 2 or (has_secrets and known in met)
            yield known, position, drew or is_game, follows_chance
            action = _random_action(spare, position, rng)
            histories[player] = hash((known, str(action)))
            position, _, *ending, drew = spare.step(position, action, 1000 * seed + move)
            has_secrets |= drew
            follows_chance |= drew
            if any(ending) or not goes_on:
                break
        if seed >= _EPISODES_WITH_NO_CHANCE and not has_secrets:
            return


def _seen(position: Position) -> bytes:
    return b"".join(leaf.tobytes() for leaf in position.observation)


def _future(spare: Spare, start: Position) -> list[Any]:
    """Return the results of fixed, seeded moves from `start`, repeated if the episode is short."""
    rng = stream(0, "future")
    position = start
    seen = []
    for seed in range(_FUTURE_MOVES.stop):
        move = spare.step(position, _random_action(spare, position, rng), seed)
        seen.append(move.seen)
        position = start if move.terminated or move.truncated else move.position
        if position is start and len(seen) >= _FUTURE_MOVES.start:
            break
    return seen


def _random_action(spare: Spare, position: Position, rng: np.random.Generator) -> int:
    whole = spare.description
    one = whole.roles[0].description if whole.roles else whole
    return random_action(one, tuple(leaf[None] for leaf in position.observation), rng)[0].item()
