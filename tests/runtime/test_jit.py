"""Numba's cache, where machines share a disk and where nothing can be written."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest

KERNEL = """
from rollcast.runtime.installation.jit import njit

@njit("i8(i8)", cache=True)
def double(x):
    return 2 * x
"""
ENV = """
import numba
from rollcast.envserver import CompiledEnv

@numba.njit(cache=True)
def helper(x):
    return x + 1

class Mine(CompiledEnv):
    @staticmethod
    @numba.njit(cache=True)
    def observe(x):
        return helper(x)

assert Mine.observe(1) == 2
"""


def test_two_kinds_of_processor_never_write_the_same_file(shell):
    (shell.folder / "mine.py").write_text(KERNEL + ENV)
    written = []
    for processor in ({}, {"NUMBA_CPU_NAME": "generic"}):
        # Each finds the cache empty, as two that start at once do.
        shell.run(sys.executable, "mine.py", **processor)
        written.append(set(shell.folder.glob("__pycache__/*.nb?")))
        for file in written[-1]:
            file.unlink()
    assert [len(files) for files in written] == [6, 6]
    assert not written[0] & written[1]


def test_a_cached_kernel_follows_an_edit_to_a_file_that_it_uses(tmp_path):
    factor = tmp_path / "factor.txt"
    header = f"from pathlib import Path\nUSED = Path({str(factor)!r})\nN = int(USED.read_text())"
    source = KERNEL.replace("cache=True", "cache=True, uses=[USED]").replace("2 * x", "N * x")
    (tmp_path / "kernel.py").write_text(header + source)
    for value, hits in ((2, 0), (2, 1), (3, 0)):
        factor.write_text(str(value))
        kernel = runpy.run_path(str(tmp_path / "kernel.py"), run_name="__main__")["double"]
        assert (kernel(1), kernel.stats.cache_hits.total()) == (value, hits)


@pytest.fixture
def load_read_only(tmp_path, monkeypatch):
    """Files stand where Numba would make its folders, since permissions do not stop root."""
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "kernel.py").write_text(KERNEL)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: runpy.run_path(str(tmp_path / "kernel.py"), run_name="__main__")["double"]


@pytest.mark.parametrize("home", ["read-only", "unknown"])
def test_a_read_only_install_with_no_home_caches_in_a_private_folder(
    load_read_only, tmp_path, monkeypatch, home
):
    monkeypatch.chdir(tmp_path)
    if home == "unknown":  # as for a user id that the system does not list
        monkeypatch.delenv("HOME")
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert load_read_only()(4) == 8
    stats = load_read_only().stats
    assert sum(stats.cache_hits.values()) == 1
    folder = Path(stats.cache_path).parent
    assert (folder.parent, folder.stat().st_mode & 0o777) == (tmp_path, 0o700)


@pytest.mark.parametrize("kind", ["open to others", "link", "file"])
def test_a_temporary_folder_that_is_not_private_is_left_alone(load_read_only, tmp_path, kind):
    folder = tmp_path / f"rollcast-numba-{os.geteuid()}"
    if kind == "link":
        folder.symlink_to(tmp_path)
    elif kind == "file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o777)
    assert load_read_only()(4) == 8
    assert not list(tmp_path.rglob("*.nbc"))
