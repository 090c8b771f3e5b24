"""The shape of the source: its layers, what each imports, and the size of its folders."""

import ast
import re
import sys
import tomllib
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from itertools import chain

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


SOURCES = [path for folder in LAYERS for path in sorted((ROOT / folder).rglob("*.py"))]


@cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports_of(path):
    """Yield the dotted names that a file imports when it runs, inside its functions too."""
    for_types = [
        line
        for node in nodes_of(path)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for line in node.body
    ]
    for node in nodes_of(path):
        if node in for_types:
            continue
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
    for name in chain(*map(imports_of, (ROOT / folder).rglob("*.py"))):
        library, *inside = name.split(".")
        assert library not in LAYERS[folder] | {"pickle"}, name
        assert library != "rollcast" or inside[0] in above, name


def test_no_modules_import_each_other_in_a_circle():
    graph = {}
    for path in SOURCES:
        module = ".".join(["rollcast", *path.relative_to(ROOT).with_suffix("").parts])
        names = set(imports_of(path))
        graph[module] = names | {name.rpartition(".")[0] for name in names}
    order = list(TopologicalSorter(graph).static_order())  # a circle raises CycleError
    assert order.index("rollcast.runtime.errors") < order.index("rollcast.cli.main")


def test_the_folders_of_agents_import_one_way():
    order = ["common", "networks", "data", "search", "acting", "training", "teams", "bases"]
    folders = {path.parent.name for path in ROOT.glob("agents/*/__init__.py")}
    assert folders == {*order, "offline", "planning"}
    for number, folder in enumerate(order):
        for name in chain(*map(imports_of, (ROOT / "agents" / folder).glob("*.py"))):
            if name.startswith("rollcast.agents."):
                assert name.split(".")[2] in order[: number + 1], (folder, name)


def test_no_folder_has_more_than_sixteen_modules_side_by_side():
    modules = [*SOURCES, *ROOT.glob("scripts/*.py"), *ROOT.glob("tests/**/test_*.py")]
    counts = Counter(path.parent for path in modules if path.name != "__init__.py")
    assert {folder.name for folder, count in counts.items() if count > 16} == set()


def test_numbas_own_njit_is_used_only_through_the_safer_cache():
    assert not [path for path in SOURCES if "numba.njit" in imports_of(path)]


def test_no_line_packs_several_assignments_into_a_tuple():
    packed = [
        f"{path}:{node.lineno}"
        for path in SOURCES
        for node in nodes_of(path)
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Tuple)
        and isinstance(node.value, ast.Tuple)
    ]
    assert not packed


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import rollcast.cli.main", {"numpy", "pydantic"}),
        ("import rollcast.cli.envserver", {"torch", "numba", "mpi4py", "rich", "tensorboard"}),
        ("import rollcast.cli.train", {"matplotlib"}),
        ("import rollcast.cli.info, rollcast.cli.profile", {"torch", "numba"}),
        ("import rollcast.cli.viewer, rollcast.viewer.recorder", {"torch", "numba"}),
        ("import rollcast.agents.ppo", {"zmq", "mpi4py", "sympy", "torch._dynamo"}),
        (
            "import rollcast.actors.actor as a, rollcast.agents.teams.agent; a.load_backend()",
            {"torch"},
        ),
        ("import rollcast.accel.cpu.conv", {"torch"}),
    ],
)
def test_nothing_heavy_is_imported_indirectly(shell, code, unwanted):
    loaded = shell.run(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)").split()
    assert not unwanted & set(loaded)


def test_the_files_that_the_development_page_names_exist():
    page = (ROOT / "docs/development.md").read_text()
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    assert len(named) > 20
    assert not [name for name in named if not (ROOT / name).exists()]
