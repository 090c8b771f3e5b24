"""Whole runs on games: learning, teams, self-play, resuming, and using the result."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from games import GAMES, NIM
from processes import Run

from rollcast.experiments import RollcastError, evaluate, load_policy
from rollcast.viewer.run_reader import RunReader

pytestmark = pytest.mark.slow

CUES = f"environment.id={GAMES}:Cues"
SMALL = "environment.count=4", "environment.group_size=2", "agent.hidden=[16]", "agent.lr=0.01"
PPO = *SMALL, "agent={unroll:8,minibatch:16,epochs:2}"
REPLAY = *SMALL, "agent.unroll=4", "agent={minibatch:32,warmup_steps:64,updates_per_step:0.25}"
SELF_PLAY = f"environment.id={NIM}", "agent.self_play={pool:3,every_steps:100}"
TWO_LAYERS = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, space, frozen="first"):
        super().__init__()
        self.first, self.second = (nn.Linear(*space.shape * 2) for _ in range(2))
        getattr(self, frozen).requires_grad_(False)
"""


def hash_of(run):
    return run.summary["weights_sha256"]


def resume(cli, run, *overrides, status=0):
    words = "--resume", run.path, "executor=debug", *overrides
    return cli.run("rollcast", "train", *words, status=status)


@pytest.mark.parametrize(
    "agent",
    [
        ("agent=ppo", *PPO),
        ("agent=ppo", *PPO, "agent.fused=false", "environment.kwargs.masked=true"),
        ("agent=impala", *SMALL, "agent.unroll=4"),
        ("agent=dqn", *REPLAY),
        ("agent=apex", *REPLAY, "environment.kwargs.masked=true"),
        ("agent=pqn", *PPO),
    ],
)
def test_each_role_learns_a_policy_of_its_own(cli, agent):
    run = cli.train(CUES, *agent, "training.steps=800")
    assert "red (red_0, red_1); blue (blue_0)" in run.output
    assert evaluate(run.path, "testing.episodes=30")["teams"] == {"red": 1, "blue": 1}


@pytest.mark.parametrize("agent", [("agent=sac",), ("agent=ddpg", "agent.noise=ou")])
def test_box_actions_are_learned(cli, agent):
    run = cli.train(f"environment.id={GAMES}:Steering", *agent, *REPLAY, "training.steps=1600")
    assert min(evaluate(run.path, "testing.episodes=30")["teams"].values()) > -0.15


def test_the_critic_learns_the_scripted_games_returns(cli):
    settings = "agent={gamma:0.5,gae_lambda:1,epochs:10,minibatch:null,lr:0.05,lr_schedule:linear}"
    # The rounds' ends fall in the middle of games.
    run = cli.train(
        f"environment.id={GAMES}:ScriptedTurns",
        *SMALL,
        settings,
        "agent.unroll=7",
        "agent.activation=relu",
        "training.steps=1400",
    )
    values = load_policy(run.path).values(np.array([[0, 0], [3, 0], [1, 1]]))
    assert values == pytest.approx([7 - 32 / 2, -32, 8], abs=0.3)


def test_only_the_critic_reads_the_state(cli):
    explained = []
    for state in (False, True):
        settings = "environment.kwargs.secret=true", f"environment.state={state}"
        run = cli.train(CUES, *PPO, *settings, "training.steps=960")
        explained.append(float(run.progress[-1]["teams/red/train/explained_variance"]))
    assert explained[0] < 0.3
    assert explained[1] > 0.8
    policy = load_policy(run.path, team="blue")
    assert policy.predict(np.eye(3), deterministic=True)[0].tolist() == [1, 2, 3]
    with pytest.raises(RollcastError, match="reads the game's state"):
        policy.values(np.eye(3))


def test_self_play_finds_the_winning_moves_of_nim(cli):
    run = cli.train(
        f"environment.id={NIM}",
        "environment={count:32,group_size:32}",
        "agent={unroll:16,minibatch:64,epochs:3,lr:0.01,hidden:[32],entropy_coef:0.05}",
        "agent.self_play={pool:3,every_steps:4000}",
        "training.steps=20000",
    )
    sticks = np.array([n for n in range(1, 12) if n % 4])
    observation = {"sticks": sticks, "action_mask": np.arange(3) < sticks[:, None]}
    action, _ = load_policy(run.path).predict(observation, deterministic=True)
    assert (action + 1).tolist() == (sticks % 4).tolist()
    assert float(run.progress[-1]["self_play/rating"]) > 100
    assert float(run.progress[-1]["self_play/pool"]) == 3

    sides = evaluate(run.path, "testing.episodes=50", against="random")["sides"]
    assert [sum(side[x] for x in ("wins", "draws", "losses")) for side in sides.values()] == [
        50,
        50,
    ]
    assert sides["first"]["wins"] > 45
    assert sides["second"]["wins"] > 40
    untrained = cli.train(*SELF_PLAY, *PPO, "training.steps=1")
    output = cli.run("rollcast", "test", untrained.path, "--against", run.path, "--episodes", 50)
    assert re.search(r"as first +wins \d+ .*\nas second .*\nin all .* losses (8|9|10)\d ", output)


