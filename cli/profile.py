"""`rollcast profile`: shows where a run's time went, or reads a Xilinx XRT profile summary."""

import json
from argparse import Namespace
from pathlib import Path

from rollcast.accel.fpga.xrt import read_summary
from rollcast.experiments.monitoring.bottleneck import diagnose, link_lines, shares, verdict
from rollcast.experiments.monitoring.profile import PROFILE
from rollcast.experiments.reports.plots import plot_profile
from rollcast.experiments.reports.tables import as_text
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, read_json
from rollcast.runtime.migration import FORMAT

_XRT_TITLES = {"kernels": "Kernels", "pcie": "PCIe", "ddr": "DDR and other memory"}


def run(arguments: Namespace) -> int:
    target = arguments.target
    if Path(target).expanduser().is_file() or target.lower().endswith(".csv"):
        _show_xrt_summary(target, arguments.json)
    else:
        _show_run_profile(target, arguments.json)
    return 0


def _show_xrt_summary(file: str, as_json: bool) -> None:
    summary = read_summary(file)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    for name, rows in summary.items():
        shown = [
            {key.replace("_", " "): _unrounded(value) for key, value in row.items()} for row in rows
        ]
        print(f"{_XRT_TITLES[name]}\n{as_text(shown) if rows else 'XRT recorded none.'}\n")


def _unrounded(value: str | float | None) -> str:
    """Return a value as XRT gave it. `as_text` would round a number."""
    if value is None:
        return "N/A"
    return value if isinstance(value, str) else f"{value:.10g}"


def _show_run_profile(target: str, as_json: bool) -> None:
    folder = RunFolder.find_one(target).path
    profile = read_json(folder / PROFILE)
    if not profile:
        raise RollcastError(f"{folder} has no {PROFILE}. Let it finish a round.")
    check_format(folder / PROFILE, profile, FORMAT)
    if as_json:
        analysis = {"shares": shares(profile), "limit": diagnose(profile)._asdict()}
        print(json.dumps(profile | analysis, indent=2))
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
    print(*link_lines(profile), verdict(profile), sep="\n")
    plot_profile(shares(profile), f"Limited by {diagnose(profile).stage}", folder / "profile.png")
    print(f"The chart is in {folder / 'profile.png'}")
