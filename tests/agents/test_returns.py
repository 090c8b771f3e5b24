"""Returns and advantages, against their defining sums written out slowly."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.agents.common.returns import gae, n_step, vtrace

seeds = st.integers(0, 2**32)
fractions = st.floats(0, 1)


@given(seeds, st.integers(1, 12), fractions, fractions)
def test_gae_equals_its_defining_sum(seed, steps, gamma, lam):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    expected = np.zeros((steps, 3))
    for start, env in np.ndindex(steps, 3):
        for t in range(start, steps):
            future = 0 if terminated[t, env] else gamma * next_value[t, env]
            weight = (gamma * lam) ** (t - start)
            expected[start, env] += weight * (reward[t, env] + future - value[t, env])
            if terminated[t, env] or truncated[t, env]:
                break
    ends = {"terminated": terminated, "truncated": truncated}
    found = gae(reward=reward, value=value, next_value=next_value, **ends, gamma=gamma, lam=lam)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@given(seeds, st.integers(1, 10), fractions, st.integers(1, 6))
def test_n_step_returns_equal_their_defining_sum(seed, steps, gamma, n):
    rng = np.random.default_rng(seed)
    reward, next_value = rng.normal(size=(2, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    expected = np.zeros((steps, 3))
    for start, env in np.ndindex(steps, 3):
        for t in range(start, min(steps, start + n)):
            expected[start, env] += gamma ** (t - start) * reward[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
        if not terminated[t, env]:
            expected[start, env] += gamma ** (t + 1 - start) * next_value[t, env]
    ends = {"terminated": terminated, "truncated": truncated}
    found = n_step(reward=reward, next_value=next_value, **ends, gamma=gamma, n=n)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@given(seeds, st.integers(1, 10), fractions, st.floats(0.5, 2), st.floats(0.5, 2))
def test_vtrace_equals_the_papers_sum(seed, steps, gamma, max_rho, max_c):
    rng = np.random.default_rng(seed)
    reward, value, next_value, log_ratio = rng.normal(size=(4, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    going_on = ~(terminated | truncated)
    next_value[:-1] = np.where(going_on[:-1], value[1:], next_value[:-1])
    rho = np.minimum(max_rho, np.exp(log_ratio))
    c = np.minimum(max_c, np.exp(log_ratio))
    future = np.where(terminated, 0, next_value)
    targets = value.copy()
    for s, env in np.ndindex(steps, 3):
        for t in range(s, steps):
            delta = rho[t, env] * (reward[t, env] + gamma * future[t, env] - value[t, env])
            targets[s, env] += gamma ** (t - s) * c[s:t, env].prod() * delta
            if not going_on[t, env]:
                break
    future[:-1] = np.where(going_on[:-1], targets[1:], future[:-1])
    found = vtrace(
        reward=reward,
        value=value,
        next_value=next_value,
        terminated=terminated,
        truncated=truncated,
        log_ratio=log_ratio,
        gamma=gamma,
        max_rho=max_rho,
        max_c=max_c,
    )
    np.testing.assert_allclose(found, [targets, rho * (reward + gamma * future - value)], atol=1e-5)
