"""The algorithms, one to a file, and what they share. Users' own agents import these names."""

from rollcast.agents.interface import Agent, AgentConfig, Context, Learner, Policy, Rank
from rollcast.agents.rollout import Rollout

__all__ = ["Agent", "AgentConfig", "Context", "Learner", "Policy", "Rank", "Rollout"]
