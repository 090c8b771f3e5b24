"""Plays groups in the test's own process."""

import numpy as np
from processes import ENVS

from rollcast.actors.collector import Collector, begin
from rollcast.envserver.links import InlineLink
from rollcast.envserver.recipe import Recipe
from rollcast.proto.connection import wait_for


def recipe(name, wrappers=(), vectorize="auto", **kwargs):
    return Recipe(f"{ENVS}:{name}", kwargs, list(wrappers), vectorize=vectorize)


class AlwaysZero:
    def act(self, observation, context):
        return (np.zeros(len(context.age), np.int64),), {"seen": observation[0].copy()}


def collect(recipe, size=3, unroll=16, rounds=1, stack=1, policy=None, seed=0):
    link, rollouts = InlineLink(recipe, size), []
    carry = wait_for(begin(link, list(range(seed, seed + size)), stack))
    for _ in range(rounds):
        collector = Collector(link, policy or AlwaysZero(), carry, unroll, np.random.default_rng(0))
        for _ in range(unroll):
            wait_for(collector.step())
        rollouts.append(collector.rollout(version=0))
        carry = collector.carry()
    link.close()
    return rollouts
