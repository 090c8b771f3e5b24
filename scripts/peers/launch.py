"""Installs the peers, and starts them. `turns.py` is the other side."""

import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from peers.turns import REPORT_PREFIX
from support.runs import SAMPLE_EVERY_S, Timing, megabytes_of, output_of
from support.workloads import WORKLOADS, Workload

from rollcast.runtime.machine import usable_cores

_HERE = Path(__file__).resolve().parent
PEERS_FOLDER = Path(os.environ.get("ROLLCAST_PEERS", _HERE.parents[1] / ".tools/peers")).resolve()
_OWN_PYTHONS = dict.fromkeys(["SBX", "rsl_rl", "OpenSpiel", "BitBully"], sys.executable)
_OWN_PYTHONS |= {"Rejax": "3.11", "RLtools": "3.11"}
"""The peers with an environment of their own. The others are in Rollcast's."""
_FORMS = {
    "subprocess": ", subprocesses",
    "compiled": ", torch.compile",
    "pool": ", EnvPool on every core",
    "serial pool": ", EnvPool on one thread",
}


class Peer(NamedTuple):
    name: str
    threads: int
    form: str = "dummy"
    """Stable-Baselines3's kind of vector environment, or whether rsl_rl's networks are compiled."""
    device: str = "cpu"

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'' if self.threads == 1 else 's'}"
        return f"{self.name}, {threads}{_FORMS.get(self.form, '')}"


def candidates(work: Workload, names: tuple[str, ...], cores: int) -> list[Peer]:
    """Return each peer in each setting that might be its best."""
    threads = sorted({cores, *(2**power for power in range(cores.bit_length()))}, reverse=True)
    if work.has_pixels and cores > 1:
        threads.remove(1)  # convolutions always gain from a second thread
    # A process for each environment pays only where a step is costly.
    forms = ["subprocess", "dummy"] if work.is_emulated else ["dummy"]
    if work.env_id.startswith("envpool:"):
        forms = ["pool", "serial pool"]
    elif "rsl_rl" in names:  # torch.compile needs a C++ compiler
        forms = ["eager", "compiled"] if shutil.which("g++") else ["eager"]
    return [Peer(name, count, form) for name in names for count in threads for form in forms]


def python_of(name: str, folder: Path) -> str:
    """Return the Python that has a peer. Make its environment first, if its pins have changed."""
    is_carried = name == "rsl_rl" and importlib.util.find_spec(name)  # as by `gpu.py --offline`
    if name not in _OWN_PYTHONS or is_carried:
        return sys.executable
    pins = _HERE / f"{name.lower()}.txt"
    environment = folder / name.lower()
    python = str(environment / "bin/python")
    installed = environment / "installed.txt"
    if not installed.exists() or installed.read_text() != pins.read_text():
        print(f"Installing {name} into {environment}", file=sys.stderr)
        uv = shutil.which("uv") or str(Path(sys.executable).with_name("uv"))
        output_of(uv, "venv", "--allow-existing", "--python", _OWN_PYTHONS[name], str(environment))
        output_of(uv, "pip", "sync", "--python", python, str(pins))
        shutil.copyfile(pins, installed)
    return python


def _settings(name: str, folder: Path) -> dict[str, str]:
    """Return the variables that keep a peer on the CPU, and keep what it compiles in `folder`."""
    if name == "RLtools":  # it compiles into the temporary folder
        return {"TMPDIR": str(folder / "rltools")}
    if name == "rsl_rl":
        return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled-torch")}
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


class RunningPeer:
    """A peer's process, which trains only during its turns."""

    def __init__(self, peer: Peer, workload: str, folder: Path) -> None:
        self.peer = peer
        module, *options = {
            "Rejax": ["peers.rejax_training"],
            "RLtools": ["peers.rltools_training"],
            "rsl_rl": ["peers.rsl_rl_training", *peer[2:]],
            "sb3-contrib": ["peers.stable_baselines", "sb3_contrib", *peer[2:]],
            "SBX": ["peers.stable_baselines", "sbx", peer.form],
            "Stable-Baselines3": ["peers.stable_baselines", "stable_baselines3", *peer[2:]],
        }[peer.name]
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python_of(peer.name, folder), "-m", module, workload, str(peer.threads), *options],
            cwd=_HERE.parent,
            env=os.environ | _settings(peer.name, folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def take_turn(self, seconds: float) -> Timing:
        print(seconds, file=self._process.stdin, flush=True)
        megabytes = 0.0
        with ThreadPoolExecutor(1) as pool:
            report = pool.submit(self._read_report)
            while not report.done():
                megabytes = max(megabytes, megabytes_of(self._process.pid))
                try:
                    report.result(SAMPLE_EVERY_S)
                except TimeoutError:
                    continue
            return Timing(megabytes=megabytes, **report.result())

    def close(self) -> None:
        self._process.communicate()  # the end of its input ends it
        self._errors.close()

    def _read_report(self) -> dict[str, float]:
        for line in self._process.stdout:
            if line.startswith(REPORT_PREFIX):
                return json.loads(line.removeprefix(REPORT_PREFIX))
        self._errors.seek(0)
        sys.exit(f"{self.peer} failed:\n{self._errors.read()}")


class Peers:
    """Finds each workload's fastest peer, and remembers it for this machine."""

    def __init__(self, folder: Path, tries_all: bool) -> None:
        """Without `tries_all`, only the first-named peer is tried, in each of its settings."""
        self._folder = folder
        self._tries_all = tries_all
        self._file = folder / "winners.json"

    def start_best(self, workload: str, names: tuple[str, ...], seconds: float) -> RunningPeer:
        """Start the winner among `names`. If it is not known, give each candidate a turn."""
        cores = len(usable_cores())
        key = f"{workload} by {' or '.join(names)} on {cores} cores of {platform.node()}"
        winners = json.loads(self._file.read_text()) if self._file.exists() else {}
        if key in winners and not self._tries_all:
            return RunningPeer(Peer(*winners[key]), workload, self._folder)
        speeds: dict[RunningPeer, float] = {}
        for peer in candidates(WORKLOADS[workload], names if self._tries_all else names[:1], cores):
            running = RunningPeer(peer, workload, self._folder)
            speeds[running] = running.take_turn(seconds).speed
            print(f"{workload}: trying {peer}: {speeds[running]:,.0f}", file=sys.stderr)
            if len(speeds) > 1:
                loser = min(speeds, key=speeds.get)
                loser.close()
                del speeds[loser]
        (winner,) = speeds
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file.write_text(json.dumps(winners | {key: winner.peer}, indent=1))
        return winner
