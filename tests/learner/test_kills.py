"""Real processes are killed, and the run ends as an unbroken one does."""

import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from processes import ALONE, EXAMPLES, Run, until
from small_runs import PACED, SHORT_ROUNDS, RankInProcess, wait_for_progress

from rollcast.deploy.rank_restarts import DeathCount

WANDER = f"environment.id={Path(__file__).parents[1]}/support/exact_envs.py:Wander"
SETTINGS = (
    *(WANDER, *SHORT_ROUNDS, "agent.epochs=1", "agent.normalize_rewards=true"),
    *("environment.group_size=2", "agent.schedule_steps=1000", "layout.threads=1"),
)
SERVED = "layout.envs=server", "layout.actors=1", "layout.workers=1"


def assert_ends_as_unbroken(terminal, command, run, *settings):
    command.terminate()
    assert "not exact" not in command.finish(143)
    unbroken = terminal.train(*settings, f"training.steps={run.summary['steps']}")
    assert run.summary["exact"] is None  # Wander is the user's own, with no save_state
    assert run.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    assert run.episodes == unbroken.episodes


def kill_rank_zero(command, run):
    restarts = command.output.count("Restarting from")
    (rank,) = [
        x for x in command.descendants("") if x.pid == run.read("live.json")["process"]["pid"]
    ]
    rank.kill()
    until(lambda: command.output.count("Restarting from") > restarts)
    command.wait_for(rf"(?s)(Restarting from.*){{{restarts + 1}}}\n[\d,]+ steps")


@pytest.mark.parametrize(
    ("layout", "victims"),
    [
        (SERVED, ["server.worker", "actors.actor", "server.control"]),
        (("layout.envs=inline", "layout.actors=1"), ["actors.actor"]),
    ],
    ids=["served", "inline"],
)
def test_each_kind_of_process_is_killed_in_turn(shell, cli, layout, victims):
    settings = *SETTINGS, "environment.kwargs.noise=global"
    command, run = shell.under_way(*ALONE, *settings, PACED, *layout, "checkpoint.every_s=0.5")
    for count, module in enumerate(victims, 1):
        command.descendants(module)[-1].kill()
        until(
            lambda count=count: (run.path / "events.jsonl").read_text().count("Recovered") >= count
        )
        wait_for_progress(run)
    until(lambda: list(run.path.glob("checkpoints/step-*")))
    kill_rank_zero(command, run)
    assert "The rank was killed by signal 9" in command.output
    assert_ends_as_unbroken(cli, command, run, *settings)


KILLED_AS_IT_STARTS = """
import os, pathlib, gymnasium as gym
def make():
    if not pathlib.Path("killed").exists():
        pathlib.Path("killed").touch()
        os.kill({victim}, 9)
    return gym.make("CartPole-v1")
def make_old():
    env = make()
    reset, step = env.reset, env.step
    env.reset = lambda: reset()[0]
    env.step = lambda action: (*step(action)[:3], {{}})
    return env
"""
OLD_GYM = "environment.id=doomed.py:make_old", f"environment.python={sys.executable}"


@pytest.mark.parametrize(
    ("layout", "victim"),
    [
        (SERVED, "os.getpid()"),
        (SERVED, "os.getppid()"),
        (["layout.envs=inline", "layout.actors=1"], "os.getpid()"),
        ([*OLD_GYM, "layout.workers=1"], "os.getpid()"),
    ],
    ids=["worker", "server", "actor", "stand-alone server"],
)
def test_a_process_that_is_killed_as_the_run_starts_is_replaced(shell, layout, victim):
    (shell.folder / "doomed.py").write_text(KILLED_AS_IT_STARTS.format(victim=victim))
    settings = "environment.id=doomed.py:make", *SHORT_ROUNDS, *layout, "training.steps=64"
    summary = RankInProcess(shell).train(*settings).summary
    assert (shell.folder / "killed").exists()
    assert (summary["steps"], summary["exact"]) == (64, True)


EDITS_AND_DIES = """
import os, pathlib, signal
import gymnasium as gym

class Editing(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        file = pathlib.Path("own_agent.py")
        if self.steps == 20 and "# edited" not in file.read_text():
            file.write_text(file.read_text() + "# edited")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

def make():
    return Editing(gym.make("FrozenLake-v1"))
"""


def test_a_new_actor_that_loads_an_edited_policy_is_not_exact(shell):
    shutil.copy(EXAMPLES / "own_agent.py", shell.folder)
    (shell.folder / "editing.py").write_text(EDITS_AND_DIES)
    own = "environment.id=editing.py:make", "agent=own_agent.py:QTable", "layout.envs=inline"
    sizes = "environment.count=2", "agent.unroll=8", "layout.actors=1", "training.steps=96"
    run = RankInProcess(shell).train(*own, *sizes)
    assert "the code of own_agent.py has changed" in (run.path / "train.log").read_text()
    assert run.summary["exact"] is False


def test_ranks_start_again_when_one_of_them_or_mpiexec_is_killed(shell):
    settings = *SETTINGS, "layout.ranks=2", "layout.envs=inline", "layout.actors=1"
    settings += "agent.recurrent=gru", "agent.minibatch=32"
    command, run = shell.under_way(*ALONE, *settings, PACED, "checkpoint.every_s=0.5")
    until(lambda: list(run.path.glob("checkpoints/step-*")))
    kill_rank_zero(command, run)
    command.descendants("mpiexec")[0].kill()
    command.wait_for(r"(?s)(Restarting from.*){2}\n[\d,]+ steps")
    assert_ends_as_unbroken(shell, command, run, *settings)


def test_a_rank_that_dies_before_any_checkpoint_starts_again_until_the_restarts_are_used(shell):
    settings = *SETTINGS, PACED, "layout.envs=inline", "environment.max_restarts=1"
    command = shell.start(*ALONE, *settings, "training.steps=null")
    run = Run(shell.folder / command.wait_for(r"(?s)run folder +(\S+).*\n[\d,]+ steps")[1])
    kill_rank_zero(command, run)
    assert len(list(shell.folder.glob("runs/**/config.yaml"))) == 1
    psutil.Process(command.pid).children()[0].kill()
    assert "has used its 1 restarts" in command.finish(-signal.SIGKILL)


def test_an_environment_that_kills_its_actor_at_the_same_step_has_its_episodes_cut(shell):
    crashing = "environment.kwargs={fails_at:6,fault:crash}", "layout.envs=inline"
    sizes = "environment.count=1", "environment.group_size=1", "agent.minibatch=4"
    run = shell.train(*SETTINGS, *crashing, *sizes, "layout.lag=0", "training.steps=8")
    assert "failed again at the same step" in run.output
    assert [run.summary[key] for key in ("exact", "steps", "restarts")] == [False, 8, 1]


def test_only_deaths_with_no_new_checkpoint_between_them_end_a_run(tmp_path):
    deaths = DeathCount(tmp_path, None)
    for steps in range(30):
        (tmp_path / f"checkpoints/step-{steps:012d}").mkdir(parents=True)
        assert deaths.allows_restart()
    assert [deaths.allows_restart() for _ in range(10)] == [True] * 9 + [False]
