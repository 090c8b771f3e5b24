"""Chooses how an agent runs: on the fused kernels, or as the torch code that defines it.

Classes are named and not imported, so that a process loads only what it uses.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from rollcast.accel.backend import Backend
from rollcast.accel.network import Network
from rollcast.agents.common import definitions
from rollcast.agents.common.interface import Learner, NamedArrays, Policy, Rank
from rollcast.agents.networks import architectures

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent

_FUSED = {  # the learner in `fused`, and the policy in `acting.policies`
    "a2c": ("actor_critic:A2CLearner", "StochasticPolicy"),
    "apex": ("q_learning:QLearner", "QPolicy"),
    "ddpg": ("continuous:DDPGLearner", "DeterministicPolicy"),
    "dqn": ("q_learning:QLearner", "QPolicy"),
    "impala": ("actor_critic:ImpalaLearner", "StochasticPolicy"),
    "ppo": ("actor_critic:PPOLearner", "StochasticPolicy"),
    "reinforce": ("reinforce:ReinforceLearner", "StochasticPolicy"),
    "sac": ("sac:SACLearner", "SquashedGaussianPolicy"),
    "td3": ("continuous:TD3Learner", "DeterministicPolicy"),
}


def make_learner(agent: NeuralAgent, rank: Rank) -> Learner:
    """Every rank must call this. If one of them learns in torch, all do."""
    name = _base_name(agent)
    reason = definitions.changed_for_learning(agent)
    if not reason and not agent.config.fused:
        reason = "agent.fused is false"
    if not reason and _is_discrete_sac(agent):
        reason = "the actions are Discrete"
    if not reason and agent.description.critic_state is not None:
        reason = "the critic reads the game's state"
    needs_torch = bool(reason or rank.backend.learns_in_torch or name not in _FUSED)
    if not rank.collective.gather(np.array([needs_torch])).any():
        learner = _find(f"fused.{_FUSED[name][0]}")(agent, rank)
        learner.update_path = learner.update_path or "kernels, with NumPy between them"
        return learner
    _ = agent.acting_network  # it may call `networks`, whose last call should be the learner's
    if getattr(agent, "is_offline", False):
        learner = _find("autograd.offline:DatasetLearner")(agent, rank)
    elif _is_on_policy(agent):
        kind = "EpisodeLearner" if getattr(agent, "whole_episodes", False) else "RoundLearner"
        learner = _find(f"autograd.on_policy:{kind}")(agent, rank)
    else:
        learner = _find("autograd.off_policy:TorchReplayLearner")(agent, rank)
    learner.update_path = learner.trainer.describe() + (f", since {reason}" if reason else "")
    return learner


def make_policy(agent: NeuralAgent, backend: Backend, weights: NamedArrays) -> Policy:
    is_on_policy = _is_on_policy(agent)
    if network := agent.acting_network:
        kind = "StochasticPolicy" if is_on_policy else _FUSED[_base_name(agent)][1]
        return _find(f"acting.policies:{kind}")(agent, network, backend, weights)
    kind = "TorchStochasticPolicy" if is_on_policy else "TorchReplayPolicy"
    return _find(f"autograd.policy:{kind}")(agent, backend, weights)


def acting_network(agent: Any) -> Network | None:
    """Return the network with which the kernels act just as the agent's `act` does, if any."""
    name = _base_name(agent)
    if definitions.changed_for_acting(agent) or not (_is_on_policy(agent) or name in _FUSED):
        return None
    if _is_discrete_sac(agent):
        return None
    base = definitions.built_in_base(agent)
    has_own_networks = not definitions.is_original(agent, "networks")
    if has_own_networks and not _find("autograd.networks:acts_as_built_in")(agent, base):
        return None
    if _is_on_policy(agent):
        return architectures.policy_and_value(agent).first_head()
    if name in ("apex", "dqn"):
        return architectures.q_network(agent, agent.config.dueling)
    return architectures.actor(agent, 2 if name == "sac" else 1)


def _base_name(agent: NeuralAgent) -> str:
    return definitions.built_in_base(agent).__module__.rpartition(".")[2]


def _is_on_policy(agent: NeuralAgent) -> bool:
    return hasattr(agent, "whole_episodes")


def _is_discrete_sac(agent: NeuralAgent) -> bool:
    return _base_name(agent) == "sac" and isinstance(agent.description.action_space, Discrete)


def _find(name: str) -> Any:
    return resolve_name(f"rollcast.agents.{name}")
