"""`rollcast compose`: chooses a job's layout, prints the alternatives, and writes a mapping."""

import json
import sys
from argparse import Namespace
from typing import Any

from rollcast.experiments.composer.auto_layout import measure
from rollcast.experiments.composer.table_planner import plan_from_tables
from rollcast.experiments.config.files import expand_files, with_file_flags
from rollcast.experiments.config.mappings import write_mapping
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.reports.tables import as_text
from rollcast.runtime.errors import RollcastError

_TOP_PLACEMENTS = 6


def run(arguments: Namespace) -> int:
    batches = (arguments.train_batch, arguments.insert_batch)
    settings = expand_files(with_file_flags(arguments, parse(arguments.overrides)))
    far = arguments.round_trip_ms, arguments.mbit, arguments.nodes
    if arguments.latencies and any(far):
        raise RollcastError("Planning from tables takes no --round-trip-ms, --mbit or --nodes.")
    if arguments.latencies and arguments.links:
        result = plan_from_tables(
            settings, arguments.latencies, arguments.links, arguments.fpga, batches
        )
    elif arguments.latencies or arguments.links or arguments.fpga or any(batches):
        raise RollcastError("Planning from tables needs both --latencies and --links.")
    else:
        result = measure(settings, far=far)
    if backup := write_mapping(arguments.out, result["mapping"]):
        print(f"The {arguments.out} that was there is now {backup}", file=sys.stderr)
    if arguments.json:
        print(json.dumps(result, indent=2))
        return 0
    if arguments.latencies:
        _show_planned(result)
    else:
        _show_measured(result)
    hint = "" if result.get("cannot_run") else f" Train with layout.mapping={arguments.out}"
    print(f"Wrote {arguments.out}.{hint}")
    return 0


def _show_measured(result: dict[str, Any]) -> None:
    print("A step is one group's, and the learner and replay are timed for one rank's round.")
    print(as_text(sorted(result["primitives"], key=lambda row: row["primitive"])), end="\n\n")
    for link in result["links"]:
        print(f"To {link['device']}: {link['latency_ms']:.3f} ms, {link['gb_per_s']:.1f} GB/s")
    if "server_link" in result:
        print(f"To the servers: {result['server_link']}")
    print(*result["absent"], "", sep="\n")
    _show_placements(result["placements"])
    best = ", ".join(f"{key} {value}" for key, value in result["mapping"].items())
    print(f"Best: {best}, at about {result['steps_per_second']:,.0f} steps/s.")
    if "nodes" in result:
        print("\nForecast, with as many environments and ranks for each node as this job has:")
        print(_as_table(result["nodes"]), end="\n\n")
        for part, nodes in result["gives_way_at_nodes"].items():
            print(f"At about {nodes:,} nodes, the {part} would take as long as this job's round.")


def _show_planned(result: dict[str, Any]) -> None:
    if modelled := result.get("modelled_fpga_ms"):
        times = ", ".join(f"{name} {ms:.6g} ms" for name, ms in modelled.items())
        print(f"FPGA, modelled and not measured, in place of any in the table: {times}\n")
    _show_placements(result["placements"])
    for device, ms in result["storage_ms"].items():
        print(f"Storage on {device}: {ms:.6f} ms")
    mapping = result["mapping"]
    print(
        f"\nBest: replay {mapping['RM']}, learner {mapping['Learner']}, storage {mapping['DS']}, "
        f"at {result['samples_per_second']:,.0f} samples/s ({result['iteration_ms']:.6g} ms)."
    )
    if result["cannot_run"]:
        print(f"It cannot run here. {result['cannot_run']}.")


def _show_placements(placements: list[dict[str, Any]]) -> None:
    """Print the best few, and the best for each value of `cannot_run` that is not among them."""
    shown = placements[:_TOP_PLACEMENTS]
    for placement in placements[_TOP_PLACEMENTS:]:
        if placement["cannot_run"] not in {other["cannot_run"] for other in shown}:
            shown.append(placement)
    print(_as_table(shown), end="\n\n")


def _as_table(rows: list[dict[str, Any]]) -> str:
    return as_text([{key.replace("_", " "): value for key, value in row.items()} for row in rows])
