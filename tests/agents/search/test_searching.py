"""Search in a test and on a loaded policy, and AlphaZero."""

import io
import random
import shutil

import gymnasium as gym
import numpy as np
import pytest
from processes import InProcess
from searched_envs import HERE, LINE, SavedLock, SavedNim

from rollcast.experiments import RollcastError, evaluate, load_policy

TINY = "environment.count=2", "agent.hidden=[8]", "agent.unroll=2", "agent.fused=false"
UNTRAINED = *TINY, "agent.minibatch=4", "agent.lr=1e-9", "training.steps=4"
ZERO = "agent=alphazero", "agent={hidden:[32],unroll:8,minibatch:32,lr:0.01,simulations:8}"
FEW = "training.steps=8"
GROUPS = "environment.count=8", "environment.group_size=4"


def named(name):
    return f"environment.id={HERE}:{name}"


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    cli = InProcess(tmp_path_factory.mktemp("untrained"))
    runs = {}

    def run_on(name, *overrides):
        if (name, overrides) not in runs:
            runs[name, overrides] = cli.train(named(name), *UNTRAINED, *overrides).path
        return runs[name, overrides]

    return run_on


def returns(run, simulations, *overrides, episodes=2):
    testing = {"search": simulations, "episodes": episodes}
    return set(evaluate(run, {"testing": testing}, *overrides)["returns"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Lock", "SavedLock"])
def test_an_untrained_policy_finds_the_best_line_past_a_lure(untrained, name):
    assert returns(untrained("Lock"), 0, named(name)) != {4}
    assert returns(untrained("Lock"), 128, named(name)) == {4}


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn", "rainbow", "sac", "a2c"])
def test_other_agents_guide_a_search(untrained, agent):
    assert returns(untrained("SavedLock", f"agent={agent}"), 128, episodes=1) == {4}


def test_rewards_are_scaled_as_the_values_were(untrained):
    run = untrained("SavedLock", "environment.kwargs.scale=1e-4", "agent.normalize_rewards=true")
    assert returns(run, 128, episodes=1).pop() == pytest.approx(4e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source"),
    [
        *(("Coin", x) for x in ["own", "python", "global python", "global numpy", "torch"]),
        *(("SavedCoin", x) for x in ["own", "python"]),
        ("ModelledCoin", "own"),
    ],
)
def test_a_search_does_not_see_the_next_random_number(untrained, name, source):
    """One that did, or that drew once for each action, would guess."""
    before = random.getstate()
    overrides = named(name), f"environment.kwargs.source={source}"
    assert returns(untrained("Coin"), 96, *overrides, episodes=2) == {1}
    assert random.getstate() == before


def test_results_that_differ_only_in_their_rewards_are_told_apart(untrained):
    assert returns(untrained("Coin"), 128, named("Toll"), episodes=8) == {-1.2}


@pytest.mark.parametrize("tossed", [1, 10])
def test_a_secret_is_found_that_is_made_late_or_pays_late(untrained, tossed):
    with pytest.raises(RollcastError, match="has hidden information"):
        returns(untrained("LateCard"), 2, f"environment.kwargs.tossed={tossed}")


def test_episodes_that_never_look_alike_are_searched_only_on_the_users_word(untrained):
    with pytest.raises(RollcastError, match=r"give environment\.fully_observed=true"):
        returns(untrained("Market"), 2)
    assert min(returns(untrained("Market"), 16, "environment.fully_observed=true", episodes=8)) >= 0


def test_one_simulation_is_the_bare_policy(untrained):
    assert returns(untrained("Lock"), 1) == returns(untrained("Lock"), 0)


def test_a_subclass_with_other_rules_is_not_searched_by_its_parents_model(untrained):
    assert returns(untrained("Coin"), 64, named("KindCoin"), episodes=1) == {2}


@pytest.mark.parametrize("name", ["Tasks", "UnsavedTasks"])
def test_each_episodes_own_task_is_searched(untrained, name):
    assert returns(untrained("Lock"), 4, named(name), "testing.tasks=[1,2,3,3,1,2]") == {1}


@pytest.mark.slow
def test_a_compiled_environment_is_copied_and_each_search_is_kept(cli):
    run = cli.train("environment.id=CartPole-v1", *UNTRAINED, "environment.max_episode_steps=30")
    assert cli.score(run, 2) < 25
    output = cli.run("rollcast", "test", run.path, "--episodes", 2, "--search", 64)
    assert "mean return 30.0" in output
    assert "With 64 simulations, in " in output
    assert len(list((run.path / "test-results").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ShortNim", "SavedNim"])
def test_an_untrained_policy_beats_perfect_play_from_a_won_position(untrained, name):
    against = {"against": f"{HERE}:Counting"}
    testing = "testing={search:128,episodes:1}"
    sides = evaluate(untrained("ShortNim"), named(name), testing, **against)["sides"]
    assert [sides["first"]["wins"], sides["second"]["losses"]] == [1, 1]


@pytest.mark.parametrize(
    ("trained_on", "name", "cause"),
    [
        ("Coin", "Card", "has hidden information, so it cannot be searched fairly"),
        ("Coin", "ForgetfulCoin", "Give its Outcome a `chance` for each state"),
        ("ShortNim", "BlindNim", "has hidden information, so it cannot be searched fairly"),
        ("ShortNim", "SharedNim", "one player gains what the other loses"),
        ("Lock", "BadlySavedLock", "same actions from one position gave other results"),
    ],
)
def test_what_cannot_be_searched_is_refused(untrained, trained_on, name, cause):
    with pytest.raises(RollcastError, match=cause):
        returns(untrained(trained_on), 8, named(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["environment.id=Blackjack-v1"], "hidden information"),
        (["environment.id=Pendulum-v1"], "needs Discrete actions"),
        ([named("Lock"), "agent.recurrent=gru"], "no frame stack or agent.recurrent"),
        ([named("ShortNim"), "agent.teams={a:first,b:second}"], "two players that share a policy"),
    ],
)
def test_the_command_says_why_it_cannot_search(cli, settings, cause):
    run = cli.train(*UNTRAINED, *settings)
    assert cause in cli.run("rollcast", "test", run.path, "--search", 4, status=1)


def test_a_loaded_policy_searches_a_saved_or_a_replayed_position(untrained):
    policy = load_policy(untrained("SavedLock", "agent=dqn"))
    env = gym.wrappers.TimeLimit(SavedLock(), 9)
    observation, info = env.reset()
    mask = {"action_masks": info["action_mask"]}
    for depth, best in enumerate(LINE):
        assert policy.search(observation, 128, env=env, **mask) == best
        assert policy.search(observation, 128, seed=0, actions=LINE[:depth], **mask) == best
        observation, *_ = env.step(best)
    with pytest.raises(RollcastError, match="gave another observation"):
        policy.search(2, seed=0, actions=LINE[:1], **mask)
    with pytest.raises(RollcastError, match="Give the seed="):
        policy.search(2, **mask)


def test_a_loaded_policy_searches_a_game_and_a_batch_of_a_models_observations(untrained):
    game = SavedNim()
    game.reset()
    game.step(0)
    policy = load_policy(untrained("ShortNim"), named("SavedNim"))
    assert policy.search(game.observe("second"), 128, env=game) == 0
    policy = load_policy(untrained("Coin"), named("ModelledCoin"))
    assert policy.search(np.array([0, 1, 1]), 256).tolist() == [2, 2, 2]


def test_a_scripted_opponent_must_choose_an_allowed_action(untrained):
    with pytest.raises(RollcastError, match="greedy chose 3, which is not an allowed action"):
        evaluate(untrained("ShortNim"), "testing.episodes=1", against=f"{HERE}:greedy")


@pytest.mark.parametrize("against", [None, "random", f"{HERE}:greedy"])
def test_only_a_run_has_a_checkpoint_to_play_against(untrained, against):
    with pytest.raises(RollcastError, match="--against-checkpoint is of another run"):
        evaluate(untrained("ShortNim"), against=against, against_checkpoint="best")


def test_a_run_with_a_colon_in_its_name_is_an_opponent_and_not_code(cli, untrained):
    run = untrained("ShortNim")
    shutil.copytree(run, cli.folder / "nim-12:30")
    assert "in all" in cli.run("rollcast", "test", run, "--against", "nim-12:30", "--episodes", 1)


@pytest.mark.slow
def test_a_person_plays_a_game_from_each_side(cli, untrained, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\nthree\n7\n 2\n1\n2\n1\n0\n"))
    words = "rollcast", "test", untrained("ShortNim"), "--search", 128, "--against", "human"
    output = cli.run(*words)
    assert output.count("Type one of those numbers.") >= 3
    assert output.count("A new game begins.") == 2
    assert output.index("You lost.") < output.index("You won.")
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "input ended before the game did" in cli.run(*words, status=1)


@pytest.mark.slow
def test_alphazeros_bare_policy_and_values_learn_nim(cli):
    run = cli.train(named("SavedNim"), *ZERO, *GROUPS, "training.steps=896")
    policy = load_policy(run.path)
    sticks = np.array([1, 2, 3, 6, 4])
    seen = {"sticks": sticks, "action_mask": np.arange(3) < sticks[:, None]}
    assert policy.action_probabilities(seen)[range(4), [0, 1, 2, 1]].min() > 0.6
    assert policy.values(seen) == pytest.approx([1, 1, 1, 1, -1], abs=0.4)


@pytest.mark.slow
def test_alphazero_resumes_to_the_weights_of_an_unbroken_run_with_chance(cli):
    settings = named("Coin"), *ZERO, *GROUPS, "agent.simulations=3"
    whole = cli.train(*settings, "training.steps=128")
    broken = cli.train(*settings, "training.steps=64")
    cli.run("rollcast", "train", "--resume", broken.path, "executor=debug", "training.steps=128")
    assert broken.summary["weights_sha256"] == whole.summary["weights_sha256"]


def test_alphazero_stops_at_what_it_cannot_search(cli):
    assert "hidden information" in cli.train(named("Card"), *ZERO, FEW, status=1).output
    assert "searches in its actors" in cli.train(*ZERO, "layout.envs=server", status=1).output


def test_alphazeros_ranks_give_the_same_weights_with_any_actors_and_it_exports(shell):
    import onnxruntime

    settings = "environment=connect-four", *ZERO, *GROUPS, "environment.group_size=2"
    settings += "layout.ranks=2", "training.steps=256"
    first, second = (shell.train(*settings, f"layout.actors={n}") for n in (1, 2))
    assert first.summary["weights_sha256"] == second.summary["weights_sha256"]
    shell.run("rollcast", "export", first.path, "zero.onnx")
    board = {"observation": np.zeros((1, 6, 7, 2), np.int8), "action_mask": np.ones((1, 7), "i1")}
    session = onnxruntime.InferenceSession(shell.folder / "zero.onnx")
    inputs = {x.name: board[x.name.rpartition(".")[2]] for x in session.get_inputs()}
    expected, _ = load_policy(first.path).predict(board, deterministic=True)
    assert session.run(None, inputs)[0] == expected
