"""Short seeded runs that fail if an agent stops learning. scripts/marks.py has the full ones."""

import pytest
from processes import ENVS, EXAMPLES

# Inline gives the same weights as served, sooner.
INLINE = "layout.envs=inline"


@pytest.mark.parametrize(
    ("overrides", "mark"),
    [
        # At random CartPole scores about 22, Pendulum -1200 and InvertedPendulum 5.
        ("agent=dqn training.steps=12000 agent.hidden=[64,64] layout.ranks=2", 120),
        ("agent=ddpg environment=pendulum training.steps=10000 layout.ranks=2", -600),
        ("agent=td3 environment=pendulum training.steps=12000", -600),
        ("agent=sac environment=pendulum training.steps=8000", -600),
        ("agent=ppo environment=inverted-pendulum training.steps=20000", 200),
        (f"agent.network={EXAMPLES}/own_network.py:Residual training.steps=6000", 100),
    ],
    ids=lambda value: str(value).split()[0].replace(f"{EXAMPLES}/", ""),
)
def test_an_agent_learns(shell, overrides, mark):
    assert shell.score(shell.train(*overrides.split(), INLINE)) > mark


@pytest.mark.parametrize(
    "overrides",
    ["a2c", "reinforce", "impala environment.group_size=16", "apex environment.group_size=4"],
    ids=lambda value: value.split()[0],
)
def test_an_agent_reaches_a_return(shell, overrides):
    """At any time within its preset's budget, since those that run free never repeat a run."""
    run = shell.train(*f"agent={overrides}".split(), "training.target_return=100", INLINE)
    assert run.summary["stop_reason"] == "target_return"


@pytest.mark.parametrize("space", ["multi_discrete", "multi_binary"])
def test_ppo_learns_actions_of_several_parts(shell, space):
    match = f"environment.id={ENVS}:Match", f"environment.kwargs.space={space}", "agent.lr=3e-3"
    run = shell.train(*match, "training.steps=8000", INLINE)
    assert shell.score(run, 100) > 0.95  # at random it is a half or less


RECALL = f"environment.id={ENVS}:Recall", "environment.count=32", "environment.group_size=32"
RECALL += "agent.unroll=6", "agent.lr=5e-3"  # 6, so that episodes straddle rollouts


def test_without_memory_the_cue_is_a_guess(shell):
    run = shell.train(*RECALL, "agent.epochs=2", "training.steps=15000", INLINE)
    assert shell.score(run, 400) < 0.6


@pytest.mark.parametrize(
    "overrides",
    [
        "agent=ppo agent.recurrent=lstm agent.epochs=2 environment.kwargs.masked=observation",
        "agent=impala agent.recurrent=gru agent.max_lag=0 environment.kwargs.masked=info",
    ],
    ids=["ppo", "impala"],
)
def test_with_memory_masks_and_dict_observations_the_cue_is_recalled(shell, overrides):
    run = shell.train(*RECALL, *overrides.split(), "training.steps=15000")
    assert run.summary["restarts"] == 0  # a forbidden action would be one
    assert shell.score(run, 400) > 0.95


def test_an_agent_from_outside_the_package_learns_on_two_ranks(shell):
    lake = "environment.id=FrozenLake-v1", "environment.kwargs.is_slippery=false"
    agent = f"agent={EXAMPLES}/own_agent.py:QTable"
    assert shell.score(shell.train(agent, *lake, "training.steps=20000", "layout.ranks=2")) == 1