def test_a_seed_gives_the_same_weights_and_a_resume_keeps_the_pool(cli):
    first, second = (cli.train(*SELF_PLAY, *PPO, "training.steps=192") for _ in range(2))
    assert hash_of(first) == hash_of(second)
    assert hash_of(cli.train(*SELF_PLAY, *PPO, "training.steps=192", "seed=1")) != hash_of(first)
    pool = first.checkpoint.state["pool.parameters@all.past"]
    assert pool.any(axis=1).tolist() == [True, True, False]
    resume(cli, first, "training.steps=288")
    grown = first.checkpoint.state["pool.parameters@all.past"]
    assert (grown[:2] == pool[:2]).all()
    assert grown[2].any()


def test_replay_is_saved_and_resumed_for_each_seat(cli):
    run = cli.train(CUES, "agent=dqn", *REPLAY, "training.steps=96")
    resume(cli, run, "training.steps=160")
    saved = run.checkpoint.experience(3)
    seats = "0.acted@red", "1.acted@red", "0.acted@blue"
    assert [saved[name].sum() for name in seats] == [40, 40, 40]
    assert float(run.progress[-1]["teams/blue/train/n_updates"]) == (160 - 64) / 4


def test_a_frozen_team_plays_as_its_run_did_and_outlives_that_run(cli):
    source = cli.train(CUES, "agent=dqn", *REPLAY, "training.steps=800")
    weights = source.checkpoint.weights["parameters@blue"]
    teams = "agent.teams={left: red_0, right: red_1, old: 'blue_*'}"
    run = cli.train(CUES, *PPO, teams, f"agent.frozen.old={source.path}", "training.steps=64")
    again = f"agent.frozen.old={source.path}"
    heir = cli.train(CUES, *PPO, teams, f"init_from={run.path}", again, "training.steps=32")
    assert (heir.checkpoint.weights["parameters@old"] == weights).all()
    shutil.rmtree(source.path)
    resume(cli, run, again, "training.steps=128")
    other = f"agent.frozen.old={heir.path}"
    assert "must keep its frozen teams" in resume(cli, run, other, status=1)
    assert (run.checkpoint.weights["parameters@old"] == weights).all()
    assert evaluate(run.path, "testing.episodes=20")["teams"]["old"] == 1
    assert load_policy(run.path, team="old").values(np.eye(3)).argmax(axis=1).tolist() == [0, 1, 2]


def test_init_from_leaves_a_frozen_team_as_its_own_run_has_it(cli):
    first, second = (cli.train(CUES, *PPO, "training.steps=32", f"seed={n}") for n in (1, 2))
    sources = f"init_from={first.path}", f"agent.frozen.blue={second.path}"
    run = cli.train(CUES, *PPO, *sources, "agent.lr=1e-30", "training.steps=32")
    for team, source in {"red": first, "blue": second}.items():
        name = f"parameters@{team}"
        assert run.checkpoint.state[name] == pytest.approx(source.checkpoint.state[name])


def test_a_teams_weights_are_refused_once_another_layer_is_frozen(cli):
    (cli.folder / "two_layers.py").write_text(TWO_LAYERS)
    source = cli.train(CUES, *PPO, "agent.network=two_layers.py:Net", "training.steps=32")
    other = "agent.network_kwargs.frozen=second"
    for words in (("--resume", source.path), (CUES, *PPO, f"init_from={source.path}")):
        output = cli.run("rollcast", "train", *words, other, "executor=debug", status=1)
        assert re.search(r"second\.weight@blue was trained, and is now frozen", output)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.subprocess)])
