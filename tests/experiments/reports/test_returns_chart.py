"""A run's chart puts its returns in the right places, whatever they are."""

import numpy as np
import pytest
from matplotlib import image, rc_context

from rollcast.experiments.reports.returns_chart import plot_returns, trailing_mean


def chart_of(folder, rows, title="ppo"):
    episodes = folder / "episodes.csv"
    episodes.write_text("steps,return,length,actor\n" + "".join(f"{row}\n" for row in rows))
    plot_returns(episodes, title, folder / "returns.png")
    return 255 * image.imread(folder / "returns.png")[..., :3]


def test_the_trailing_mean_starts_with_what_there_is():
    assert trailing_mean(np.array([2, 4, 9, 1]), 2).tolist() == [2, 3, 6.5, 5]


def test_an_actor_that_improves_gets_a_rising_line(tmp_path):
    pixels = chart_of(tmp_path, [f"{n},{n * (n % 2)},1,{n % 2}" for n in range(1000)])
    above_the_legend = pixels[:300]
    rows, columns = np.nonzero(above_the_legend[..., 0] - above_the_legend[..., 2] > 150)  # orange
    assert columns.min() > pixels.shape[1] / 2
    assert np.corrcoef(rows, columns)[0, 1] < -0.99


@pytest.mark.parametrize("rows", [[], ["5,1,5,0"], ["5,nan,5,0", "9,-inf,4,0", "12,1e308,3,1"]])
def test_a_chart_is_drawn_with_little_or_nothing_to_show(tmp_path, rows):
    assert chart_of(tmp_path, rows, "two\nlines, $x^$ 日本 \udcff").shape == (440, 1100, 3)


def test_a_users_style_does_not_change_the_chart(tmp_path):
    plain = chart_of(tmp_path, ["5,1,5,0"])
    with rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        np.testing.assert_array_equal(chart_of(tmp_path, ["5,1,5,0"]), plain)
