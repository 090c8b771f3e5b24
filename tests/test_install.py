"""Rollcast works away from the checkout, and CI installs what the tests need."""

import re
import shutil
import sys
import sysconfig

import pytest
from packages import PACKAGES
from processes import ROOT


def test_ci_installs_exactly_the_packages_that_tests_look_for():
    listed = re.search(r"packages=\(([^)]*)\)", (ROOT / ".ci/run").read_text())[1]
    assert set(listed.split()) == set(PACKAGES)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.needs("git"))])
def test_it_trains_when_installed_elsewhere(shell, source):
    copy = shell.folder / "copy"
    venv = shell.folder / "venv"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    if source == "wheel":
        shell.run("uv", "build", "--wheel", "--out-dir", "dist", copy)
        (package,) = (shell.folder / "dist").glob("*.whl")
    else:
        git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            shell.run(*git, *words)
        package = f"git+file://{copy}"
    shell.run("uv", "venv", "--python", sys.executable, venv)
    shell.run("uv", "pip", "install", "--python", venv, "--no-deps", package)
    shutil.rmtree(copy)
    # Borrows the libraries. A path in a .pth file does not bring that folder's editable install.
    (libraries,) = venv.glob("lib/*/site-packages")
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = "import rollcast.cli.main as main; print(main.__file__)"
    assert shell.run(venv / "bin/python", "-c", where).startswith(str(libraries))
    # Compiling the kernels is most of a first run, so only the wheel's does, and in one process.
    kernels = libraries / "rollcast/accel/cpu"
    if source == "git":
        shutil.copytree(ROOT / "accel/cpu/__pycache__", kernels / "__pycache__", dirs_exist_ok=True)
        shutil.copystat(ROOT / "accel/cpu/kernels.py", kernels / "kernels.py")
    executor = "executor=local" if source == "git" else "executor=debug"
    run = shell.train("training.steps=512", executor, launcher=(venv / "bin/rollcast", "train"))
    assert run.summary["steps"] == 512
