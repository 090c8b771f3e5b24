"""`origin.json`: the code and packages that each start of a run had."""

import platform
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.files import read_json


def record_origin(run: RunFolder, steps: int) -> None:
    installed = (
        found.stem for folder in reversed(sys.path) for found in Path(folder).glob("*.dist-info")
    )
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "steps": steps,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "git": _commit_of(Path.cwd()),
        "rollcast_git": _commit_of(root)
        if ((root := Path(__file__).parents[2]) / ".git").exists()
        else None,
        "packages": dict(sorted(name.rpartition("-")[::2] for name in installed)),
    }
    earlier = (read_json(run.path / "origin.json") or {}).get("starts", [])
    run.write_result("origin.json", {"starts": [*earlier, start]})


def _commit_of(folder: Path) -> dict[str, Any] | None:
    command = "git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10)
        commit, _, dirty = said.stdout.decode().strip().partition("-")
        return {"commit": commit, "modified": bool(dirty)}
    return None
