"""Trains with no preset, with the defaults for each kind of environment and then without them."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from support.runs import table_row

from rollcast.envserver.local.factory import describe
from rollcast.experiments import evaluate, train
from rollcast.experiments.config.defaults import with_defaults
from rollcast.experiments.config.resolve import resolve

_OTHER_UNITS = f"{Path(__file__).resolve().with_name('support')}/other_units.py:pendulum"
# With a module in front, an id selects no preset.
TASKS = [
    ("dqn", "gymnasium:CartPole-v1", 30_000),
    ("dqn", "gymnasium:Acrobot-v1", 30_000),
    ("dqn", "gymnasium:LunarLander-v3", 60_000),
    ("dqn", "gymnasium:FrozenLake-v1", 20_000),
    ("ppo", "gymnasium:CartPole-v1", 50_000),
    ("ppo", "gymnasium:Acrobot-v1", 50_000),
    ("ppo", "gymnasium:Pendulum-v1", 200_000),
    ("ppo", "gymnasium:Hopper-v5", 60_000),
    ("ppo", "minatar:MinAtar/Breakout-v1", 100_000),
    ("a2c", "gymnasium:Acrobot-v1", 50_000),
    ("td3", _OTHER_UNITS, 6_000),
]


def test_return(settings: dict[str, Any], seed: int) -> float:
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        train(settings, executor="debug", seed=seed, run_dir=run)
        return evaluate(run, "testing.episodes=20")["mean_return"]


def without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings, with the agent's own value for each key that its kind would change."""
    config = resolve(settings)
    chosen = with_defaults(config, settings, describe(config.environment.recipe)).config.agent
    return settings | {f"agent.{key}": x for key, x in config.agent if getattr(chosen, key) != x}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="parts of AGENT-ID, to choose among the tasks")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    table_row("Agent", "Environment", "Steps", "Median return", "Without these defaults")
    table_row("---", "---", "--:", "--:", "--:")
    for agent, env_id, steps in TASKS:
        if any(word in f"{agent}-{env_id}" for word in options.words or [""]):
            settings = {"agent": agent, "environment.id": env_id, "training.steps": steps}
            settings |= {
                "layout.threads": 1,
                "environment.group_size": 8,
                "checkpoint.replay": False,
            }
            medians = (
                median(test_return(each, seed) for seed in options.seeds)
                for each in (settings, without_defaults(settings))
            )
            name = env_id.rpartition(":")[2]
            table_row(agent, name, f"{steps:,}", *(f"{x:,.4g}" for x in medians))


if __name__ == "__main__":
    main()
