"""What real MPI ranks agree on, against one rank with the whole batch."""

import numpy as np
from processes import ENVS


def test_two_ranks_mean_gradient_equals_one_ranks_on_the_whole_batch(shell, tmp_path):
    """Gradients are compared, and not weights, because Adam would hide a wrong scale."""
    shell.run("mpirun", "-n", 2, "python", ENVS.with_name("rank_gradients.py"), TMPDIR=tmp_path)
    with np.load(shell.folder / "gradients.npz") as saved:
        names = [key.removesuffix(".one_rank") for key in saved if key.endswith(".one_rank")]
        assert len(names) == 16
        for name in names:
            expected = saved[f"{name}.one_rank"]
            largest = abs(expected).max()
            assert largest > 0.001, name
            np.testing.assert_allclose(
                saved[f"{name}.two_ranks"], expected, rtol=1e-3, atol=1e-4 * largest, err_msg=name
            )
        assert saved["paths"].tolist() == [
            "compiled for cpu",
            "eager torch on cpu",
            "compiled for cuda as CUDA graphs, reduced by NCCL",
            "eager torch on cpu",
        ]
        np.testing.assert_array_equal(*saved["truncated on one"])
        for path in ("fused", "group"):
            first, second = saved[f"running_mean.{path}"]
            assert first.any()
            np.testing.assert_array_equal(first, second)
        # NCCL forbids one rank to replay an all-reduce that another runs eagerly.
        assert saved["replays without memory"].tolist() == [[0, 0], [0, 0]]
        assert saved["replays without capture"].tolist() == [[1, 0], [0, 0]]
        assert saved["store's mode"] == 0o600
        assert saved["interface"] == "lo"
