"""The `rollcast export` command: writes a run's policy as ONNX."""

import signal
from argparse import Namespace
from pathlib import Path

from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError


def run(arguments: Namespace) -> int:
    folder = RunFolder.find_one(arguments.run)
    file = Path(arguments.file).expanduser()
    if file.suffix.lower() != ".onnx":
        raise RollcastError(f"{file} must end in .onnx, which is the one format.")
    print("Tracing the policy with torch, which takes a while.", flush=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch would take Ctrl-C for a failed trace
    from rollcast.experiments.evaluation.onnx_export import export  # it loads torch

    settings = expand_files(parse(arguments.overrides))
    names = export(folder, settings, arguments.checkpoint, file, arguments.team)
    print(f"Wrote {file}, from {', '.join(names['inputs'])} to {', '.join(names['outputs'])}")
    return 0
