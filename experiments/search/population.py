"""Population-based training (Jaderberg et al., 2017).

The members train side by side. After each generation, the worst quarter start again from the
checkpoints of the best quarter, with settings close to theirs.
"""

import shutil

import numpy as np

from rollcast.experiments.config.schema import Config, is_fixed_in_run
from rollcast.experiments.search.folder import Search, Trial
from rollcast.experiments.search.trials import TrialRunner
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream


def check_population(config: Config) -> None:
    if not config.training.steps:
        raise RollcastError("tune.method=population divides training.steps up. Set that.")


def train_population(runner: TrialRunner, config: Config) -> Trial | None:
    """Train the population for all its generations, and return the last one's best member."""
    search = runner.search
    best = None
    for generation in range(search.tune.generations):
        prefix = _prefix(generation)
        if not search.named(prefix):
            if best and runner.is_out_of_time:
                break
            search.trials += _members(search, config, generation)
        runner.run(member for member in search.named(prefix) if member.state == "running")
        if runner.stop.signal or not search.ranked(prefix):
            return None
        best = search.ranked(prefix)[0]
        shutil.rmtree(search.path / _prefix(generation - 1), ignore_errors=True)
    if best:
        print(f"The best member scored {best.score:,.4g}, and is in {search.run_of(best).path}")
    return best


def _prefix(generation: int) -> str:
    return f"generation-{generation}/"


def _members(search: Search, config: Config, generation: int) -> list[Trial]:
    rng = stream(config.seed, "population", generation)
    total = config.training.steps or 0
    shared = {"training.steps": max(1, total * (generation + 1) // search.tune.generations)}
    if "agent.schedule_steps" not in search.space:
        shared["agent.schedule_steps"] = config.agent.schedule_steps or total
    earlier = search.named(_prefix(generation - 1))
    members = []
    for number in range(search.tune.population):
        member = Trial(
            f"{_prefix(generation)}member-{number}", {}, shared | {"seed": config.seed + number}
        )
        if earlier:
            _inherit(
                member, earlier[number], search.ranked(_prefix(generation - 1)), search, config, rng
            )
        else:
            member.values = {key: values.draw(rng) for key, values in search.space.items()}
        members.append(member)
    return members


def _inherit(
    member: Trial,
    own: Trial,
    ranked: list[Trial],
    search: Search,
    config: Config,
    rng: np.random.Generator,
) -> None:
    """Give a member its parent: its own last run or, if that failed or was poor, a good one."""
    quarter = max(1, search.tune.population // 4)
    is_kept = own in ranked[: search.tune.population - quarter]
    parent = own if is_kept else ranked[rng.integers(min(quarter, len(ranked)))]
    member.copy_of = parent.folder
    member.values = dict(parent.values)
    for key, values in () if is_kept else search.space.items():
        section, _, name = key.partition(".")
        if section == "agent" and name and not is_fixed_in_run(type(config.agent), name):
            member.values[key] = values.perturb(parent.values[key], rng)
