"""The shape of the package, and that it works away from the checkout."""

import ast
import shutil
import sys
import sysconfig
import tomllib

import pytest
from processes import ROOT

# Each may import only from those before it, and never the libraries beside it.
LAYERS = {
    "runtime": {"torch"},
    "proto": {"torch"},
    "envserver": {"torch"},
    "accel": {"zmq", "mpi4py"},
    "agents": {"zmq", "mpi4py"},
    "actors": {"mpi4py", "torch"},
    "learner": set(),
    "viewer": {"torch"},
    "deploy": set(),
    "experiments": set(),
    "cli": set(),
}


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_folder_is_a_layer_and_is_packaged():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert list(project["tool"]["setuptools"]["package-dir"].values()) == list(LAYERS)
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_from_those_above_it(folder):
    above = list(LAYERS)[: list(LAYERS).index(folder) + 1]
    for name in imports_of(folder):
        library, *inside = name.split(".")
        assert library not in LAYERS[folder] | {"pickle"}, name
        assert library != "rollcast" or inside[0] in above, name


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import rollcast.cli.main", {"numpy", "pydantic"}),
        ("import rollcast.cli.envserver", {"torch", "numba", "mpi4py", "rich", "tensorboard"}),
        ("import rollcast.cli.viewer, rollcast.viewer.recorder", {"torch", "numba"}),
        ("import rollcast.agents.ppo", {"zmq", "mpi4py", "torch"}),
        ("import rollcast.actors.actor as a, rollcast.agents.ppo; a.load_backend()", {"torch"}),
        ("import rollcast.accel.cpu.conv", {"torch"}),
    ],
)
def test_nothing_heavy_is_imported_indirectly(shell, code, unwanted):
    loaded = shell.run(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)").split()
    assert not unwanted & set(loaded)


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
    run = shell.train("training.steps=512", launcher=(venv / "bin/rollcast", "train"))
    assert run.summary["steps"] == 512
