"""Dividing a run among ranks, servers and cores."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcast.agents.ppo import PPOConfig
from rollcast.deploy.layout import EnvPartition, assign_servers, cores_per_rank, partition_envs
from rollcast.envserver.config import EnvironmentConfig
from rollcast.runtime.errors import RollcastError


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
        suggested = re.findall(r"\.(\w+)=(\d+)", str(error))
        found = attempt(**sizes | {key: int(value) for key, value in suggested})
    assert found.count % (found.group_size * ranks) == 0
    if capacities:
        servers = assign_servers(found, capacities)
        assert len(servers) == found.groups
        assert all(servers.count(i) * found.group_size <= c for i, c in enumerate(capacities))


def test_the_suggested_sizes_are_the_next_multiples_of_the_ranks():
    with pytest.raises(RollcastError, match=r"works: environment.count=9 agent.minibatch=258$"):
        partition_envs(EnvironmentConfig(), PPOConfig(name="ppo"), ranks=3)


def test_a_recurrent_minibatch_never_grows_unasked():
    with pytest.raises(RollcastError, match=r"sequences of 128 steps.*agent.minibatch=1024"):
        partition_envs(EnvironmentConfig(), PPOConfig(name="ppo", recurrent="gru"), ranks=8)


def test_many_scalar_environments_are_shared_among_workers():
    def groups(vectorize):
        environment = EnvironmentConfig(count=64, max_group_size=64, vectorize=vectorize)
        return partition_envs(environment, PPOConfig(name="ppo"), ranks=1).groups

    assert (groups("auto"), groups("scalar")) == (1, 2)


def test_groups_are_spread_over_servers_in_proportion():
    assert assign_servers(EnvPartition(12, 4, 1), [32, 16]) == [0, 0, 1]
    # Ranks take the groups in turn, so each of these two has one on each server.
    assert assign_servers(EnvPartition(4, 1, 2), [2, 2]) == [0, 0, 1, 1]


def test_among_plenty_of_servers_each_has_one_rank_and_neighbours_have_different_ones():
    partition = EnvPartition(1024, 4, 16)
    servers = assign_servers(partition, [16] * 64)
    for rank in range(16):
        assert {servers[group] for group in partition.groups_of(rank)} == set(range(rank, 64, 16))


def test_ranks_share_only_the_cores_that_they_have_in_common():
    assert cores_per_rank([("a", [0, 1])] * 8) == 1
    assert cores_per_rank([("a", range(8))] * 2 + [("b", range(8))]) == 4
    assert cores_per_rank([("a", [0, 1, 2]), ("a", [3, 4, 5])]) == 3
