"""Finds out, by random play, whether a copy of an environment would show a search too much.

It would if two positions have different futures under the same actions and the same chance, though
the player to move has seen and done the same in both.
"""

from collections import Counter
from typing import Any

import numpy as np

from rollcast.envserver.models.model import SearchError
from rollcast.envserver.models.spare import DEFINE_SAVE_STATE, Position, Spare
from rollcast.envserver.recovery.recorded_env import Start
from rollcast.runtime.seeding import stream

_EPISODES = 128
_FEW_EPISODES = 8
"""Enough for one player who has met no chance."""
_COMPARISONS = 32
_COMPARISONS_OF_ONE = 10
_FIRST_MOVES = 4
"""Later, two episodes have seldom been alike."""
_FUTURE_MOVES = 12


def check_fair(spare: Spare) -> None:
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
    has_secrets = bool(spare.description.roles)  # a player may not see the other's moves
    for seed in range(_EPISODES):
        rng = stream(seed, "fairness")
        position = spare.after(Start(seed), ())
        has_secrets |= seed > 0 and position.place != first.place
        histories: list[tuple[Any, ...]] = [(0,), (1,)]
        for _ in range(_FIRST_MOVES):
            player = position.player
            known = (*histories[player], *(leaf.tobytes() for leaf in position.observation))
            other = positions.setdefault(known, position)
            if other.place != position.place and compared[known] < _COMPARISONS_OF_ONE:
                compared[known] += 1
                futures[known] = futures.get(known) or _future(spare, other)
                if _future(spare, position) != futures[known]:
                    raise SearchError(
                        f"{name} has hidden information, so it cannot be searched fairly: a copy "
                        "would show what the player cannot see. Leave the search out."
                    )
            action = _random_action(spare, position, rng)
            histories[player] = *known, action
            position, _, terminated, truncated, drew = spare.step(position, action, seed)
            has_secrets |= drew
            if terminated or truncated:
                break
        if compared.total() >= _COMPARISONS or (seed >= _FEW_EPISODES and not has_secrets):
            return


def _future(spare: Spare, start: Position) -> list[Any]:
    """Return what fixed moves and chance lead to. An episode that ends is played again."""
    position = start
    rng = stream(0, "future")
    seen = []
    for seed in range(_FUTURE_MOVES):
        move = spare.step(position, _random_action(spare, position, rng), seed)
        seen.append(move.seen)
        position = start if move.terminated or move.truncated else move.position
    return seen


def _random_action(spare: Spare, position: Position, rng: np.random.Generator) -> int:
    whole = spare.description
    one: Any = whole.roles[0].description if whole.roles else whole
    scores = rng.random(one.action_space.n)
    if one.mask_leaf is not None:
        scores += position.observation[one.mask_leaf] != 0
    return int(one.action_space.start + scores.argmax())
