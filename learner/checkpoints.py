"""Checkpoints: a folder of safetensors and JSON, which appears whole or not at all."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from rollcast.agents.interface import Agent, AgentConfig, Learner, Named
from rollcast.agents.registry import make_agent
from rollcast.learner.tally import Tally
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, write_atomically, write_json

FORMAT = 1


def digest(*arrays: Any) -> str:
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(array.tobytes())
    return sha.hexdigest()


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-" + "[0-9]" * 12))


def save_checkpoint(folder: Path, agent: Agent, learner: Learner, tally: Tally, keep: int) -> None:
    path, partial = folder / f"step-{tally.steps:012d}", folder / ".partial"
    if path.exists():  # no round has finished since
        return
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    state = learner.state()
    write_atomically(partial / "learner.safetensors", safetensors.numpy.save(state))
    write_atomically(partial / "policy.safetensors", safetensors.numpy.save(learner.weights()))
    write_json(
        partial / "checkpoint.json",
        {
            "format": FORMAT,
            "steps": tally.steps,
            "rounds": tally.rounds,
            "episodes": tally.episodes,
            "restarts": tally.restarts,
            "seconds": tally.seconds,
            "weights_sha256": digest(state["parameters"]),
            "environment": agent.description.to_data(),
            "recent_episodes": list(tally.recent),
        },
    )
    partial.rename(path)
    for old in list_checkpoints(folder)[:-keep]:
        shutil.rmtree(old.rename(partial))  # renamed first, so that no half of one is ever listed


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    steps: int
    agent: Agent
    weights: Named


def load_checkpoint(path: Path, config: AgentConfig) -> Checkpoint:
    """The agent is made from `config`, so a checkpoint never names anything to import."""
    try:
        document = json.loads((path / "checkpoint.json").read_bytes())
        check_format(path / "checkpoint.json", document, FORMAT)
        agent = make_agent(config.model_dump(), Description.from_data(document["environment"]))
        weights = safetensors.numpy.load_file(path / "policy.safetensors")
        return Checkpoint(path, document["steps"], agent, weights)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise RollcastError(
            f"The checkpoint {path} is damaged ({type(error).__name__}: {error}). Copy it again, "
            "or move it away to use the one before."
        ) from None