def test_the_return_and_the_teams_returns_are_of_the_same_fair_sample_of_games(request, ranks):
    terminal = request.getfixturevalue("cli" if ranks == 1 else "shell")
    sizes = "environment={count:512,group_size:128}", "agent={unroll:1,hidden:[4],epochs:1}"
    lottery = f"environment.id={GAMES}:Lottery", f"layout.ranks={ranks}", "training.steps=1024"
    row = terminal.train(*lottery, *sizes).progress[-1]
    mean = float(row["rollout/ep_rew_mean"])
    assert abs(mean) < 0.3  # three standard errors. The best 100 of a group of 128 have 0.38
    for team in ("red", "blue"):
        assert float(row[f"teams/{team}/ep_rew_mean"]) == pytest.approx(mean, abs=1e-5)


def test_a_game_that_crashes_is_restarted(cli):
    run = cli.train(CUES, *PPO, "environment.kwargs.fails_after=70", "training.steps=800")
    assert run.summary["restarts"] >= 2
    assert evaluate(run.path, "testing.episodes=20")["teams"] == {"red": 1, "blue": 1}


def test_each_team_has_a_curve_in_the_viewer_and_in_info(cli):
    run = cli.train(CUES, *PPO, "training.steps=64")
    last = {team: float(run.progress[-1][f"teams/{team}/ep_rew_mean"]) for team in ("red", "blue")}
    assert {team: points[-1] for team, points in RunReader(run.path).read()["teams"]} == {
        team: [64, mean] for team, mean in last.items()
    }
    (row,) = json.loads(cli.run("rollcast", "info", run.path, "--format", "json"))
    assert {team: row[f"{team} return"] for team in last} == last
    with pytest.raises(RollcastError, match=r"The teams are red, blue\. Choose one with team=NAME"):
        load_policy(run.path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([CUES, "agent=reinforce"], "reinforce cannot learn a game"),
        ([CUES, "agent.recurrent=gru"], "ppo cannot learn a game, since agent.recurrent is set"),
        ([CUES, "agent=td3"], r"td3 cannot act in Discrete"),
        ([CUES, "agent.teams={all: '*'}"], "red_0 and blue_0 have different spaces"),
        ([CUES, "agent.teams={red: 'red*'}"], "puts blue_0 in 0 teams"),
        ([CUES, "agent.teams={red: 'green*'}"], "No player matches agent.teams.red"),
        ([CUES, "agent.frozen.bleu=run"], "no team 'bleu' for agent.frozen. Did you mean blue"),
        (["agent.self_play.pool=3"], "is for PettingZoo environments"),
        (["environment.id=mpe2.simple_v3", "agent.self_play.pool=3"], "needs two players"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(cli, overrides, message):
    assert message in cli.train(*overrides, status=1).output


def test_ranks_and_a_server_train_a_game_whose_turns_vary(shell):
    server = shell.serve(NIM, "--envs", 4, "--workers", 1)
    assert "keeps to the protocol" in shell.run("rollcast", "check", server.address)
    settings = *SELF_PLAY[1:], *PPO, "layout.ranks=2", "training.steps=640"
    served = shell.train(f"environment.servers={server.address}", *settings)
    inline = shell.train(SELF_PLAY[0], *settings, "layout.envs=inline")
    assert hash_of(served) == hash_of(inline)
    assert float(served.progress[-1]["train/n_updates"]) > 20


@pytest.mark.subprocess
def test_a_team_is_exported(cli, shell):
    import onnxruntime

    run = cli.train(CUES, *PPO, "training.steps=800")
    assert "Choose one with --team" in cli.run("rollcast", "export", run.path, "a.onnx", status=1)
    printed = shell.run("rollcast", "export", run.path, "blue.onnx", "--team", "blue")
    assert [line.split()[0] for line in printed.splitlines()] == ["Tracing", "Wrote"]
    session = onnxruntime.InferenceSession(shell.folder / "blue.onnx")
    (action,) = session.run(None, {"observation": np.eye(3, dtype=np.float32)})
    assert action.tolist() == [1, 2, 3]


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_self_play_that_format_1_stored_mid_game_is_resumed(cli, agent):
    """The runs were written by commit 60b8d1b."""
    run = Run(shutil.copytree(Path(__file__).with_name("format-1") / agent, cli.folder / "run"))
    before = run.checkpoint.state
    assert "were cut" not in resume(cli, run, "training.steps=80")
    after = run.checkpoint.state
    assert run.summary["steps"] == 80
    assert (after["parameters"] != before["parameters"]).any()
    assert (after["pool.parameters@player.past"] == before["pool.parameters@player.past"]).all()
