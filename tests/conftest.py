import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from processes import Shell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def shell(tmp_path):
    """Runs the installed commands, and fails the test if a process or a socket outlives them."""
    with tempfile.TemporaryDirectory() as temporary:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        ours = {"PATH": path, "TMPDIR": temporary, "ROLLCAST_KEY": str(tmp_path / "key")}
        outer = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "ROLLCAST_"))}
        shell = Shell(tmp_path, outer | ours)
        try:
            yield shell
            shell.stop_all()
            shell.assert_nothing_left()
        finally:
            shell.kill_all()
