"""Starts real commands for tests, and keeps track of everything that they start in turn."""

import csv
import gc
import io
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from rollcast.cli import main
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime import ownership

ENVS = Path(__file__).with_name("envs.py")
ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
ALONE = ("rollcast", "train")
RANKS = ("mpirun", "-n", 2, "learner")
_RUN_NUMBERS = itertools.count()
_EXPORT_EACH = """
import gc, sys
from rollcast.cli.main import rollcast
for run in sys.argv[1:]:
    sys.argv[1:] = "export", run, f"{run}.onnx"
    try:
        rollcast()
    except SystemExit as end:
        assert end.code == 0, end.code
    gc.unfreeze()  # or torch's objects are reported as leaked at exit
"""


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return result


class Command(subprocess.Popen):
    @property
    def output(self):
        return self.log.read_text()

    @property
    def is_stopped(self):
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def wait_for(self, pattern):
        def found():
            ended = self.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return until(found)

    def finish(self, status=0):
        assert self.wait(280) == status, self.output
        return self.output

    def descendants(self, word):
        found = psutil.Process(self.pid).children(recursive=True)
        return [process for process in found if word in " ".join(process.cmdline())]


class Run:
    def __init__(self, path):
        self.path = path

    def read(self, name):
        return json.loads((self.path / name).read_text())

    @property
    def summary(self):
        return self.read("summary.json")

    @property
    def checkpoint(self):
        return RunFolder(self.path).last_checkpoint()

    @property
    def progress(self):
        with (self.path / "progress.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    @property
    def episodes(self):
        lines = (self.path / "episodes.csv").read_text().split("\n")[1:-1]
        return [list(map(float, line.split(","))) for line in lines]


class Terminal:
    """What `Shell` and `InProcess` share. Each has a `folder`, and its own `run`."""

    def __init__(self, folder):
        self.folder = folder

    def train(self, *overrides, launcher=ALONE, status=0):
        run = Run(self.folder / f"run-{next(_RUN_NUMBERS)}")
        run.output = self.run(*launcher, *overrides, f"run_dir={run.path}", status=status)
        return run

    def score(self, run, episodes=20):
        """Test the run in this process, and return its mean return."""
        InProcess(self.folder).run("rollcast", "test", run.path, "--episodes", episodes)
        return run.read("test-results.json")["mean_return"]


class InProcess(Terminal):
    """Runs `rollcast` commands in the test's own process, which takes a tenth of the time.

    It trains with `executor=debug`: one rank, with its actor on a thread and inline environments.
    Warnings that the command logs go to `caplog`, and not to its output.
    """

    draws_returns = False
    """Whether a run draws returns.png, which takes longer than a short run does."""

    def run(self, program, *words, status=0):
        assert program == "rollcast"
        output = io.StringIO()
        with ExitStack() as stack:
            stack.enter_context(chdir(self.folder))
            stack.enter_context(redirect_stdout(output))
            stack.enter_context(redirect_stderr(output))
            stack.enter_context(patch.object(sys, "argv", [program, *map(str, words)]))
            if not self.draws_returns:
                stack.enter_context(patch("rollcast.experiments.monitoring.chart_process._plot"))
            # A command expects to own its process, so undo what it changes.
            stack.enter_context(patch.object(sys, "path", list(sys.path)))
            stack.enter_context(patch.dict(os.environ))
            stack.enter_context(patch.object(ownership, "_is_owned", False))
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
            stack.callback(gc.unfreeze)
            try:
                main.rollcast()
            except SystemExit as end:
                code = end.code
        if isinstance(code, str):  # as the interpreter does on its way out
            print(code, file=output)
            code = 1
        assert code == status, output.getvalue()
        return output.getvalue()

    def train(self, *overrides, status=0):
        return super().train("executor=debug", *overrides, status=status)


class Shell(Terminal):
    """Runs commands as real processes."""

    def __init__(self, folder, environment):
        super().__init__(folder)
        self.environment = environment
        self._commands = []

    def start(self, *words, **variables):
        log = self.folder / f"command-{len(self._commands)}.txt"
        with log.open("w") as output:
            command = Command(
                list(map(str, words)),
                cwd=self.folder,
                env=self.environment | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        command.log = log
        self._commands.append(command)
        return command

    def run(self, *words, status=0, **variables):
        return self.start(*words, **variables).finish(status)

    def under_way(self, *words, run="run"):
        """Start a run that has no end, and wait until it is learning."""
        endless = "training.steps=null", "training.target_return=null", f"run_dir={run}"
        command = self.start(*words, *endless)
        command.wait_for(r"(?m)^[\d,]+ steps")
        return command, Run(self.folder / run)

    def export_each(self, runs):
        """Run `rollcast export RUN RUN.onnx` for each, and return the "Wrote" lines.

        They share one process, since loading torch's exporter takes longer than an export does.
        """
        lines = self.run(sys.executable, "-c", _EXPORT_EACH, *runs).splitlines()
        assert all(line.startswith("Tracing") for line in lines[::2]), lines
        return lines[1::2]

    def serve(self, *arguments):
        server = self.start("envserver", *arguments)
        server.address = server.wait_for(r" at (\S+) ")[1]
        return server

    def stop_all(self):
        for command in reversed(self._commands):
            command.terminate()
            command.wait(30)

    def assert_nothing_left(self):
        with suppress(AssertionError):
            until(lambda: not self._survivors(), 15)
        assert not [process.cmdline() for process in self._survivors()]
        left = Path(self.environment["TMPDIR"]).glob("rollcast-*")
        assert not (folders := {path: list(path.iterdir()) for path in left}), folders

    def kill_all(self):
        for process in self._survivors():
            with suppress(psutil.Error):
                process.kill()

    def _survivors(self):
        """Orphans are no longer our descendants, but they still have this test's own TMPDIR."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TMPDIR") == self.environment["TMPDIR"]
        ]
