"""Times the self-play of one of OpenSpiel's AlphaZero actors on Connect Four, with no learner.

It takes the seconds, the simulations, the network's width and `shipped` or `jit`. As shipped,
OpenSpiel does not compile its inference, so `jit` does that for it.
"""

import json
import sys
import time

import jax
import numpy as np
import pyspiel
from open_spiel.python.algorithms import mcts
from open_spiel.python.algorithms.alpha_zero import evaluator, model_linen


def main(seconds: float, simulations: int, width: int, form: str) -> None:
    game = pyspiel.load_game("connect_four")
    sizes = game.observation_tensor_shape(), game.num_distinct_actions(), width
    model = model_linen.Model.build_model("mlp", *sizes, 2, 0, 1e-3, None)
    if form == "jit":
        compiled = jax.jit(model.inference)
        model.inference = lambda *inputs: tuple(map(np.asarray, compiled(*inputs)))
    bot = mcts.MCTSBot(
        game,
        1.41,
        simulations,
        evaluator.AlphaZeroEvaluator(game, model),
        solve=False,
        dirichlet_noise=(0.25, 1),
        child_selection_fn=mcts.SearchNode.puct_value,
    )
    state = game.new_initial_state()
    bot.mcts_search(state)  # compiles
    started = time.perf_counter()
    moves = 0
    while (elapsed := time.perf_counter() - started) < seconds:
        children = bot.mcts_search(state).children
        visits = np.array([child.explore_count for child in children])
        state.apply_action(np.random.choice([x.action for x in children], p=visits / visits.sum()))
        state = game.new_initial_state() if state.is_terminal() else state
        moves += 1
    parameters = int(model.num_trainable_variables)
    print(json.dumps({"speed": moves * simulations / elapsed, "parameters": parameters}))


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
