"""The algorithms, one to a file, and what they share. Users' own agents import these names."""

from rollcast.agents.common.interface import Agent, AgentConfig, Context, Learner, Policy, Rank
from rollcast.agents.common.rollout import Rollout

__all__ = ["Agent", "AgentConfig", "Context", "Learner", "Policy", "Rank", "Rollout"]
