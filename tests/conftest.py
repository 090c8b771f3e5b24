"""The fixtures that run commands, and the `subprocess` and `needs` marks."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings
from packages import is_installed
from processes import ROOT, InProcess, Shell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@contextmanager
def _shell_in(folder):
    with tempfile.TemporaryDirectory() as temporary:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        ours = {"PATH": path, "TMPDIR": temporary, "ROLLCAST_KEY": str(folder / "key")}
        outer = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "ROLLCAST_"))}
        shell = Shell(folder, outer | ours)
        try:
            yield shell
            shell.stop_all()
            shell.assert_nothing_left()
        finally:
            shell.kill_all()


@pytest.fixture
def shell(tmp_path):
    """Runs the installed commands, and fails the test if a process or a socket outlives them."""
    with _shell_in(tmp_path) as shell:
        yield shell


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory):
    """A `shell` for the servers and runs that a file's tests share."""
    with _shell_in(tmp_path_factory.mktemp("shared")) as shell:
        yield shell


@pytest.fixture
def cli(tmp_path):
    """Runs `rollcast` commands in this process, in the same folder as `shell`."""
    return InProcess(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _children_get_signals():
    """Children inherit an ignored signal, as under `nohup`, but not one that has a handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Torch's threads spin while they wait, which is slow when tests share the cores."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"shell", "module_shell"} & set(item.fixturenames):
            item.add_marker("subprocess")
        if item.get_closest_marker("subprocess"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    missing = []
    for mark in item.iter_markers("needs"):
        missing += [f"the package {name}" for name in mark.args if not is_installed(name)]
        if mark.kwargs.get("root") and os.geteuid() != 0:
            missing.append("root")
    if missing:
        # In CI a skip would hide a step that is missing from the set-up.
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs {', '.join(missing)}")


@pytest.fixture(autouse=True)
def _subprocesses_are_marked(request, monkeypatch):
    """Fail a test of the quick tier if it, or Rollcast under it, starts another program."""
    started = []
    start = subprocess.Popen.__init__

    def spy(process, args, *rest, **options):
        frame = sys._getframe(1)
        while frame.f_code.co_filename == subprocess.__file__:
            frame = frame.f_back
        caller = Path(frame.f_code.co_filename)
        is_ours = caller.is_relative_to(ROOT) and "site-packages" not in caller.parts
        if is_ours and args[0] != "git":  # every run asks git for its commit, which is instant
            started.append(args)
        start(process, args, *rest, **options)

    if not request.node.get_closest_marker("subprocess"):
        monkeypatch.setattr(subprocess.Popen, "__init__", spy)
    yield
    assert not started, "Mark this test with @pytest.mark.subprocess"
