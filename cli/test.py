"""`rollcast test`."""

from argparse import Namespace
from pathlib import Path
from statistics import pstdev

from rollcast.experiments.evaluation import evaluate, film
from rollcast.experiments.overrides import parse
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError


def run(arguments: Namespace) -> int:
    overrides = [word for word in arguments.words if "=" in word and not Path(word).is_dir()]
    runs = [
        run for word in arguments.words if word not in overrides for run in RunFolder.find(word)
    ]
    if not runs:
        raise RollcastError(
            "There is no run to test. Give the folder that `rollcast train` printed."
        )
    if arguments.video and len(runs) > 1:
        raise RollcastError(f"--video films one run, and these are {len(runs)}. Give one's folder.")
    settings = parse(overrides)
    if arguments.video:
        played = film(runs[0], settings, arguments.video)
        print(f"Filmed an episode of return {played.total:,.1f} in {arguments.video}")
    if arguments.episodes:
        settings["testing.episodes"] = arguments.episodes
    for folder in runs:
        results = evaluate(folder, settings)
        returns = results["returns"]
        print(
            f"{results['environment']} after {results['checkpoint_steps']:,} steps: mean return "
            f"{results['mean_return']:,.1f} (sd {pstdev(returns):,.1f}) "
            f"over {len(returns)} episodes"
        )
        if inference := results.get("inference"):
            print(
                f"On {inference['device']}: {inference['latency_ms']:.3f} ms for a batch of "
                f"{inference['batch']}, and {inference['agreement']:.2%} of actions the CPU's"
            )
        folder.write_result("test-results.json", results)
        print(f"The results are in {folder.path / 'test-results.json'}")
    return 0
