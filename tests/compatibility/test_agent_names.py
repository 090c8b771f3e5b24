"""The names that the manual gives for changing an agent. These are promised: add, never remove."""

import inspect
import re

import pytest
from processes import ROOT
from whole_updates import agent_of, learn, learner_of, rollouts_of

from rollcast import agents
from rollcast.envserver import CompiledEnv

SHARED = (
    "networks() rewards(nets,batch) act(nets,observation) values(nets,observation) log(name,value) "
    "scheduled(name) mean_over_ranks(tensor) make_network(outputs) make_encoder() "
    "make_actor(outputs_per_action) hidden_sizes() action_mask(observation)"
)
ON_POLICY = (
    f"{SHARED} loss(nets,batch) targets(nets,rollout) distribution(outputs,allowed) "
    "standardize(tensor) stop_if(condition)"
)
OFF_POLICY = (
    f"{SHARED} target_rate(update) is_due(network,update) epsilon(steps) set_priorities(errors) "
    "make_q_network(dueling) make_critics(count,outputs)"
)
METHODS = {
    "OnPolicy PPO A2C Impala Reinforce PQN Offline BC Student Distill": ON_POLICY,
    "OffPolicy": f"{OFF_POLICY} assessment_episodes(update) max_over_ranks(tensor)",
    "OffPolicy Offline IQL": "target_rate(update) after_target_update(nets) make_critics(count)",
    "DQN Apex Rainbow": f"{OFF_POLICY} loss(nets,batch)",
    "DDPG TD3 TD7 SAC TQC CrossQ": f"{OFF_POLICY} critic_loss(nets,batch) actor_loss(nets,batch)",
    "SAC TQC CrossQ": "value_and_entropy(nets,critic,observation)",
    "Categorical MultiCategorical Bernoulli Gaussian": "sample() log_prob(action) entropy()",
    "SquashedGaussian": "sample() log_prob(action) rsample_with_log_prob()",
    "Batch": "replace()",
}
FUNCTIONS = (
    "gae(reward,value,next_value,terminated,truncated,gamma,lam) "
    "vtrace(reward,value,next_value,terminated,truncated,log_ratio,gamma,max_rho,max_c) "
    "n_step(reward,next_value,terminated,truncated,gamma,n) Categorical(logits,allowed) "
    "MultiCategorical(logits,counts,allowed) Bernoulli(logits) Gaussian(mean,log_std) "
    "SquashedGaussian(mean,log_std)"
)
STEP = "observation next_observation action reward terminated"


def assert_callable(owner, signatures):
    for name, listed in re.findall(r"(\w+)\((.*?)\)", signatures):
        wanted = listed.split(",") if listed else []
        found = [x for x in inspect.signature(getattr(owner, name)).parameters if x != "self"]
        assert found[: len(wanted)] == wanted, name


def test_the_classes_and_functions():
    for classes, signatures in METHODS.items():
        for name in classes.split():
            assert_callable(getattr(agents, name), signatures)
    assert_callable(agents, FUNCTIONS)
    assert inspect.isclass(CompiledEnv)


@pytest.mark.parametrize(
    ("case", "fields"),
    [
        ("ppo", f"{STEP} truncated value next_value log_prob behavior_log_prob advantage target"),
        ("reinforce", "observation action behavior_log_prob returns advantage"),
        ("dqn", f"{STEP} discount weight"),
    ],
)
def test_the_fields_of_a_batch(case, fields):
    parent = type(agent_of(case))
    sizes = []

    def loss(self, nets, batch):
        sizes.append({len(getattr(batch, name)) for name in fields.split()})
        return parent.loss(self, nets, batch)

    learn(learner_of(agent_of(case, type("Mine", (parent,), {"loss": loss}))), rollouts_of(case))
    assert len(sizes[0]) == 1


@pytest.mark.slow
def test_the_manuals_subclass_learns_its_own_loss():
    page = (ROOT / "docs/own-agents.md").read_text()
    names = {"__name__": "manual"}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names)
    learner = learner_of(agent_of("ppo", names["Predictive"], lr=0.03))
    first, *_, last = learn(learner, rollouts_of("ppo"))
    assert last["train/predictor_error"] < first["train/predictor_error"] / 2
