"""The `rollcast export` command: writes a run's policy as ONNX or as C."""

import signal
from argparse import Namespace
from pathlib import Path

from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.ownership import without_gc_of_imports


def run(arguments: Namespace) -> int:
    folder = RunFolder.find_one(arguments.run)
    file = Path(arguments.file).expanduser()
    is_onnx = file.suffix.lower() == ".onnx"
    if is_onnx:
        print("Tracing the policy with torch, which takes a while.", flush=True)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch would take Ctrl-C for a failed trace
    with without_gc_of_imports():
        from rollcast.experiments.evaluation.exporting import export  # it loads torch
    settings = expand_files(parse(arguments.overrides))
    inputs, outputs = export(folder, settings, arguments.checkpoint, file, arguments.team)
    written = file if is_onnx else f"{file} and {file.with_suffix('.h')}"
    print(f"Wrote {written}, from {', '.join(inputs)} to {', '.join(outputs)}")
    return 0
