"""Prints positions of Connect Four as JSON, each with the moves that keep the game's value.

The solver, BitBully, is under the AGPL. It runs only here, in an environment of its own.
"""

import json
import random
import sys

from bitbully import BitBully, Board

_MOST_MOVES = 35


def main(count: int, seed: int) -> None:
    """Take positions of random play with no win at once, in which some move is a mistake."""
    rng = random.Random(seed)
    solver = BitBully()
    found: dict[int, tuple[list[int], list[int]]] = {}
    while len(found) < count:
        board = Board()
        moves = []
        for _ in range(rng.randint(0, _MOST_MOVES)):
            quiet = [x for x in sorted(board.legal_moves()) if not board.can_win_next(x)]
            if not quiet:
                break
            moves.append(rng.choice(quiet))
            board.play(moves[-1])
        if board.can_win_next():
            continue
        values = {move: (x > 0) - (x < 0) for move, x in solver.score_all_moves(board).items()}
        best = [move for move, value in values.items() if value == max(values.values())]
        if len(best) < len(values):
            found[board.uid()] = moves, best
    print(json.dumps(list(found.values())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
