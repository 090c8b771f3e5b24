"""`rollcast profile`."""

import json
from argparse import Namespace
from pathlib import Path

from rollcast.accel.fpga.xrt import read_summary
from rollcast.experiments.monitoring.bottleneck import diagnose, shares, verdict
from rollcast.experiments.monitoring.profile import PROFILE
from rollcast.experiments.reports.plots import plot_profile
from rollcast.experiments.reports.tables import as_text
from rollcast.experiments.run_folder import FORMAT, RunFolder
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, read_json

_TITLES = {"kernels": "Kernels", "pcie": "PCIe", "ddr": "DDR and other memory"}


def run(arguments: Namespace) -> int:
    is_file = Path(arguments.target).expanduser().is_file() or arguments.target.lower().endswith(
        ".csv"
    )
    (_xrt if is_file else _run)(arguments.target, arguments.json)
    return 0


def _xrt(file: str, as_json: bool) -> None:
    summary = read_summary(file)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    for name, rows in summary.items():
        # As XRT gave them, and not rounded.
        exact = [
            {
                k.replace("_", " "): "N/A"
                if x is None
                else x
                if isinstance(x, str)
                else f"{x:.10g}"
                for k, x in row.items()
            }
            for row in rows
        ]
        print(f"{_TITLES[name]}\n{as_text(exact) if rows else 'XRT recorded none.'}\n")


def _run(target: str, as_json: bool) -> None:
    folder = RunFolder.find_one(target).path
    if not (profile := read_json(folder / PROFILE)):
        raise RollcastError(f"{folder} has no {PROFILE}. Let it finish a round.")
    check_format(folder / PROFILE, profile, FORMAT)
    if as_json:
        print(
            json.dumps(
                profile | {"shares": shares(profile), "limit": diagnose(profile)._asdict()},
                indent=2,
            )
        )
        return
    rows = [
        {
            "role": role,
            "stage": stage,
            "seconds": float(profile["seconds"][role][stage]),
            "%": round(100 * share),
            "": "#" * round(30 * share),
        }
        for role, stages in shares(profile).items()
        for stage, share in stages.items()
    ]
    lag = profile["policy_lag"]
    print(as_text(rows))
    print(f"{'policy lag':<13}{lag['mean']:.2f} on average, and {lag['most']:.0f} at most")
    print(verdict(profile))
    plot_profile(shares(profile), f"Limited by {diagnose(profile).stage}", folder / "profile.png")
    print(f"The chart is in {folder / 'profile.png'}")
