"""The cases of `scripts/marks.py`, and how it judges them."""

from argparse import Namespace

import pytest
from processes import ROOT

from rollcast.experiments.config.overrides import parse
from rollcast.experiments.config.resolve import resolve


@pytest.fixture
def marks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return __import__("marks")


def test_every_case_resolves_within_its_budget(marks):
    for case in marks.CASES + marks.PAPER_CASES:
        data = ["agent.dataset=steps.csv"] if case.agent in ("bc", "iql") else []
        config = resolve(parse(marks.overrides_for(case, marks.VARIANTS[case.variant] + data, 0)))
        assert 0 < config.training.steps <= case.budget, case.name


def test_one_bad_seed_fails_a_case_and_ends_a_quick_look(marks):
    case = marks.Case("ppo", "cartpole", 1000)
    good = marks.Result(475, 1000, 1)
    quick = Namespace(seeds=None, first_seed=100, quick=True)
    assert marks.report(case, [good] * 5)["Result"] == "pass"
    assert list(marks.next_seeds(case, [good] * 4, quick)) == [104]
    for bad in good._replace(score=474), good._replace(steps=1001):
        assert marks.report(case, [good] * 4 + [bad])["Result"] == "FAIL"
        assert not marks.next_seeds(case, [good, bad], quick)
