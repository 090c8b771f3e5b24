"""Finding agents by name, and refusing those that do not fit or are not trusted."""

import pytest
from envs import SPACES

from rollcast.accel.devices import load_backend
from rollcast.actors.job import Job
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.agents.bases.registry import built_in_agents, make_agent
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError


def test_these_are_all_the_agents():
    names = "a2c alphazero apex bc crossq ddpg distill dqn impala iql ppo pqn rainbow reinforce sac"
    names += " td3 td7 tqc"
    assert sorted(built_in_agents()) == names.split()


@pytest.mark.parametrize(
    ("name", "space", "able"),
    [
        (
            "dqn",
            "box",
            "a2c, bc, crossq, ddpg, distill, impala, iql, ppo, reinforce, sac, td3, td7, tqc.",
        ),
        (
            "tqc",
            "discrete",
            "a2c, alphazero, apex, bc, distill, dqn, impala, iql, ppo, pqn, rainbow, reinforce, "
            "sac.",
        ),
        ("td3", "unbounded", "a2c, bc, distill, impala, iql, ppo, reinforce."),
        ("apex", "multi_binary", "a2c, bc, distill, impala, ppo, reinforce."),
    ],
)
def test_a_mismatched_agent_is_refused_with_those_that_fit(name, space, able):
    with pytest.raises(RollcastError, match=f"{name} cannot act in .* These agents can: {able}"):
        make_agent({"name": name}, Description("", SPACES["box"], SPACES[space]))


def test_an_actor_imports_nothing_that_only_a_rank_named(tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    job = Job.model_construct(agent={"name": "ppo", "network": f"{tmp_path}/trap.py:Net"})
    with pytest.raises(RollcastError, match="imports nothing unasked"):
        RolloutWorker(job, load_backend(), None, trusted=[])
