"""The release tells sources apart, and nothing else does."""

import runpy
import shutil
import sys
import tomllib

import pytest
from processes import ROOT

from rollcast.cli import main
from rollcast.runtime.release import VERSION, release, shipped_files

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture
def copy(tmp_path):
    root = tmp_path / ".copy"
    for name in shipped_files(ROOT):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, root / name)
    return root


def release_of(root):
    return runpy.run_path(root / "runtime/release.py")["release"]()


def test_it_starts_with_the_version_of_the_package():
    assert release().partition("+")[0] == VERSION == PROJECT["project"]["version"]


def test_a_copy_has_the_same_release_whatever_is_left_lying_in_it(copy):
    for name in (
        "agents/ppo.py.orig",
        "agents/._ppo.py",
        "agents/__pycache__/ppo.cpython-313.pyc",
        "experiments/runs/first/config.yaml",
        "viewer/page/page.js~",
        "my_env.py",
    ):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text("stray")
    (copy / "agents/.#ppo.py").symlink_to("nowhere")
    assert release_of(copy) == release()


def test_each_edit_addition_and_renaming_gives_another_release(copy):
    seen = [release()]
    for name in ("agents/ppo.py", "experiments/config/defaults.yaml", "accel/cpu/conv/new.py"):
        with (copy / name).open("a") as file:
            file.write("\n")
        seen.append(release_of(copy))
    (copy / "accel/cpu/conv/new.py").rename(copy / "accel/cpu/conv/newer.py")
    assert len({*seen, release_of(copy)}) == 5


@pytest.mark.parametrize("command", [*PROJECT["project"]["scripts"], "rollcast fpga"])
def test_each_command_prints_it(command, monkeypatch, capsys):
    words = command.split()
    monkeypatch.setattr(sys, "argv", [*words, "--version"])
    with pytest.raises(SystemExit) as ended:
        getattr(main, words[0])()
    assert (ended.value.code, capsys.readouterr().out) == (0, f"rollcast {release()}\n")
