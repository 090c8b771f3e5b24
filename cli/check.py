"""`rollcast check`."""

from argparse import Namespace
from contextlib import ExitStack
from statistics import fmean

from rollcast.cli.envserver import recipe_of
from rollcast.envserver.check.conformance import ConformanceSuite
from rollcast.envserver.check.random_play import play_randomly
from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.proto.spaces import brief
from rollcast.runtime.errors import RollcastError, explain


def run(arguments: Namespace) -> int:
    try:
        address = Address.parse(arguments.env)
    except RollcastError:
        if "://" in arguments.env:
            raise
        return _check_environment(recipe_of(arguments))
    failed = 0
    with ExitStack() as stack:
        suite = ConformanceSuite(address, arguments.timeout, stack)
        print(f"{address} serves {suite.offer.description}")
        for verdict, claim, detail in suite.results():
            print(f"{verdict:<9}{claim} {detail}".rstrip(), flush=True)
            failed += verdict == "FAILED"
    print(f"{failed} of the checks failed." if failed else "The server keeps to the protocol.")
    return int(failed > 0)


def _check_environment(recipe: Recipe) -> int:
    try:
        trial = play_randomly(recipe)
    except Exception as error:
        raise RollcastError(explain(error)) from None
    described = trial.description
    returns = trial.returns
    differs = trial.differs_at
    rows = {
        "environment": f"{described.name}, {'native' if described.native else 'scalar'}",
        "observations": brief(described.stacked_space),
        "actions": brief(described.action_space)
        + " with a mask" * (described.mask_leaf is not None),
        "task sets": ", ".join(f"{name} ({n})" for name, n in described.task_sets.items()),
        "speed": f"{trial.steps_per_second:,.1f} steps/s for one, over {trial.steps:,} steps",
        "episodes": f"{len(returns)}, mean return {fmean(returns):,.2f}"
        if returns
        else "none ended",
        "seed": "repeats"
        if differs is None
        else f"DOES NOT repeat, from step {differs}. Draw from self.np_random.",
        "bounds": f"OUTSIDE: {trial.outside}. Widen the space, or clip."
        if trial.outside
        else "every observation was inside its space",
    }
    print("\n".join(f"{name:<14}{text}" for name, text in rows.items() if text))
    return int(differs is not None or bool(trial.outside))
