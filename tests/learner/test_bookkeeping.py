"""The logic of credits, holds, sizes and checkpoints, with no sockets or clocks."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollouts import agent_for, alone, recipe

from rollcast.agents.ppo import PPOConfig
from rollcast.deploy.layout import EnvPartition, assign_servers, cores_per_rank, partition_envs
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.server.allocator import GroupAllocator
from rollcast.experiments.monitoring.display import status
from rollcast.learner import checkpoints
from rollcast.learner.collective import SingleRank
from rollcast.learner.config import TrainingConfig
from rollcast.learner.counters import Episode, RunCounters
from rollcast.learner.credits import Ledger
from rollcast.learner.events import Event, FaultDeduplicator
from rollcast.learner.outages import Outages
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.errors import RollcastError


def collect(ledger, credit):
    ledger.deliver(SimpleNamespace(group=credit.group, epoch=credit.epoch, carry=credit))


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
            ledger.fault(group) if rng.random() < 0.1 else collect(ledger, credit)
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


def test_one_death_is_one_incident_however_many_groups_notice():
    fault_deduplicator = FaultDeduplicator(window=3)

    def is_new(server, symptom, rounds):
        return fault_deduplicator.is_new(Event("", "fault", server, symptom), rounds)

    assert is_new("a", "lost 0", 10)
    assert not is_new("a", "lost 1", 10) and not is_new("a", "unreachable 0", 12)
    assert is_new("b", "lost 2", 12) and is_new("", "", 12) and is_new("", "", 12)
    assert is_new("a", "lost 1", 12)  # it had been opened again since
    assert is_new("a", "lost 0", 16)


def test_a_group_is_back_once_its_server_is_heard_and_all_is_lost_only_when_all_are_gone():
    outages = Outages({0: "a", 1: "b"}, last_heard={"a": 9, "b": 9}, patience_s=5, since={0: 10})
    assert not outages.take_returned() and not outages.hopeless(1000)
    outages.since[1] = 20
    assert not outages.hopeless(24) and outages.hopeless(26)
    outages.last_heard["a"] = 27
    assert outages.take_returned() == [0] and not outages.hopeless(28)


def test_a_fault_asks_for_the_same_rollout_in_a_new_epoch_from_a_reset():
    ledger = Ledger([3], lag=1)
    collect(ledger, ledger.issue(3, 0))
    lost = ledger.issue(3, 0)
    ledger.fault(3)
    collect(ledger, lost)
    again = ledger.issue(3, 0)
    assert (lost.epoch, lost.index, lost.carry is None) == (0, 1, False)
    assert (again.epoch, again.index, again.carry is None) == (1, 1, True)


def test_a_hold_lasts_while_it_is_renewed_and_lapses_when_it_is_not():
    allocator = GroupAllocator(capacity=4, workers=2)
    allocator.hold("first", now=0)
    assert [allocator.seat(group, 0, 2) for group in (0, 1)] == [0, 1]
    with pytest.raises(RefusalError, match="0 of its 4"):
        allocator.seat(2, 0, 1)
    allocator.hold("first", now=100)
    with pytest.raises(RefusalError, match="Another run"):
        allocator.hold("second", now=101)
    allocator.hold("second", now=104)
    assert allocator.seat(7, 0, 4) == 0
    allocator.expire(now=1000)
    assert allocator.run is None


@given(
    count=st.none() | st.integers(1, 40),
    group_size=st.none() | st.integers(1, 9),
    minibatch=st.integers(1, 300),
    ranks=st.integers(1, 8),
    capacities=st.lists(st.integers(8, 20), max_size=3),
)
def test_sizes_divide_or_else_the_suggested_overrides_do(ranks, capacities, **sizes):
    def attempt(minibatch, **environment):
        agent = PPOConfig(name="ppo", minibatch=minibatch)
        return partition_envs(EnvironmentConfig(**environment), agent, ranks, capacities)

    try:
        found = attempt(**sizes)
    except RollcastError as error:
        found = attempt(**sizes | {k: int(v) for k, v in re.findall(r"\.(\w+)=(\d+)", str(error))})
    assert found.count % (found.group_size * ranks) == 0
    if capacities:
        seats = assign_servers(found, capacities)
        assert len(seats) == found.groups
        assert all(seats.count(i) * found.group_size <= c for i, c in enumerate(capacities))


def test_a_recurrent_minibatch_never_grows_unasked():
    with pytest.raises(RollcastError, match=r"sequences of 128 steps.*agent.minibatch=1024"):
        partition_envs(EnvironmentConfig(), PPOConfig(name="ppo", recurrent="gru"), ranks=8)


def test_groups_are_spread_over_servers_in_proportion():
    assert assign_servers(EnvPartition(12, 4, 1), [32, 16]) == [0, 0, 1]
    assert assign_servers(EnvPartition(4, 1, 2), [2, 2]) == [
        0,
        0,
        1,
        1,
    ]  # so each rank has one on each


def test_ranks_share_only_the_cores_that_they_have_in_common():
    assert cores_per_rank([("a", [0, 1])] * 8) == 1
    assert cores_per_rank([("a", range(8))] * 2 + [("b", range(8))]) == 4
    assert cores_per_rank([("a", [0, 1, 2]), ("a", [3, 4, 5])]) == 3


def test_a_target_needs_a_hundred_episodes_and_speed_leaves_out_the_first_round():
    counters = RunCounters()
    limits = TrainingConfig(target_return=5)
    counters.add_round(100, [Episode(0, 9.0, 1, 0)] * 99, seconds=10)
    assert (counters.reached(limits), counters.steps_per_second) == (None, None)
    counters.add_round(100, [Episode(0, 9.0, 1, 0)], seconds=12)
    assert (counters.reached(limits), counters.steps_per_second) == ("target_return", 50)


@pytest.fixture
def save(tmp_path):
    agent = agent_for(recipe("Counter"))
    learner = agent.learner(alone())

    def save(steps):
        checkpoints.Saver(tmp_path, 2, agent.description, learner, SingleRank(), [])(
            RunCounters(steps)
        )
        return learner.weights()["parameters"]

    return save


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint_whole(tmp_path, save, monkeypatch):
    saved = save(1)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(checkpoints, "write_json", None)
        save(2)
    (path,) = checkpoints.list_checkpoints(tmp_path)
    np.testing.assert_array_equal(checkpoints.Checkpoint.open(path).weights["parameters"], saved)
    save(3), save(10)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["step-000000000003", "step-000000000010"]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("checkpoint.json", '{"format": 2}', "format 2.*Upgrade"),
        ("checkpoint.json", '{"format": 1', "damaged"),
        ("policy.safetensors", "short", "damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_says_why(tmp_path, save, name, contents, cause):
    save(1)
    (path,) = checkpoints.list_checkpoints(tmp_path)
    (path / name).write_text(contents)
    with pytest.raises(RollcastError, match=cause):
        _ = checkpoints.Checkpoint.open(path).weights


@pytest.mark.parametrize(
    ("limits", "left"),
    [
        ({"seconds": 100}, "0:01:10"),
        ({"steps": 600}, "0:00:40"),
        ({"episodes": 4}, "0:00:20"),
        ({"steps": 600, "seconds": 40}, "0:00:10"),
        ({"seconds": 25}, "0:00:00"),
    ],
)
def test_the_time_left_is_that_to_the_nearest_limit(limits, left):
    counters = RunCounters()
    episodes = [Episode(0, 1.0, 1, 0)]
    counters.add_round(100, episodes, seconds=20)
    counters.add_round(100, episodes, seconds=30)
    assert status(counters, TrainingConfig(**{"steps": None} | limits)).endswith(f" {left} left")


def test_many_scalar_environments_are_shared_among_workers():
    def groups(vectorize):
        environment = EnvironmentConfig(count=64, max_group_size=64, vectorize=vectorize)
        return partition_envs(environment, PPOConfig(name="ppo"), ranks=1).groups

    assert (groups("auto"), groups("scalar")) == (1, 2)
