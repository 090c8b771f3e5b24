"""One file per algorithm, and the maths that they share. The names here are for users' own."""

from rollcast.agents.interface import Agent, AgentConfig, Context, Learner, Policy, Rank
from rollcast.agents.rollout import Rollout

__all__ = ["Agent", "AgentConfig", "Context", "Learner", "Policy", "Rank", "Rollout"]
