"""The `Ledger`: which rollouts may be collected, and which make up a round."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.learner.credits import Ledger


def collect(ledger, credit):
    """Deliver a stand-in for a rollout, whose carry is the credit that it was collected for."""
    ledger.deliver(SimpleNamespace(**vars(credit) | {"carry": credit, "record": None}))


@given(st.sampled_from([0, 1]), st.lists(st.tuples(st.integers(0, 1), st.booleans()), max_size=60))
def test_whatever_the_order_of_events_each_round_has_its_index_and_version(lag, events):
    ledger = Ledger([0, 1], lag)
    version = 0
    for group, fails in events:
        if credit := ledger.issue(group, version):
            assert ledger.issue(group, version) is None
            assert ledger.oldest_version <= credit.version and credit.index <= version + lag
            if fails:
                ledger.fault(group)
            collect(ledger, credit)  # after a fault, this is a straggler
        if ledger.ready:
            taken = [(d.group, d.carry.index, d.carry.version) for d in ledger.take()]
            assert taken == [(group, version, max(0, version - lag)) for group in (0, 1)]
            version += 1


@given(st.integers(0, 3), st.integers(0, 2**32))
def test_free_running_groups_never_pass_the_lag_bound_and_never_stall(bound, seed):
    rng = np.random.default_rng(seed)
    ledger = Ledger([0, 1, 2], bound, free=True)
    out = {}
    version = 0
    indices = {0: [], 1: [], 2: []}
    for _ in range(150):
        out |= {group: c for group in ledger.groups if (c := ledger.issue(group, version))}
        assert all(credit.version >= version - bound for credit in out.values())
        assert out or ledger.ready
        if ledger.ready and (not out or rng.random() < 0.5):
            for delivery in ledger.take():
                assert 0 <= version - delivery.carry.version <= bound
                indices[delivery.group].append(delivery.carry.index)
            version += 1
        else:
            group = min(out, key=lambda group: rng.random() * 5**group)  # group 2 is slow
            credit = out.pop(group)
            if rng.random() < 0.1:
                ledger.fault(group)
            else:
                collect(ledger, credit)
    assert version > 20
    assert all(taken == list(range(len(taken))) for taken in indices.values())
    assert bound < 2 or len(indices[0]) > len(indices[2])


@given(st.sampled_from([0, 1]), st.integers(0, 40), st.integers(0, 2**32))
def test_rounds_go_on_in_order_and_within_the_lag_when_a_group_goes(lag, goes_at, seed):
    rng = np.random.default_rng(seed)
    ledger = Ledger([0, 1, 2], lag)
    out = {}
    version = 0
    indices = {0: [], 1: [], 2: []}
    absent = set()
    for turn in range(150):
        out |= {g: c for g in ledger.groups if g not in absent and (c := ledger.issue(g, version))}
        if turn >= goes_at and not ledger.free and out.pop(2, None):
            ledger.fault(2)
            ledger.free = True
            absent = {2}
        elif ledger.ready:
            taken = ledger.take()
            assert len(taken) == 3 and all(version - d.carry.version <= lag for d in taken)
            for delivery in taken:
                indices[delivery.group].append(delivery.carry.index)
            version += 1
        else:
            collect(ledger, out.pop(rng.choice(list(out))))
    assert version > 30 > len(indices[2])
    assert all(taken == list(range(len(taken))) for taken in indices.values())


def test_a_fault_asks_for_the_same_rollout_in_a_new_epoch_from_a_reset():
    ledger = Ledger([3], lag=1)
    collect(ledger, ledger.issue(3, 0))
    lost = ledger.issue(3, 0)
    ledger.fault(3)
    collect(ledger, lost)
    again = ledger.issue(3, 0)
    assert (lost.epoch, lost.index, lost.carry is None) == (0, 1, False)
    assert (again.epoch, again.index, again.carry is None) == (1, 1, True)
