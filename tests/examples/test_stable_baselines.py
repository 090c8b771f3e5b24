"""Stable-Baselines3, trained against an env server."""

import sys

from processes import EXAMPLES


def test_stable_baselines_learns_against_a_server(shell):
    address = shell.serve("cartpole", "--envs=4", "--workers=1").address
    output = shell.run(
        sys.executable, EXAMPLES / "stable_baselines.py", 4096, address, OMP_NUM_THREADS=1
    )
    returns = [float(line.split("|")[2]) for line in output.splitlines() if "ep_rew_mean" in line]
    assert returns[-1] > 1.5 * returns[0]
