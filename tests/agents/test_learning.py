"""Short seeded runs that fail if an agent stops learning. scripts/marks.py has the full ones."""

import pytest
from processes import ENVS, EXAMPLES

# The layout does not change the weights, so most runs take the cheapest: a single process.
ONE_PROCESS = "executor=debug"
TWO_RANKS = "layout.ranks=2 layout.envs=inline layout.actors=1"
PENDULUM = "environment=pendulum agent.updates_per_step=0.5 agent.tau=0.02"
RESIDUAL = f"{EXAMPLES}/own_network.py:Residual"
RECALL = (
    f"environment.id={ENVS}:Recall",
    "environment.count=32",
    "environment.group_size=32",
    "agent.unroll=6",  # so that the four-step episodes straddle rollouts
    "agent.lr=5e-3",
    "training.steps=6000",
)

# At random CartPole scores about 22, Pendulum -1200 and InvertedPendulum 5.
RUNS = {
    "dqn": (f"agent=dqn training.steps=8000 agent.hidden=[64,64] {TWO_RANKS}", 120),
    "ddpg": (f"agent=ddpg training.steps=8000 {PENDULUM} {TWO_RANKS}", -600),
    "td3": (f"agent=td3 training.steps=10000 {PENDULUM} {ONE_PROCESS}", -600),
    "sac": (f"agent=sac training.steps=8000 {PENDULUM} {ONE_PROCESS}", -600),
    "ppo": (f"agent=ppo environment=inverted-pendulum training.steps=14000 {ONE_PROCESS}", 200),
    "own network": (f"agent.network={RESIDUAL} training.steps=8000 {ONE_PROCESS}", 100),
}


@pytest.mark.parametrize(("overrides", "least_return"), RUNS.values(), ids=RUNS)
def test_an_agent_learns(shell, overrides, least_return):
    run = shell.train(*overrides.split())
    assert shell.score(run) > least_return


@pytest.mark.parametrize(
    "overrides",
    [
        f"a2c {ONE_PROCESS}",
        f"reinforce {ONE_PROCESS}",
        "impala environment.group_size=16 layout.envs=inline layout.actors=2",
        "apex environment.group_size=4 layout.envs=inline layout.actors=2",
    ],
    ids=lambda value: value.split()[0],
)
def test_an_agent_reaches_a_return(shell, overrides):
    """Any time within the preset's budget will do, since asynchronous runs do not repeat."""
    run = shell.train(*f"agent={overrides}".split(), "training.target_return=100")
    assert run.summary["stop_reason"] == "target_return"


@pytest.mark.parametrize("space", ["multi_discrete", "multi_binary"])
def test_ppo_learns_actions_of_several_parts(shell, space):
    match = f"environment.id={ENVS}:Match", f"environment.kwargs.space={space}"
    run = shell.train(*match, "agent.lr=3e-3", "training.steps=8000", ONE_PROCESS)
    assert shell.score(run, 100) > 0.95  # at random it is a half or less


def test_without_memory_the_cue_is_a_guess(shell):
    run = shell.train(*RECALL, "agent.epochs=2", ONE_PROCESS)
    assert shell.score(run, 400) < 0.6


@pytest.mark.parametrize(
    "overrides",
    [
        "agent=ppo agent.recurrent=lstm agent.epochs=4 agent.lr=2e-3 agent.entropy_coef=0.01 "
        "training.steps=10000 environment.kwargs.masked=observation",
        "agent=impala agent.recurrent=gru agent.max_lag=0 environment.kwargs.masked=info",
    ],
    ids=["ppo", "impala"],
)
def test_with_memory_masks_and_dict_observations_the_cue_is_recalled(shell, overrides):
    """These runs are served, so that masks and recurrent states go through the sockets."""
    run = shell.train(*RECALL, *overrides.split(), "layout.actors=1", "layout.workers=1")
    assert run.summary["restarts"] == 0  # a forbidden action would be one
    assert shell.score(run, 400) > 0.95


def test_an_agent_from_outside_the_package_learns_on_two_ranks(shell):
    lake = "environment.id=FrozenLake-v1", "environment.kwargs.is_slippery=false"
    agent = f"agent={EXAMPLES}/own_agent.py:QTable"
    run = shell.train(agent, *lake, "training.steps=20000", *TWO_RANKS.split())
    assert shell.score(run) == 1
