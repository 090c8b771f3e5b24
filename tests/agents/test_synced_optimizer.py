"""The gradient that real MPI ranks agree on, against that of one rank with the whole batch."""

import numpy as np
from processes import ENVS


def test_two_ranks_mean_gradient_equals_one_ranks_on_the_whole_batch(shell):
    """Gradients are compared, and not weights, because Adam would hide a wrong scale."""
    shell.run("mpirun", "-n", 2, "python", ENVS.with_name("rank_gradients.py"))
    with np.load(shell.folder / "gradients.npz") as saved:
        for name in ("ppo", "reinforce", "dqn", "ddpg"):
            expected = saved[f"{name}.one_rank"]
            largest = abs(expected).max()
            assert largest > 0.01, name
            np.testing.assert_allclose(
                saved[f"{name}.two_ranks"], expected, rtol=1e-3, atol=1e-5 * largest, err_msg=name
            )
