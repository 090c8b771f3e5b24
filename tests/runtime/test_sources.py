"""A process that lives through an edit of the user's code gets what a new process would."""

import importlib
import sys

import pytest

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import load_object, pickle_object, register_object
from rollcast.runtime.imports.sources import digests_of
from rollcast.runtime.ownership import library_call

PROJECT = {
    "mine.py": "from parts.gains import gain\nfrom parts import base\nVALUE = gain + base.ONE + 10",
    "other.py": "from parts.base import ONE\nVALUE = ONE\nclass Own: ...",
    "parts/__init__.py": "",
    "parts/gains.py": "from .base import ONE\ngain = 100 * ONE",
    "parts/base.py": "ONE = 1",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path, PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield tmp_path
    for name in ("mine", "other", "imported_early", "parts", "parts.gains", "parts.base"):
        sys.modules.pop(name, None)


load = library_call()(load_object)


@pytest.mark.parametrize("name", ["mine.py:VALUE", "mine:VALUE"])
def test_each_call_gets_the_code_as_it_is_now(project, name):
    assert load(name) == 111
    write(project, {"mine.py": PROJECT["mine.py"].replace("10", "20")})
    assert load(name) == 121
    write(project, {"parts/base.py": "ONE = 2"})
    assert load(name) == 222


def test_an_edit_reaches_every_file_that_imports_it(project):
    assert (load("mine.py:VALUE"), load("other.py:VALUE")) == (111, 1)
    write(project, {"parts/base.py": "ONE = 2"})
    assert (load("mine.py:VALUE"), load("other.py:VALUE")) == (212, 2)


def test_code_is_kept_until_it_is_edited_and_for_the_rest_of_that_call(project):
    own = load("other.py:Own")
    with library_call():
        assert load("other.py:Own") is own
        before = digests_of([str(project / "other.py")])
        write(project, {"parts/base.py": "ONE = 2"})
        assert load("other.py:Own") is own
        assert digests_of([str(project / "other.py")]) == before
    assert load("other.py:Own") is not own
    assert digests_of([str(project / "other.py")]) != before


def test_an_edit_that_fails_is_tried_again_and_never_replaced_by_the_old_code(project):
    load("mine:VALUE")
    write(project, {"parts/base.py": "ONE = 1 / 0"})
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            load("mine:VALUE")
    write(project, {"parts/base.py": "ONE = 3"})
    assert load("mine:VALUE") == 313


def test_two_projects_each_get_their_own_module_of_one_name(project):
    write(project / "a", PROJECT)
    write(project / "b", PROJECT | {"parts/base.py": "ONE = 2"})
    assert [load(f"{folder}/mine.py:VALUE") for folder in "aba"] == [111, 212, 111]


def test_an_edit_between_the_callers_import_and_the_first_call_is_seen(project, monkeypatch):
    write(project, {"imported_early.py": "VALUE = 1"})
    monkeypatch.syspath_prepend(project)
    importlib.import_module("imported_early")
    write(project, {"imported_early.py": "VALUE = 22"})
    assert load("imported_early:VALUE") == 22


def test_an_object_of_an_edited_module_is_refused_until_that_is_reloaded(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    other = importlib.import_module("other")
    send = library_call()(lambda: pickle_object(register_object(other.Own)))
    send()
    write(project, {"parts/base.py": "ONE = 22"})
    with pytest.raises(RollcastError, match=r"Reload parts\.base, then other, and pass the new"):
        send()
    importlib.reload(sys.modules["parts.base"])
    importlib.reload(other)
    send()
