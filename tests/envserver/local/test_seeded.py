"""Environments that draw from the global generators."""

import random

import numpy as np
import pytest
import torch
from processes import ENVS
from small_runs import SMALL, RankInProcess

from rollcast.envserver.local.factory import make_group
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.group_host import GroupHost, GroupId
from rollcast.proto.codec import Message
from rollcast.runtime.global_generators import GlobalGenerators, preserved_global_generators

DRAWS = f"{ENVS.with_name('odd_envs.py')}:Draws"
ACTION = np.zeros(1, np.int64)


def play_in_order(recipe, order):
    """Send one worker a request for each group in `order`. Return the groups' observations."""
    host = GroupHost(recipe)
    seen = {}
    for group in order:
        host.admit("run", group, 0, 1)
        own = seen.setdefault(group, [])
        fields = {"run": "run", "group": group, "epoch": 0, "seq": len(own), "seeds": [group]}
        reply = host.handle(Message("step" if own else "reset", fields, {"action.0": ACTION}))
        own.append(reply.arrays["observation.0"][0])
        random.gauss()  # as rendering or a policy might
        np.random.randn()
    return np.array([seen[group] for group in sorted(seen)])


@pytest.mark.parametrize("quiet", [0, 3])
def test_a_groups_draws_are_its_own_however_the_groups_interleave(quiet):
    recipe = Recipe(DRAWS, {"quiet": quiet})
    first = play_in_order(recipe, [0, 1, 2] * 7)
    np.testing.assert_array_equal(
        first, play_in_order(recipe, [2] * 7 + [1, 1, 0] * 3 + [0, 1, 0, 0, 0])
    )
    draws = first[:, quiet:, 2:6]
    assert len(np.unique(draws)) == draws.size


def test_torchs_generator_is_seeded_once_torch_is_imported():
    recipe = Recipe(DRAWS, {"torch": True})
    first = play_in_order(recipe, [0, 0, 1, 1])[..., -1]
    np.testing.assert_array_equal(first, play_in_order(recipe, [1, 0, 1, 0])[..., -1])
    assert len(np.unique(first)) == 4


def test_an_environment_that_seeds_numpy_itself_gets_the_stream_that_it_asked_for():
    seen = play_in_order(Recipe("odd_envs:SeedsNumpy"), [0, 1] * 5)
    for seed in (0, 1):
        alone = np.random.RandomState(seed)
        expected = [(alone.rand(), alone.randn()) for _ in range(5)]
        np.testing.assert_array_equal(seen[seed, :, 4:6], np.float32(expected))


@pytest.mark.subprocess
def test_isolated_environments_repeat_and_differ_from_each_other():
    group = make_group(Recipe(DRAWS, isolate=True), 3, seeds=[7, 7, 8])
    try:
        (observations,) = group.reset([7, 7, 8])
    finally:
        group.close()
    np.testing.assert_array_equal(observations[0], observations[1])
    assert (observations[0] != observations[2])[1:6].all()


@pytest.mark.parametrize("envs", ["server", "inline"])
def test_a_run_with_more_groups_than_processes_repeats(shell, envs):
    settings = f"environment.id={DRAWS}", f"layout.envs={envs}", "environment.group_size=2"
    runs = [RankInProcess(shell).train(*SMALL, *settings, "training.steps=128") for _ in range(2)]
    np.testing.assert_array_equal(*(run.checkpoint.state["parameters"] for run in runs))


@pytest.mark.slow
def test_the_command_seeds_its_own_process_too(cli):
    settings = f"environment.id={DRAWS}", "agent.unroll=4", "training.steps=64"
    assert len({cli.train(*settings).summary["weights_sha256"] for _ in range(2)}) == 1


def test_check_warns_of_it(cli, monkeypatch):
    monkeypatch.setattr("rollcast.envserver.check.random_play._MAX_STEPS", 10)
    assert "will differ between layouts" in cli.run("rollcast", "check", DRAWS)


@pytest.mark.slow
def test_a_test_repeats_and_the_callers_generators_are_left_alone(cli):
    def next_draws_after(call):
        random.seed(1)
        np.random.seed(1)
        call()
        return random.random(), np.random.rand()

    run = cli.train("environment.id=odd_envs:Draws", "agent.unroll=4", "training.steps=32")
    scores = []

    def score():
        cli.run("rollcast", "test", run.path, "--no-cache", "--stochastic")
        scores.append(run.read("test-results.json")["mean_return"])

    def train():
        cli.train(f"environment.id={ENVS}:Constant", "agent.unroll=4", "training.steps=32")

    assert next_draws_after(score) == next_draws_after(train) == next_draws_after(lambda: None)
    score()
    assert scores[0] == scores[1] > 0


def test_draws_between_steps_go_on_as_if_the_environments_were_not_there():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    with preserved_global_generators():
        expected = [draws() for _ in range(3)]
    generators = GlobalGenerators("play")
    for outside in expected:
        with generators:
            assert draws() != outside
        assert draws() == outside


@pytest.mark.parametrize("words", [0, 1, 623, 624, 625])
def test_swaps_change_neither_of_pythons_streams_wherever_they_stand(words):
    def draws():
        return [random.getrandbits(32 * words), random.gauss()]

    with preserved_global_generators():
        expected_outside = [draws() for _ in range(4)]
    with GlobalGenerators("play"):
        expected_inside = [draws() for _ in range(4)]
    generators = GlobalGenerators("play")
    for turn, (outside, inside) in enumerate(zip(expected_outside, expected_inside, strict=True)):
        with generators:
            pass
        assert generators.were_drawn_from == (turn > 0)
        assert draws() == outside
        with generators:
            assert draws() == inside


def test_the_streams_are_those_that_stored_histories_were_played_with():
    with GlobalGenerators("episode", [3, 1]):
        assert (random.getrandbits(32), np.random.randint(2**31)) == (3145392119, 273458674)


@pytest.mark.parametrize("quiet", [0, 3])
def test_steps_through_channels_draw_what_steps_by_message_do(quiet):
    recipe = Recipe(DRAWS, {"quiet": quiet, "torch": True})
    host = GroupHost(recipe)
    seen = [[], []]
    for group in [0, 0, 0, 1, 1, 0, 1, 1, 1, 0, 0, 1]:
        own = seen[group]
        if own:
            step = host.step(GroupId("run", group, 0), len(own), (ACTION,))
            own.append(step.observation[0][0])
        else:
            host.admit("run", group, 0, 1)
            fields = {"run": "run", "group": group, "epoch": 0, "seq": 0, "seeds": [group]}
            own.append(host.handle(Message("reset", fields)).arrays["observation.0"][0])
        if len(own) == 3:
            host.handle(Message("look", {"group": group, "envs": [0], "side": 8}))
            random.gauss()  # as rendering might
            np.random.randn()
    host.clear()
    np.testing.assert_array_equal(seen, play_in_order(recipe, [0, 1] * 6))
