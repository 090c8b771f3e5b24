"""The algorithms, one to a file, and what they share. Users' own agents import these names.

Each is imported on first use, so that a process loads only the agent that it runs.
"""

from typing import TYPE_CHECKING

from rollcast.runtime.imports import lazy_attributes

if TYPE_CHECKING:
    from rollcast.agents.a2c import A2C
    from rollcast.agents.apex import Apex
    from rollcast.agents.bases.off_policy import OffPolicy
    from rollcast.agents.bases.offline import Offline, OfflineConfig
    from rollcast.agents.bases.on_policy import OnPolicy
    from rollcast.agents.bases.student import Student, StudentConfig
    from rollcast.agents.common.batch import Batch, Networks
    from rollcast.agents.common.distributions import (
        Bernoulli,
        Categorical,
        Gaussian,
        MultiCategorical,
        SquashedGaussian,
    )
    from rollcast.agents.common.interface import Agent, AgentConfig, Context, Learner, Policy, Rank
    from rollcast.agents.common.observation import FORBIDDEN
    from rollcast.agents.common.returns import gae, n_step, vtrace
    from rollcast.agents.common.rollout import Rollout
    from rollcast.agents.common.schedules import Schedule
    from rollcast.agents.common.settings import Activation, Fixed, OnPolicyConfig
    from rollcast.agents.crossq import CrossQ
    from rollcast.agents.ddpg import DDPG
    from rollcast.agents.distill import Distill
    from rollcast.agents.dqn import DQN, DQNConfig
    from rollcast.agents.impala import Impala
    from rollcast.agents.networks.layers import ACTIVATIONS
    from rollcast.agents.offline.bc import BC
    from rollcast.agents.offline.iql import IQL
    from rollcast.agents.planning.alphazero import AlphaZero
    from rollcast.agents.ppo import PPO
    from rollcast.agents.pqn import PQN
    from rollcast.agents.rainbow import Rainbow
    from rollcast.agents.reinforce import Reinforce
    from rollcast.agents.sac import SAC, SACConfig
    from rollcast.agents.td3 import TD3, TD3Config
    from rollcast.agents.td7 import TD7
    from rollcast.agents.tqc import TQC

# fmt: off
__all__ = [
    "A2C", "ACTIVATIONS", "BC", "DDPG", "DQN", "FORBIDDEN", "IQL", "PPO", "PQN", "SAC", "TD3",
    "TD7", "TQC", "Activation", "Agent", "AgentConfig", "AlphaZero", "Apex", "Batch", "Bernoulli",
    "Categorical", "Context", "CrossQ", "DQNConfig", "Distill", "Fixed", "Gaussian", "Impala",
    "Learner", "MultiCategorical", "Networks", "OffPolicy", "Offline", "OfflineConfig", "OnPolicy",
    "OnPolicyConfig", "Policy", "Rainbow", "Rank", "Reinforce", "Rollout", "SACConfig", "Schedule",
    "SquashedGaussian", "Student", "StudentConfig", "TD3Config", "gae", "n_step", "vtrace",
]
# fmt: on
_NAMES_BY_MODULE = {
    "common.batch": ["Batch", "Networks"],
    "common.distributions": [
        "Bernoulli",
        "Categorical",
        "Gaussian",
        "MultiCategorical",
        "SquashedGaussian",
    ],
    "common.interface": ["Agent", "AgentConfig", "Context", "Learner", "Policy", "Rank"],
    "common.settings": ["Activation", "Fixed", "OnPolicyConfig"],
    "bases.offline": ["Offline", "OfflineConfig"],
    "bases.off_policy": ["OffPolicy"],
    "bases.on_policy": ["OnPolicy"],
    "bases.student": ["Student", "StudentConfig"],
    "common.returns": ["gae", "n_step", "vtrace"],
    "common.rollout": ["Rollout"],
    "common.schedules": ["Schedule"],
    "dqn": ["DQNConfig"],
    "common.observation": ["FORBIDDEN"],
    "networks.layers": ["ACTIVATIONS"],
    "offline.bc": ["BC"],
    "offline.iql": ["IQL"],
    "planning.alphazero": ["AlphaZero"],
    "sac": ["SACConfig"],
    "td3": ["TD3Config"],
}
_MODULES = {name: name.lower() for name in __all__}  # each algorithm's file is named after it
_MODULES |= {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__getattr__ = lazy_attributes(**{name: f"{__name__}.{x}" for name, x in _MODULES.items()})
