"""Chooses how an agent's definition is run: by the fused kernels, or as the torch code it is."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from rollcast.accel.backend import Backend
from rollcast.accel.network import Network
from rollcast.agents.common.interface import Learner, NamedArrays, Policy, Rank
from rollcast.agents.common.registry import built_in_parent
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
    return resolve_name(f"rollcast.agents.fused.{_FUSED[_name(agent)][0]}")(agent, rank)


def make_policy(agent: NeuralAgent, backend: Backend, weights: NamedArrays) -> Policy:
    from rollcast.agents.acting import policies

    return getattr(policies, _FUSED[_name(agent)][1])(agent, agent.acting_network, backend, weights)


def acting_network(agent: Any) -> Network | None:
    name = _name(agent)
    if name in ("apex", "dqn"):
        return architectures.q_network(agent, agent.config.dueling)
    if name in ("ddpg", "sac", "td3"):
        return architectures.actor(agent, 2 if name == "sac" else 1)
    return architectures.policy_and_value(agent).first_head()


def _name(agent: NeuralAgent) -> str:
    return (built_in_parent(type(agent)) or [""])[0]
