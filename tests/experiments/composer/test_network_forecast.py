"""Forecasting what a link and more nodes do to a layout's speed."""

import json

import pytest

from rollcast.deploy.network.routes import Route, Traffic
from rollcast.experiments.composer.forecast import Cost, LayoutSizes, StepCost
from rollcast.experiments.composer.network_forecast import Forecast, Network, Update
from rollcast.proto.network.speed import LinkSpeed

SIZES = LayoutSizes(cores=2, ranks=2, groups=1, actors=1, workers=1, unroll=10, overlapped=False)
STEP = StepCost(Cost(seconds=0.1, cpu_seconds=0), actor_seconds=0, worker_seconds=0.1)
TRAFFIC = Traffic(unroll=10, envs=4, number_bytes=250, image_bytes=0, weights_bytes=50_000)


def forecast(acts_there, all_reduce_s=0):
    route = Route("far", LinkSpeed(round_trip_s=0.05, bytes_per_s=1e6), acts_there)
    network = Network(route, TRAFFIC, servers=2, pairs=2)
    return Forecast(SIZES, STEP, Update(Cost(0, 0), all_reduce_s), network)


def test_only_acting_by_steps_waits_for_each_round_trip():
    assert forecast(acts_there=False).seconds() == pytest.approx(10 * (0.1 + 0.05) + 0.01, 1e-3)
    assert forecast(acts_there=True).seconds() == pytest.approx(10 * 0.1, 1e-3)


def test_the_speed_grows_with_the_nodes_until_their_weights_fill_the_link():
    beside = forecast(acts_there=True)
    speeds = [beside.for_nodes(nodes)["steps_per_second"] for nodes in (10, 20, 200)]
    assert speeds == pytest.approx([400, 800, 800], 0.01)
    assert next(iter(beside.limits().items())) == ("link", 21)  # 50 ms each, in just over 1 s


def test_the_all_reduce_grows_with_each_doubling_of_the_ranks():
    assert forecast(True, all_reduce_s=0.01).for_nodes(16)["all_reduce_s"] == pytest.approx(0.04)


def test_compose_forecasts_for_the_link_that_it_is_given(shell):
    server = shell.start("envserver", "cartpole", "--envs", 2, "--workers", 1)
    address = server.wait_for(r"tcp://\S+")[0]
    job = f"environment.servers=[{address}]", "layout.acts_at=learner", "agent.hidden=[8]"
    job += "layout.inference=cpu", "layout.learning=cpu", "agent.epochs=1"
    flags = "--round-trip-ms=1000", "--nodes=10", "--json"
    result = json.loads(shell.run("rollcast", "compose", *job, *flags))
    assert result["steps_per_second"] == pytest.approx(2, 0.2)  # a step a second from each
    assert result["nodes"][0]["steps_per_second"] == pytest.approx(20, 0.2)


@pytest.mark.parametrize("flag", ["--mbit=0", "--round-trip-ms=20ms", "--nodes=1,000"])
def test_a_flag_that_cannot_be_read_is_named(cli, flag):
    assert flag.partition("=")[0] in cli.run("rollcast", "compose", flag, status=2)
