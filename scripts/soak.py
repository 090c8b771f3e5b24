"""Kills a run's processes at random, and checks that it ends as an unbroken run does."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from support.runs import ROLLCAST, process_tree, summary_of, table_row, trained

from rollcast.deploy.rank_restarts import wait_until_unlocked
from rollcast.runtime.run_files import read_status

CASES = {
    "lunarlander": [
        *("environment=lunarlander", "environment.group_size=4", "layout.ranks=2"),
        *("layout.envs=server", "layout.actors=1", "layout.workers=2"),
    ],
    "cartpole": ["environment=cartpole", "agent=dqn", "layout.envs=inline", "layout.actors=2"],
    "pong": ["environment=pong", "layout.envs=server", "layout.actors=2", "layout.workers=2"],
}
_COMMON = "training.target_return=null", "agent.schedule_steps=10000000", "layout.threads=1"
_KILLS_FOR_EACH_CHECKPOINT = 4
"""At most. Otherwise a run that is slow to start might never get to train."""
_ROLES = {
    "rollcast.envserver.server.worker": "workers",
    "rollcast.envserver.server.control": "servers",
    "rollcast.actors.actor": "actors",
    "learner": "ranks",
}


def role_of(process: psutil.Process, root: int, has_mpi: bool) -> str | None:
    """Return None for the small processes that only watch a rank."""
    words = process.cmdline()
    if process.pid == root or "rollcast.deploy.mpiexec" in words:
        return "launchers"
    if "train" in words:
        return "launchers" if has_mpi else "ranks"
    return next((role for word, role in _ROLES.items() if word in words), None)


class Soak:
    """A run whose command is given again whenever that has been killed, as Slurm would do."""

    def __init__(self, settings: list[str], folder: Path, rng: random.Random) -> None:
        self.folder = folder
        self.kills = Counter[str]()
        self.megabytes: list[float] = []
        """The largest rank's memory, at each kill while the run was training."""
        self._has_mpi = "layout.ranks=2" in settings
        self._rng = rng
        endless = "training.steps=null", "checkpoint.every_s=2", "resume=auto", f"run_dir={folder}"
        self._words = [*ROLLCAST, "train", *settings, *endless]
        self._start()

    def kill_one(self) -> None:
        if (status := self._command.poll()) is not None:
            sys.exit(f"The run ended by itself, with status {status}. See {self.folder}")
        with suppress(psutil.Error, IndexError):  # a process may end meanwhile
            root = self._command.pid
            roles = {x: role_of(x, root, self._has_mpi) for x in process_tree(root)}
            if read_status(self.folder).ranks:
                ranks = [x.memory_info().rss for x, role in roles.items() if role == "ranks"]
                self.megabytes.append(max(ranks, default=0) / 1e6)
            victim = self._rng.choice([x for x, role in roles.items() if role])
            victim.kill()
            self.kills[str(roles[victim])] += 1
            if victim.pid == root:
                self._command.wait()
                wait_until_unlocked(self.folder)
                self._start()

    @property
    def newest_checkpoint(self) -> Path | None:
        return max(self.folder.glob("checkpoints/step-*"), default=None)

    def wait_for_checkpoint_after(self, earlier: Path | None) -> None:
        while self.newest_checkpoint == earlier and self._command.poll() is None:
            time.sleep(0.1)

    def stop(self) -> None:
        """Wait until the run is training, and then have it save and end."""
        for _ in range(2):  # ranks that have lost their launcher save one as they end
            self.wait_for_checkpoint_after(self.newest_checkpoint)
        self._command.terminate()
        self._command.wait()

    def _start(self) -> None:
        with (self.folder.parent / "output.txt").open("a") as output:
            self._command = subprocess.Popen(self._words, stdout=output, stderr=output)


def episodes_of(run: Path) -> list[str]:
    return (run / "episodes.csv").read_text().splitlines()


def soak(name: str, options: argparse.Namespace, folder: Path) -> bool:
    settings = [*CASES[name], *_COMMON, f"seed={options.seed}"]
    rng = random.Random(options.seed)
    run = Soak(settings, folder / "run", rng)
    ends = time.monotonic() + 60 * options.minutes
    while time.monotonic() < ends:
        earlier = run.newest_checkpoint
        for _ in range(_KILLS_FOR_EACH_CHECKPOINT):
            time.sleep(rng.uniform(0.5, 1.5) * options.every)
            run.kill_one()
        run.wait_for_checkpoint_after(earlier)
    run.stop()
    summary = summary_of(run.folder)
    with trained([*settings, f"training.steps={summary['steps']}"]) as unbroken:
        same_weights = summary["weights_sha256"] == summary_of(unbroken)["weights_sha256"]
        same_episodes = episodes_of(run.folder) == episodes_of(unbroken)
    half = len(run.megabytes) // 2
    memory = [median(part or [0]) for part in (run.megabytes[:half], run.megabytes[half:])]
    table_row(
        name,
        ", ".join(f"{count} {role}" for role, count in sorted(run.kills.items())),
        f"{summary['steps']:,}",
        f"{summary['episodes']:,}",
        *("yes" if x else "NO" for x in (same_weights, same_episodes, summary["exact"])),
        "{:.0f} to {:.0f}".format(*memory),
    )
    return same_weights and same_episodes and summary["exact"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (all)")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--every", type=float, default=4, help="mean seconds between kills (4)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{unknown.pop()} is not one of {', '.join(CASES)}")
    columns = "Case", "Killed", "Steps", "Episodes", "Same weights", "Same episodes", "`exact`"
    table_row(*columns, "A rank's MB, by half")
    table_row(*["---"] * (len(columns) + 1))
    Path("runs").mkdir(exist_ok=True)
    failed = []
    for name in options.cases or CASES:
        folder = Path(tempfile.mkdtemp(prefix=f"soak-{name}-", dir="runs"))
        if not soak(name, options, folder):
            failed.append(str(folder))
    if failed:
        sys.exit(f"FAIL: see {', '.join(failed)}")


if __name__ == "__main__":
    main()
