"""Cheap runs, for tests that are about processes and faults rather than about learning."""

import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest.mock import patch

from processes import ENVS, InProcess, Terminal, until

PACED_WRAPPER = f"{Path(__file__).with_name('paced.py')}:Paced"
PACED = f"environment.wrappers=[{PACED_WRAPPER}]"
FEW_PROCESSES = ("layout.envs=server", "layout.actors=1", "layout.workers=1")
SHORT_ROUNDS = ("agent.unroll=4", "agent.hidden=[8]")
SMALL = (*FEW_PROCESSES, *SHORT_ROUNDS, "agent.epochs=1")
"""PPO with one actor and one worker for each rank. With 8 environments, a round is 32 steps."""
FRAGILE = (f"environment.id={ENVS}:Fragile", "agent.unroll=16", "training.steps=512")


class RankInProcess(InProcess):
    """Runs the rank in the test's process, and its actors and env server as real children.

    The children get `shell`'s environment, so that `shell` still finds any that is left behind.
    """

    def __init__(self, shell):
        super().__init__(shell.folder)
        self._environment = shell.environment

    def run(self, *words, status=0):
        with (
            patch.dict(os.environ, self._environment, clear=True),
            patch.object(tempfile, "tempdir", self._environment["TMPDIR"]),
        ):
            return super().run(*words, status=status)

    def train(self, *overrides, status=0):
        return Terminal.train(self, *FEW_PROCESSES, *overrides, status=status)


def steps_so_far(run):
    """Return the run's step count at the end of its latest episode."""
    episodes = run.episodes
    return episodes[-1][0] if episodes else 0


def wait_for_progress(run):
    """Wait for five rounds of 32 steps, which is more than could already be in flight."""
    before = steps_so_far(run)
    until(lambda: steps_so_far(run) > before + 5 * 32)


def kill_debug_run(command, run):
    """Kill a run with `executor=debug`, which has no child to remove its socket's folder."""
    (address,) = run.read("live.json")["learner"]["addresses"]
    command.kill()
    command.wait()
    shutil.rmtree(Path(address.removeprefix("ipc://")).parent)


def assert_saved_when_interrupted(run):
    assert run.summary["stop_reason"] == "interrupted"
    assert run.checkpoint.counters.steps == run.summary["steps"] > 0


def assert_ctrl_c_saves(command, run):
    os.killpg(command.pid, signal.SIGINT)  # the whole group, as a terminal does
    output = command.finish(130)
    assert "Traceback" not in output
    assert "--resume run" in output
    assert_saved_when_interrupted(run)
