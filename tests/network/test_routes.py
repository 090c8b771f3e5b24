"""Where acting goes, who gets which group, and credits that are sent ahead."""

import pytest

from rollcast.actors.messages import Carry, RolloutResult
from rollcast.deploy.network.routes import Traffic, gains_by_acting_there
from rollcast.experiments.monitoring.bottleneck import diagnose
from rollcast.learner.credits import Ledger
from rollcast.learner.membership.actor_state import ActorState, assign_groups
from rollcast.proto.network.speed import LinkSpeed

CHEETAH = Traffic(unroll=128, envs=32, number_bytes=136, image_bytes=0, weights_bytes=24_000)
PONG = Traffic(unroll=128, envs=8, number_bytes=0, image_bytes=7056, weights_bytes=6_700_000)


@pytest.mark.parametrize(
    ("traffic", "speed", "acts_there"),
    [
        (CHEETAH, LinkSpeed(0.02, 1e8), True),
        (CHEETAH, LinkSpeed(0.0002, 1e9), False),
        (PONG, LinkSpeed(0.02, 1e8), True),
        (PONG, LinkSpeed(0.02, 2.5e6), False),  # its weights are larger than its frames
    ],
)
def test_acting_goes_to_the_server_only_if_that_spares_the_link(traffic, speed, acts_there):
    assert gains_by_acting_there(speed, traffic) == acts_there


def test_each_group_goes_to_the_nearest_actors():
    own = ActorState(0, round_trips={"a": 0.02, "b": 0.02, "c": 0.0002, "d": 0.02})
    near_a = ActorState(1, guest_host="x", round_trips={"a": 0.0003, "b": 0.021, "c": 0.02, "d": 1})
    resident = ActorState(2, guest_host="y", beside="d")
    assigned = assign_groups(range(8), [own, near_a, resident], dict(enumerate("bbaaccdd")))
    assert [actor.number for actor in assigned.values()] == [1, 0, 1, 1, 0, 0, 2, 2]


def result_of(credit):
    carry = Carry(credit.index, (), None, {})
    return RolloutResult(credit.group, credit.epoch, credit.index, None, carry, None)


def test_a_credit_goes_ahead_only_with_the_version_that_it_would_have_had():
    ledger = Ledger([0], lag=1)
    first, second = ledger.issue(0, 0), ledger.issue_ahead(0, 0)
    assert (second.index, second.version, second.carry) == (1, 0, None)
    assert ledger.issue_ahead(0, 0) is None
    ledger.deliver(result_of(first))
    assert ledger.awaits(0, 0, 1)
    assert ledger.issue_ahead(0, 0) is None
    ledger.take()
    assert ledger.issue_ahead(0, 1).version == 1
    in_turns = Ledger([0], lag=0)
    assert in_turns.issue(0, 0)
    assert in_turns.issue_ahead(0, 0) is None


def test_a_fault_voids_the_credit_that_went_ahead():
    ledger = Ledger([0], lag=1, recovery_steps=10)
    ledger.issue(0, 0)
    ahead = ledger.issue_ahead(0, 0)
    ledger.fault(0)
    ledger.deliver(result_of(ledger.issue(0, 0)))
    assert not ledger.awaits(0, ahead.epoch, ahead.index)
    assert ledger.issue(0, 0).index == 1


@pytest.mark.parametrize(
    ("round_trip_ms", "mbit_per_s", "simulating_s", "stage"),
    [(8, 1000, 0.1, "slow link"), (0.2, 10, 0.1, "narrow link"), (0.5, 1000, 0.9, "environment")],
)
def test_the_profile_tells_a_slow_link_from_a_narrow_one_and_a_slow_simulator(
    round_trip_ms, mbit_per_s, simulating_s, stage
):
    link = {"round_trip_ms": round_trip_ms, "mbit_per_s": mbit_per_s}
    layout = {"ranks": 1, "groups": 1, "group_size": 10, "unroll": 100, "lag": 1}
    layout |= {"given_servers": True, "link": link | {"acts_at": "learner", "hindrance": ""}}
    seconds = {
        "ranks": {"waiting": 0.95, "learning": 0.05},
        "actors": {"waiting for environments": 0.98, "inference: compute": 0.02},
        "workers": {"environment": simulating_s, "waiting and wire": 1 - simulating_s},
    }
    profile = {"rounds": 1, "seconds": seconds, "layout": layout, "bytes_per_step": 1000}
    assert diagnose(profile).stage == stage
