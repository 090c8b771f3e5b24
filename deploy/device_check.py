"""Tries a GPU that `auto` has chosen on a few made-up steps, and compares it with the CPU."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rollcast.accel.backend import Backend
from rollcast.accel.devices import choose_device, load_backend, warn_once
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import Agent, Context, Policy, Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.teams.agent import TeamsAgent
from rollcast.learner.collective import SingleRank
from rollcast.proto.spaces import sample_leaves
from rollcast.runtime.config import updated

_UNROLL = 6
_ENVS = 4
_SMALL = {
    "unroll": _UNROLL,
    "lr_schedule": "constant",
    "target_kl": None,
    "episodes_per_update": 1,
    "epochs": 6,  # enough for a graph to be captured and then replayed
    "buffer_size": 256,
    "warmup_steps": 0,
    "critic_warmup_steps": 0,
    "updates_per_step": 0.5,
}
_TOLERANCE = 0.1
"""How far an update may be from the CPU's, as a share of its length, beyond what noise causes."""


class _FixedNoise(TorchFunctionMode):
    """A torch mode in which `torch.randn_like` gives a fixed pattern and dropout does nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.randn_like:
            like = args[0]
            return torch.arange(like.numel(), device=like.device).sin().view(like.shape).to(like)
        return args[0] if func is torch.nn.functional.dropout else func(*args, **kwargs or {})


def choose_checked_device(
    wanted: str,
    agent: Agent,
    learns: bool,
    local_rank: int = 0,
    binary: bool = False,
    nearest: str = "",
) -> str:
    """Choose a device as `choose_device` does, but fall back from a GPU that fails a short trial.

    `auto` takes the GPU that is `nearest`, if one is given.
    """
    is_near = nearest and wanted == "auto"
    device = nearest if is_near else choose_device(wanted, agent.heavy, local_rank, binary)
    if isinstance(agent, TeamsAgent):
        agent = agent.agents[agent.learning_teams[0].name]
    if wanted != "auto" or not device.startswith("cuda") or not isinstance(agent, NeuralAgent):
        return device
    try:
        backend = load_backend(device, learns=learns)
        problem = check_learning(agent, backend) if learns else check_inference(agent, backend)
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.300}"
    if not problem:
        return device
    role = "learning" if learns else "inference"
    warn_once(
        f"Using the CPU for {role}, since {device} failed a trial against it: {problem}. To use "
        f"it all the same, set layout.{role}={device}.",
        local_rank,
    )
    return "cpu"


def check_learning(agent: NeuralAgent, backend: Backend) -> str | None:
    """Say how one round's update on the backend differs from the CPU's, if it does."""
    reference = _small(agent, fused=False)
    rollout = _made_up_rollout(reference)
    expected = _update(reference, load_backend(), rollout)
    # Any noise that is not fixed differs on a GPU, by about as much as between two seeds.
    noise = np.linalg.norm(_update(reference, load_backend(), rollout, noise_seed=1) - expected)
    found = _update(_small(agent), backend, rollout)
    length = float(np.linalg.norm(expected))
    error = float(np.linalg.norm(found - expected))
    is_as_long = length / 2 <= np.linalg.norm(found) <= 2 * length
    if is_as_long and error <= _TOLERANCE * length + 2 * noise:
        return None
    return f"an update of length {length:.3g} was off by {error:.3g}"


def check_inference(agent: NeuralAgent, backend: Backend) -> str | None:
    """Say how the greedy actions on the backend differ from the CPU's, if they do."""
    agent = _small(agent)
    weights = agent.learner(_rank(load_backend())).weights()
    rollout = _made_up_rollout(agent)
    ours, theirs = (
        _play(agent.policy(device, weights), rollout, None)["chosen"]
        for device in (backend, load_backend())
    )
    agreement = np.isclose(ours, theirs, 0, 1e-3).mean()
    return None if agreement >= 0.9 else f"only {agreement:.0%} of its actions were the same"


def _small(agent: NeuralAgent, **changes: Any) -> NeuralAgent:
    config = agent.config
    small = {key: value for key, value in _SMALL.items() if hasattr(config, key)}
    small["minibatch"] = 8 if hasattr(config, "updates_per_step") else None
    return type(agent)(updated(config, **small | changes), agent.description)


def _rank(backend: Backend) -> Rank:
    return Rank(backend, SingleRank(), 0, _ENVS)


def _update(agent: Agent, backend: Backend, rollout: Rollout, noise_seed: int = 0) -> np.ndarray:
    """Return how a new learner's parameters change in one round."""
    learner: Any = agent.learner(_rank(backend))
    learner.trainer.noise_seed = noise_seed
    before = learner.state()["parameters"].copy()
    with _FixedNoise():
        learner.update([rollout], 0)
    return learner.state()["parameters"] - before


def _made_up_rollout(agent: NeuralAgent) -> Rollout:
    """Return one episode in each environment, with random observations and rewards."""
    description = agent.description
    rng = np.random.default_rng(0)

    def frames(*shape: int) -> tuple[np.ndarray, ...]:
        state = [] if description.critic_state is None else [description.critic_state]
        return sample_leaves(description.observation_leaves + state, shape, rng)

    step = np.indices((_UNROLL + 1, _ENVS))[0]
    rollout = Rollout(
        group=0,
        version=0,
        frames=frames(description.stack + _UNROLL, _ENVS),
        age=step % _UNROLL,
        reward=rng.standard_normal((_UNROLL, _ENVS), np.float32),
        terminated=step[1:] == _UNROLL,
        truncated=np.zeros((_UNROLL, _ENVS), bool),
        final_frames=frames(_ENVS),
        recorded={},
    )
    weights = agent.learner(_rank(load_backend())).weights()
    return replace(rollout, recorded=_play(agent.policy(load_backend(), weights), rollout, rng))


def _play(
    policy: Policy, rollout: Rollout, rng: np.random.Generator | None
) -> dict[str, np.ndarray]:
    """Return what the policy records on a rollout's observations, and its actions as `chosen`."""
    observations = rollout.observations()
    memory: dict[str, np.ndarray] = {}
    steps = []
    for t in range(_UNROLL):
        observation = tuple(leaf[t * _ENVS : (t + 1) * _ENVS] for leaf in observations)
        context = Context(rng, rollout.age[t], np.zeros(_ENVS), memory)
        action, recorded = policy.act(observation, context)
        steps.append(recorded | {"chosen": np.hstack([leaf.reshape(_ENVS, -1) for leaf in action])})
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}
