"""Writes `origin.json`: the git commits and the package versions at each start of a run."""

import platform
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.files import read_json
from rollcast.runtime.release import release

_ORIGIN = "origin.json"


def record_origin(run: RunFolder, steps: int) -> None:
    """Add this start or resume to the file. `steps` is the count that it starts from."""
    checkout = Path(__file__).parents[2]
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "steps": steps,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "git": _commit_of(Path.cwd()),
        "rollcast_git": _commit_of(checkout) if (checkout / ".git").exists() else None,
        # An editable install's metadata keeps the version that it was installed with.
        "packages": _installed_versions() | {"rollcast": release()},
    }
    earlier = (read_json(run.path / _ORIGIN) or {}).get("starts", [])
    run.write_result(_ORIGIN, {"starts": [*earlier, start]})


def _installed_versions() -> dict[str, str]:
    """Return each package's version, from the name of its `.dist-info` folder."""
    installed = []
    for folder in sys.path:
        for metadata in Path(folder).glob("*.dist-info"):
            name, _, version = metadata.stem.rpartition("-")
            installed.append((name, version))
    return dict(sorted(installed))


def _commit_of(folder: Path) -> dict[str, Any] | None:
    command = "git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"
    with suppress(OSError, subprocess.SubprocessError):
        result = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10)
        commit, _, dirty = result.stdout.decode().strip().partition("-")
        return {"commit": commit, "modified": bool(dirty)}
    return None
